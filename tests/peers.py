"""Real DICOM nodes on loopback, each with a separate configuration: dcmtk's tools, Orthanc and the ct-phase service."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pydicom
import pytest
import requests
from builders import COMMAND, find_free_port, run_command, wait_for_server, wait_until

from ct_phase import read_results

# pynetdicom installs scripts with the same names as dcmtk's in the interpreter's directory, so exclude it.
_PATH_DIRECTORIES = [directory for directory in os.get_exec_path() if directory != os.path.dirname(sys.executable)]
_SYSTEM_PATH = os.pathsep.join([*_PATH_DIRECTORIES, "/usr/sbin"])
_DICOMWEB_PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
NO_DELAY_ENVIRONMENT = os.environ | {"TCP_NODELAY": "1"}  # otherwise dcmtk waits 40 ms for each response


def find_program(name):
    if (path := shutil.which(name, path=_SYSTEM_PATH)) is None:
        pytest.skip(f"{name} is not installed; .ci/run names its package")
    return path


def read_dataset_bytes(path):
    """Return the bytes after the file meta information, which differs between receivers."""
    content = Path(path).read_bytes()
    return content[144 + int.from_bytes(content[140:144], "little") :]


def create_private_ca(directory):
    """Return the paths of a CA's certificate, and of a certificate and key for 127.0.0.1.

    Like those of many hospitals, the CA has no key usage extension, which Python's strict X.509 verification requires.
    """
    directory.mkdir(exist_ok=True)
    request = (find_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes")
    run_command(*request, "-subj", f"/CN={directory.name[:40]}", "-keyout", "ca.key", "-out", "ca.pem", cwd=directory)
    leaf = ("-subj", "/CN=node", "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE")
    run_command(
        *request, *leaf, "-CA", "ca.pem", "-CAkey", "ca.key", "-keyout", "node.key", "-out", "node.pem", cwd=directory
    )
    return directory / "ca.pem", directory / "node.pem", directory / "node.key"


class Node:
    """A context manager for a server process. It kills the process group on exit."""

    process = None

    def start_process(self, command, log, port, env=NO_DELAY_ENVIRONMENT):
        self.log_file = log
        with log.open("a") as output:
            command = list(map(str, command))
            self.process = subprocess.Popen(command, stdout=output, stderr=output, env=env, start_new_session=True)
        wait_for_server(self.process, port)
        assert self.process.poll() is None, self.log
        return self

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def kill(self):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


class Storescp(Node):
    """dcmtk's storage SCP, which writes received instances to `directory` unchanged."""

    def __init__(self, directory, *options, title="DEST"):
        self.directory, self.options, self.port = directory, options or ("--accept-all",), find_free_port()
        self.address = f"{title}@127.0.0.1:{self.port}"
        directory.mkdir()

    def start(self, env=NO_DELAY_ENVIRONMENT):
        command = [find_program("storescp"), "--bit-preserving", *self.options, "-od", self.directory, self.port]
        return self.start_process(command, self.directory.with_suffix(".log"), self.port, env)

    @property
    def files(self):
        return sorted(self.directory.iterdir())

    @property
    def datasets(self):
        return sorted(map(pydicom.dcmread, self.files), key=lambda d: (d.SeriesNumber, d.InstanceNumber))

    @property
    def uids(self):
        return {path.name.partition(".")[2] for path in self.files}


class Service(Node):
    """A `ct-phase serve` process. `config` is TOML text, and `prefix` is a wrapper command such as prlimit."""

    def __init__(self, directory, *options, config="", env=NO_DELAY_ENVIRONMENT, prefix=()):
        self.spool, self.port, self.http_port = directory / "spool", find_free_port(), find_free_port()
        self.url, self._env, self._log = f"http://127.0.0.1:{self.http_port}", env, directory / "service.log"
        # Tests wait for an empty spool, so decided instances are not retained unless `config` sets keep_decided_s.
        defaults = "" if "keep_decided_s" in config else "keep_decided_s = 0\n"
        (config_path := directory / "service.toml").write_text(defaults + config)
        ports = ["--dicom-port", self.port, "--http-port", self.http_port]
        self._command = [
            *prefix,
            *COMMAND,
            "serve",
            "--spool",
            self.spool,
            "--config",
            config_path,
            *ports,
            "--workers",
            1,
        ]
        self._command += ["--settle", 0.5, *options]

    def start(self, *options):
        return self.start_process([*self._command, *options], self._log, self.http_port, self._env)

    def send(self, *paths, options=(), check=True):
        command = [find_program("storescu"), "-aec", "CTPHASE", "--scan-directories", "--recurse", *options]
        return run_command(*command, "127.0.0.1", self.port, *paths, check=check, env=NO_DELAY_ENVIRONMENT)

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=60, **options)

    @property
    def metrics(self):
        return self.get("/metrics").text

    @property
    def instances(self):
        return [name for _, _, names in os.walk(self.spool) for name in names if name.endswith(".dcm")]

    @property
    def records(self):
        return read_results(self.spool / "results.csv")

    def wait_for_event(self, event, count=1):
        wait_until(lambda: self.log.count(f" {event} ") >= count or self.process.poll() is not None, timeout_s=60)
        assert self.process.poll() is None, self.log

    def wait_until_empty(self):
        try:
            wait_until(lambda: not self.instances and " routed " in self.log, timeout_s=60)
        except AssertionError:
            pytest.fail(self.log)


class Orthanc(Node):
    """An Orthanc server with the DICOMweb plug-in. `settings` overrides keys of its JSON configuration."""

    def __init__(self, directory, **settings):
        self.directory, self.port, self.http_port, self._settings = (
            directory,
            find_free_port(),
            find_free_port(),
            settings,
        )
        self.url, self.address = f"http://127.0.0.1:{self.http_port}", f"ORTHANC@127.0.0.1:{self.port}"
        self.dicomweb = f"{self.url}/dicom-web"

    def start(self):
        if not _DICOMWEB_PLUGIN.exists():
            pytest.skip("Orthanc's DICOMweb plug-in is not installed; .ci/run names its package")
        self.directory.mkdir(exist_ok=True)
        settings = {
            "StorageDirectory": str(self.directory / "storage"),
            "SyncStorageArea": False,
            "Plugins": [str(_DICOMWEB_PLUGIN)],
            "HttpPort": self.http_port,
            "DicomPort": self.port,
            "RemoteAccessAllowed": False,
            "AuthenticationEnabled": False,
        }
        (config_path := self.directory / "orthanc.json").write_text(json.dumps(settings | self._settings))
        return self.start_process(
            [find_program("Orthanc"), config_path], self.directory / "orthanc.log", self.http_port
        )

    def send_request(self, method, path, **options):
        response = requests.request(method, self.url + path, timeout=60, **options)
        response.raise_for_status()
        return response.json() if response.content else None

    def download_instance(self, instance):
        return requests.get(f"{self.url}/instances/{instance}/file", timeout=60).content

    def upload_directory(self, directory):
        files = sorted(path for path in Path(directory).rglob("*") if path.is_file())
        return [self.send_request("POST", "/instances", data=path.read_bytes()) for path in files]
