import csv
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
import requests
from builders import build_dicom_series, build_enhanced_ct, list_scans, set_tags, write_encoded
from peers import Orthanc
from pydicom import uid

from ct_phase import read_results
from ct_phase.sources.dicomweb import search
from ct_phase.synthetic.demo_study import write_series

COMPARED_KEYS = (
    "series_uid",
    "series_description",
    "part",
    "n_slices",
    "coverage_mm",
    "status",
    "label",
    "scores",
    "codes",
)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    arterial = build_dicom_series("arterial", SpecificCharacterSet="ISO_IR 100", SeriesDescription="Leber früh")
    venous = build_dicom_series("venous", number=2, AcquisitionNumber=2, InstanceNumber=lambda i: 20 + i)
    set_tags(venous, SpecificCharacterSet="ISO_IR 100", SeriesDescription="Leber früh", SeriesNumber=1)
    write_series(arterial + set_tags(venous, SeriesInstanceUID=arterial[0].SeriesInstanceUID), directory / "mixed")
    write_series([build_enhanced_ct(build_dicom_series("delayed", number=3))], directory / "enhanced")
    write_series(
        build_dicom_series(number=4, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[:1], directory / "localizer"
    )
    syntaxes = (
        uid.JPEG2000Lossless,
        uid.JPEGLSLossless,
        uid.RLELossless,
        uid.ImplicitVRLittleEndian,
        uid.ExplicitVRBigEndian,
    )
    for series_number, syntax in enumerate(syntaxes, 5):
        write_encoded(
            build_dicom_series(number=series_number, study="other"), directory / f"encoded-{series_number}", syntax
        )
    return directory


@pytest.fixture(scope="module")
def pacs(export, tmp_path_factory):
    with Orthanc(tmp_path_factory.mktemp("orthanc")) as orthanc:
        orthanc.start().upload_directory(export)
        yield orthanc


@contextmanager
def start_proxy(pacs, get_fault=lambda request, count: None):
    """Start a proxy for `pacs`, and yield its URL and the list of requested paths.

    `get_fault(request, count)` returns an HTTP status to respond with, "disconnect", or a false value for no fault.
    """
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            if (status := get_fault(self, len(paths))) == "disconnect":
                return
            response = requests.get(pacs.url + self.path, headers={"Accept": self.headers["Accept"]}, timeout=60)
            self.send_response(status or response.status_code)
            self.send_header("Content-Type", response.headers.get("Content-Type", ""))
            self.end_headers()
            self.wfile.write(b"" if status else response.content)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/dicom-web", paths
        server.shutdown()


def extract_compared_values(records):
    return sorted(([record[key] for key in COMPARED_KEYS] for record in records), key=str)


def test_dicomweb_records_and_pixels_equal_local_files(pacs, export, get_records, monkeypatch):
    monkeypatch.setattr(search, "PAGE_SIZE", 3)
    assert extract_compared_values(get_records(pacs.dicomweb)) == extract_compared_values(get_records(export))
    local_scans = {(scan.origin.series_uid, scan.origin.part): scan for scan in list_scans(export)}
    for scan in list_scans(pacs.dicomweb):
        assert np.array_equal(scan.read([0, 5]), local_scans[scan.origin.series_uid, scan.origin.part].read([0, 5]))


def test_study_or_series_url_selects_only_that_resource(pacs, get_records):
    records = get_records(f"{pacs.dicomweb}/studies/{build_dicom_series()[0].StudyInstanceUID}/")
    assert sorted(record["label"] or "" for record in records) == ["", "arterial", "delayed", "venous"]
    delayed = next(record for record in records if record["label"] == "delayed")
    assert get_records(delayed["source"]) == [delayed]


def test_rerun_fetches_only_new_series_and_outage_preserves_rows(pacs, cli, stub_model, tmp_path, monkeypatch):
    output, is_forbidden = tmp_path / "audit.csv", False
    with start_proxy(pacs, lambda request, count: is_forbidden and 403) as (url, paths):
        command = ("predict", url, "--output", output, "--model", stub_model, "--workers", 1)
        assert cli(*command, "--tags", "PatientName")[0] == 0
        assert {row["PatientName"] for row in csv.DictReader(output.open())} == {"SYNTHETIC"}
        assert all(path.endswith("/metadata") or "/frames/" in path or "?" in path for path in paths)
        before = read_results(output)

        is_forbidden = True
        assert cli(*command)[0] == 1
        assert [record for record in read_results(output) if record["status"] != "error"] == before

        is_forbidden = False
        write_series(new := build_dicom_series("non-contrast", number=20), tmp_path / "new")
        added = pacs.upload_directory(tmp_path / "new")
        paths.clear()
        monkeypatch.chdir(tmp_path)
        assert cli(*command)[0] == 0
        pacs.send_request("DELETE", f"/series/{added[0]['ParentSeries']}")
    assert all(new[0].SeriesInstanceUID in path or "?" in path for path in paths)
    assert read_results(output)[:-1] == before and read_results(output)[-1]["label"] == "non-contrast"


def test_transient_server_errors_are_retried_with_bearer_token(pacs, cli, stub_model, monkeypatch):
    faults_by_request = {1: 429, 4: 500, 6: "disconnect", 9: 503, 12: 504}

    def get_fault(request, count):
        return faults_by_request.get(count) if request.headers["Authorization"] == "Bearer SECRET" else 401

    with start_proxy(pacs, get_fault) as (url, _):
        command = (
            "predict",
            f"{url}/studies/{build_dicom_series()[0].StudyInstanceUID}",
            "--model",
            stub_model,
            "--format",
            "csv",
        )
        monkeypatch.setenv("CT_PHASE_DICOMWEB_TOKEN", "SECRET")
        status, table, message = cli(*command)
        assert status == 0 and "3 ok" in message and "left out" not in table and "SECRET" not in table + message
        monkeypatch.delenv("CT_PHASE_DICOMWEB_TOKEN")
        status, table, _ = cli(*command)
        assert status == 1 and "CT_PHASE_DICOMWEB_TOKEN" in table


def test_credentials_in_urls_and_unencrypted_tokens_are_rejected(cli, stub_model, tmp_path, monkeypatch):
    for url in ("http://me:SECRET@127.0.0.1:1/dicom-web", "http://127.0.0.1:1/dicom-web?token=SECRET"):
        status, table, message = cli("predict", url, "--model", stub_model)
        assert status == 2 and "SECRET" not in table + message
    assert "export the studies" in cli("sort", "http://127.0.0.1:1/x", "--output", tmp_path, "--model", stub_model)[2]
    monkeypatch.setenv("CT_PHASE_DICOMWEB_TOKEN", "SECRET")
    monkeypatch.setattr(requests.Session, "send", lambda *_, **__: pytest.fail("a request was made"))
    assert "unencrypted" in cli("predict", "http://pacs.invalid/dicom-web", "--model", stub_model)[2]
