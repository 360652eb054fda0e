"""End-to-end benchmark against peer.py, in the same run: `python benchmarks/speed.py INPUT_DIRECTORY`.

INPUT_DIRECTORY is the output of inputs.py.
"""

import argparse
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from inputs import SERIES_SLICE_COUNTS
from measuring import describe_processor, measure_peak_megabytes, measure_seconds, run_subprocess
from peer import Peer
from transformers import pipeline

import ct_phase  # noqa: F401

PREDICT_COMMAND = (sys.executable, "-m", "ct_phase", "predict")
PEER_COMMAND = (sys.executable, Path(__file__).with_name("peer.py"))
INPUT_FILES = {
    "DICOM, 150": "small",
    "DICOM, 600": "large",
    "JPEG 2000, 150": "small-jpeg2000",
    **{
        f"{extension}, {slice_count}": f"{name}.{extension}"
        for extension in ("zip", "tar.gz", "int16.nii.gz", "int32.nii.gz")
        for name, slice_count in SERIES_SLICE_COUNTS.items()
    },
}


def print_row(name: str, peer_value: float, ct_phase_value: float, unit: str = "s") -> None:
    """Print a Markdown table row with both values and their ratio."""
    print(
        f"| {name} | {peer_value:.4g} {unit} | {ct_phase_value:.4g} {unit} | {peer_value / ct_phase_value:.1f}x |",
        flush=True,
    )


def main(input_directory: Path) -> None:
    peer, classify = Peer(), pipeline("ct-phase", device="cpu")
    archive, single_series = sorted((input_directory / "archive").iterdir()), input_directory / "small"
    peer(archive[0]), classify(archive)  # warm up both classifiers and the file cache

    def run_peer(path: Path) -> None:
        with tempfile.TemporaryDirectory() as temporary_directory:
            if path.name.endswith((".zip", ".tar.gz")):
                shutil.unpack_archive(path, path := Path(temporary_directory))
            peer(path)

    def run_pipeline(path: Path) -> None:
        os.utime(path)  # a new mtime invalidates the cached index of a zip or tar file
        classify(path)

    print(f"{describe_processor()}\n\n| | Peer | ct-phase | Ratio |\n|---|---|---|---|")
    peer_s = measure_seconds(lambda: [peer(series) for series in archive]) / len(archive)
    command_s = measure_seconds(lambda: run_subprocess([*PREDICT_COMMAND, input_directory / "archive"])) / len(archive)
    print_row("Archive, command (start included), per series", peer_s, command_s)
    print_row(
        "Archive, pipeline, per series",
        peer_s,
        measure_seconds(lambda: classify(input_directory / "archive")) / len(archive),
    )
    print_row(
        "One series, whole process",
        measure_seconds(lambda: run_subprocess([*PEER_COMMAND, single_series])),
        measure_seconds(lambda: run_subprocess([*PREDICT_COMMAND, single_series])),
    )
    print_row(
        "Peak memory of that process",
        measure_peak_megabytes([*PEER_COMMAND, single_series]),
        measure_peak_megabytes([*PREDICT_COMMAND, single_series]),
        "MB",
    )

    print("\n| Input, slices | Peer, warm | Pipeline, warm | Ratio | Command, cold |\n|---|---|---|---|---|")
    for name, file_name in INPUT_FILES.items():
        runners = (run_peer, run_pipeline, lambda path: run_subprocess([*PREDICT_COMMAND, path]))
        peer_s, pipeline_s, command_s = (
            measure_seconds(partial(runner, input_directory / file_name)) for runner in runners
        )
        print(
            f"| {name} | {peer_s:.2f} s | {pipeline_s:.2f} s | {peer_s / pipeline_s:.1f}x | {command_s:.2f} s |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input_directory", type=Path)
    main(**vars(parser.parse_args()))
