"""Benchmark of the tasks after `predict`: `python benchmarks/curation.py INPUT_DIRECTORY`.

INPUT_DIRECTORY is the output of inputs.py. Web pages are timed in Chromium until their preview images appear.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK
from inputs import SERIES_SLICE_COUNTS
from measuring import measure_seconds, run_subprocess
from playwright.sync_api import Page, sync_playwright

from ct_phase import predict_to_file, read_results
from ct_phase.phases import PHASES
from ct_phase.results.serializers import create_serializer

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from builders import COMMAND, ROOT, find_free_port, wait_for_server, wait_until

ROW_COUNT, VOLUMES_PER_STUDY, VISITED_STUDY_COUNT, CORRECTED_SCAN_COUNT = 50_000, 4, 5, 100
VIEWING_TIME_S = 2.0  # simulated time spent on each study
JOBS = ("review", "sort", "convert", "finetune", "explain", "space")


def write_large_results(records: list[dict], path: Path) -> None:
    """Write `ROW_COUNT` copies of `records` to `path`, in studies of four volumes of which one needs review."""
    serializer = create_serializer("csv", PHASES)
    with path.open("w") as file:
        file.write(serializer.header)
        for row_index in range(ROW_COUNT):
            record, study_index = records[row_index % len(records)], row_index // VOLUMES_PER_STUDY
            unique_fields = {
                "id": f"{record['id']}-{row_index}",
                "study": f"study-{study_index}",
                "study_uid": f"1.2.{study_index}",
            }
            review_fields = {"status": "review", "reason": "unsure"} if row_index % VOLUMES_PER_STUDY == 0 else {}
            file.write(serializer.serialize_row(record | unique_fields | review_fields))


def wait_for_previews(page: Page, preview_count: int) -> None:
    """Wait until `page` shows `preview_count` slices. Playwright's built-in waiting polls only twice a second."""
    wait_until(
        lambda: not page.locator("main[aria-busy=true]").count() and page.locator(".slice").count() >= preview_count
    )


def time_review(results: Path, corrections: Path) -> None:
    """Print the review page's startup time, first load time and latency between studies."""
    command = [*COMMAND, "review", results, "--corrections", corrections, "--no-browser"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start_time = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
            url = server.stdout.readline().strip()
            print(f"| From the command to the address | {time.perf_counter() - start_time:.1f} s |")
            start_time = time.perf_counter()
            page.goto(url)
            wait_for_previews(page, 1)
            print(
                f"| From the address to the counts, the queue and a picture | "
                f"{time.perf_counter() - start_time:.1f} s |"
            )
            latencies_s = []
            for _ in range(VISITED_STUDY_COUNT):
                time.sleep(VIEWING_TIME_S)
                start_time = time.perf_counter()
                page.keyboard.press("a")
                wait_for_previews(page, VOLUMES_PER_STUDY)
                latencies_s.append(time.perf_counter() - start_time)
            print(
                f"| From a key to the next study's pictures | "
                f"{np.median(latencies_s):.2f} s, at most {max(latencies_s):.2f} |"
            )
            server.terminate()


def time_space(input_directory: Path) -> None:
    """Print the Space's median time from a zip upload to its preview image."""
    command = [sys.executable, ROOT / "spaces_app/app.py", "--port", str(port := find_free_port())]
    with sync_playwright() as playwright, subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        wait_for_server(server, port)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()

        def time_upload(path: Path) -> float:
            page.goto(f"http://127.0.0.1:{port}")
            (file_input := page.locator("#files input[type=file]")).wait_for(state="attached")
            return measure_seconds(
                lambda: (file_input.set_input_files(path), wait_for_previews(page, 1)), repeat_count=1
            )

        for name, slice_count in SERIES_SLICE_COUNTS.items():
            duration_s = np.median([time_upload(input_directory / f"{name}.zip") for _ in range(3)])
            print(f"| The Space, from choosing a zip of {slice_count} slices to its picture | {duration_s:.1f} s |")
        server.terminate()


def time_explain(input_directory: Path, scratch_directory: Path) -> None:
    """Print the process time of `explain` on each series and on the archive."""
    for name in (*SERIES_SLICE_COUNTS, "archive"):
        duration_s = measure_seconds(
            partial(
                run_subprocess, [*COMMAND, "explain", input_directory / name, "--output", scratch_directory / name]
            ),
            repeat_count=1,
        )
        print(f"| `explain` of {name}, whole process | {duration_s:.1f} s |")


def time_sorting(archive: Path, results: Path, scratch_directory: Path) -> None:
    """Print the time of `sort` on `archive`, and of a recursive copy as the baseline."""
    command = [*COMMAND, "sort", archive, "--results", results, "--output", scratch_directory / "sorted"]
    baseline_s = measure_seconds(lambda: shutil.copytree(archive, scratch_directory / "copied"), repeat_count=1)
    ct_phase_s = measure_seconds(lambda: run_subprocess(command), repeat_count=1)
    print(f"| `sort` of the archive | {ct_phase_s:.1f} s; a plain copy {baseline_s:.1f} s |")


def time_conversion(archive: Path, results: Path, scratch_directory: Path) -> None:
    """Print the time of `sort --convert nifti` on `archive`, and of SimpleITK as the baseline."""
    SimpleITK.ProcessObject.GlobalWarningDisplayOff()
    start_time = time.perf_counter()
    for series in archive.iterdir():
        image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(series)))
        SimpleITK.WriteImage(image, scratch_directory / "peer.nii.gz")
    baseline_s, start_time = time.perf_counter() - start_time, time.perf_counter()
    run_subprocess(
        [
            *COMMAND,
            "sort",
            archive,
            "--results",
            results,
            "--convert",
            "nifti",
            "--output",
            scratch_directory / "delivery",
        ]
    )
    ct_phase_s = time.perf_counter() - start_time
    print(
        f"| `sort --convert nifti` of the archive | {ct_phase_s:.1f} s; "
        f"SimpleITK {baseline_s:.1f} s, {baseline_s / ct_phase_s:.1f}x |"
    )


