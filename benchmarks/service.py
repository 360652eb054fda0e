"""Benchmark of the service and DICOMweb on loopback: `python benchmarks/service.py INPUT_DIRECTORY`.

The baselines are dcmtk and Orthanc. INPUT_DIRECTORY is the output of inputs.py.
"""

import argparse
import os
import re
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from statistics import median

import psutil
import requests
from measuring import measure_seconds, run_subprocess

from ct_phase.phases import PHASES
from ct_phase.synthetic.demo_study import write_series

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from builders import COMMAND, build_dicom_series, run_command, wait_until
from peers import NO_DELAY_ENVIRONMENT, Orthanc, Service, Storescp, find_program

SERIES_WITH_300_SLICES = "archive/11"
SENDER_SERIES = ("archive/07", "archive/08", "archive/09", "archive/10")
SETTLE_S, STUDY_COUNT, STUDIES_PER_BATCH = 2, 500, 50


def build_forward_options(destination: Storescp) -> list[str]:
    """Return the `serve` options that forward every phase and all reviews to `destination`."""
    return [f"--forward={phase}={destination.address}" for phase in (*PHASES, "review")]


def time_receiving(series_directories: list[Path], scratch_directory: Path, tcp_nodelay: bool = True) -> None:
    """Print the receive rates of the service and of storescp, with one concurrent storescu per directory.

    Without `tcp_nodelay`, dcmtk waits for TCP's delayed acknowledgments.
    """
    environment = NO_DELAY_ENVIRONMENT if tcp_nodelay else dict(os.environ)
    instance_count = sum(len(list(series_directory.iterdir())) for series_directory in series_directories)

    def measure_instance_rate(port: int) -> float:
        def send_series(series_directory: Path) -> None:
            run_command(
                find_program("storescu"), "-aec", "CTPHASE", "+sd", "127.0.0.1", port, series_directory, env=environment
            )

        with ThreadPoolExecutor(len(series_directories)) as executor:
            return instance_count / measure_seconds(
                lambda: list(executor.map(send_series, series_directories)), repeat_count=1
            )

    ratios = []
    for _ in range(3):
        with tempfile.TemporaryDirectory(dir=scratch_directory) as temporary_directory:
            with Storescp(Path(temporary_directory, "storescp"), "--fork").start(environment) as storescp:
                storescp_rate = measure_instance_rate(storescp.port)
            run_subprocess(["sync"])
            with Service(Path(temporary_directory), "--report-only", "--settle", 3600).start() as service:
                service_rate = measure_instance_rate(service.port)
        ratios.append((service_rate / storescp_rate, service_rate, storescp_rate))
    ratio, service_rate, storescp_rate = median(ratios)
    case = f"{len(series_directories)} sender(s), {'with TCP_NODELAY' if tcp_nodelay else 'dcmtk as it comes'}"
    print(f"| Receiving from {case} | {service_rate:.0f} a second; storescp {storescp_rate:.0f}: {ratio:.2f}x |")


def time_forwarding(series_directory: Path, scratch_directory: Path) -> None:
    """Print the time from a study becoming idle until its last instance is delivered, and that of an HTTP upload."""
    with Storescp(scratch_directory / "destination").start() as destination:
        options = [*build_forward_options(destination), "--settle", SETTLE_S, "--workers", psutil.cpu_count()]
        with Service(scratch_directory, *options).start() as service:
            latencies_s = []
            for delivery_count in range(1, 4):
                service.send(series_directory)
                service.wait_for_event("delivered", delivery_count)
                received, delivered = (
                    datetime.fromisoformat(re.findall(rf"(\S+) {event} ", service.log)[-1])
                    for event in ("received", "delivered")
                )
                latencies_s.append((delivered - received).total_seconds() - SETTLE_S)
            upload_path = series_directory.parents[1] / "small.zip"
            upload_s = measure_seconds(
                lambda: requests.post(f"{service.url}/predict", upload_path.read_bytes()).raise_for_status()
            )
    print(
        f"| Forwarding {len(destination.files)} settled slices | "
        f"{median(latencies_s):.1f} s, at most {max(latencies_s):.1f} |"
    )
    print(f"| Posting a zip of 150 slices | {upload_s:.2f} s |")


def measure_service_memory(scratch_directory: Path) -> None:
    """Print the resident memory of the service and its subprocesses after 100, 300 and 500 studies."""
    with (
        Storescp(scratch_directory / "sink", "--ignore").start() as sink,
        Service(scratch_directory, *build_forward_options(sink)).start() as service,
    ):
        process, megabytes = psutil.Process(service.process.pid), []
        for batch_start in range(0, STUDY_COUNT, STUDIES_PER_BATCH):
            for study_index in range(batch_start, batch_start + STUDIES_PER_BATCH):
                write_series(
                    build_dicom_series(PHASES[study_index % 4], study=f"study {study_index}"),
                    scratch_directory / f"batch/{study_index}",
                )
            service.send(scratch_directory / "batch")
            shutil.rmtree(scratch_directory / "batch")
            wait_until(lambda: time.sleep(0.2) or "ct_phase_spool_bytes 0.0" in service.metrics)
            megabytes.append(sum(member.memory_info().rss for member in (process, *process.children())) / 1e6)
    print(
        f"| Memory after 100, 300 and 500 studies | {megabytes[1]:.0f}, {megabytes[5]:.0f} and {megabytes[-1]:.0f} MB |"
    )


def measure_dicomweb_traffic(series_directories: list[Path], scratch_directory: Path) -> None:
    """Print the traffic and time of `predict` over DICOMweb, and of downloading the complete studies.

    Traffic is measured on the loopback interface, which must be otherwise idle.
    """

    def measure_megabytes_and_seconds(function: object) -> tuple[float, float]:
        bytes_before = psutil.net_io_counters(pernic=True)["lo"].bytes_recv
        time_s = measure_seconds(function, repeat_count=1)
        return (psutil.net_io_counters(pernic=True)["lo"].bytes_recv - bytes_before) / 1e6, time_s

    def fetch_complete_studies() -> None:
        accept_headers = {"Accept": 'multipart/related; type="application/dicom"; transfer-syntax=*'}
        for study in pacs.send_request("GET", "/dicom-web/studies"):
            requests.get(
                f"{pacs.dicomweb}/studies/{study['0020000D']['Value'][0]}", headers=accept_headers
            ).raise_for_status()

    with Orthanc(scratch_directory / "orthanc").start() as pacs:
        for series_directory in series_directories:
            pacs.upload_directory(series_directory)
        predict_mb, predict_s = measure_megabytes_and_seconds(
            lambda: run_subprocess([*COMMAND, "predict", pacs.dicomweb])
        )
        complete_mb, complete_s = measure_megabytes_and_seconds(fetch_complete_studies)
    print(
        f"| DICOMweb, {len(series_directories)} series | {predict_mb:.0f} MB in {predict_s:.1f} s; "
        f"whole series {complete_mb:.0f} MB in {complete_s:.1f} s: {predict_mb / complete_mb:.2f} of the bytes |"
    )


def main(input_directory: Path, only: list[str]) -> None:
    sender_directories = [input_directory / name for name in SENDER_SERIES]
    jobs = {
        "receiving": lambda scratch_directory: [
            time_receiving(series_directories, scratch_directory, tcp_nodelay)
            for tcp_nodelay in (False, True)
            for series_directories in (sender_directories[:1], sender_directories)
        ],
        "forwarding": lambda scratch_directory: time_forwarding(
            input_directory / SERIES_WITH_300_SLICES, scratch_directory
        ),
        "memory": measure_service_memory,
        "dicomweb": lambda scratch_directory: measure_dicomweb_traffic(
            sorted((input_directory / "archive").iterdir())[:12], scratch_directory
        ),
    }
    print("| | Measured |\n|---|---|")
    for name in only or jobs:
        with tempfile.TemporaryDirectory() as scratch_directory:
            jobs[name](Path(scratch_directory))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input_directory", type=Path)
    parser.add_argument("--only", nargs="+", default=[], choices=("receiving", "forwarding", "memory", "dicomweb"))
    main(**vars(parser.parse_args()))