def time_finetuning(series: Path, scratch_directory: Path) -> None:
    """Print the time of `finetune` on NIfTI copies of `series`, with one patient per copy."""
    image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(series)))
    SimpleITK.WriteImage(image, scratch_directory / "scan.nii.gz")
    for patient in range(CORRECTED_SCAN_COUNT):
        (scratch_directory / f"site/{patient}").mkdir(parents=True)
        (scratch_directory / f"site/{patient}/scan.nii.gz").hardlink_to(scratch_directory / "scan.nii.gz")
    predict_to_file(scratch_directory / "site", results := scratch_directory / "site.csv")
    correction_rows = [f"{record['id']},venous" for record in read_results(results)]
    (corrections := scratch_directory / "site-corrections.csv").write_text("\n".join(["id,phase", *correction_rows]))
    start_time = time.perf_counter()
    run_subprocess(
        [*COMMAND, "finetune", results, "--corrections", corrections, "--output", scratch_directory / "tuned"]
    )
    print(f"| `finetune` on {CORRECTED_SCAN_COUNT} .nii.gz of 150 slices | {time.perf_counter() - start_time:.0f} s |")


def main(input_directory: Path, only: list[str]) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        scratch_directory, archive = Path(temporary_directory), input_directory.resolve() / "archive"
        predict_to_file(archive, results := scratch_directory / "results.csv")
        write_large_results(read_results(results), scratch_directory / "many.csv")
        jobs = {
            "review": partial(time_review, scratch_directory / "many.csv", scratch_directory / "corrections.csv"),
            "sort": partial(time_sorting, archive, results, scratch_directory),
            "convert": partial(time_conversion, archive, results, scratch_directory),
            "finetune": partial(time_finetuning, input_directory / "small", scratch_directory),
            "explain": partial(time_explain, input_directory, scratch_directory),
            "space": partial(time_space, input_directory),
        }
        print("| | Time |\n|---|---|")
        for job in only:
            jobs[job]()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input_directory", type=Path)
    parser.add_argument("--only", nargs="+", default=JOBS, choices=JOBS)
    main(**vars(parser.parse_args()))
