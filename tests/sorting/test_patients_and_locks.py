"""Patients are not merged, keys do not depend on patient identifiers, and the output directory is locked."""

import csv
import subprocess

import pytest
from builders import COMMAND, build_dicom_series, wait_until, write_datasets
from stub_model import create_blocking_environment

from ct_phase import best_volumes, predict_to_file, read_results, sort_studies
from ct_phase.utils.hashing import compute_digest


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize(
    "tags", [{}, {"SeriesInstanceUID": None}, {"SeriesInstanceUID": lambda index: f"1.2.3.{index}"}]
)
def test_keys_do_not_depend_on_patient_tags(get_records, tmp_path, tags):
    def get_keys(patient):
        (record,) = get_records(
            write_datasets(build_dicom_series(PatientID=patient, PatientName=patient, **tags), tmp_path / "in")
        )
        return record["id"], record["study"], record["stamp"].split("-")[1:]  # part 0 depends on file mtimes

    assert get_keys("17") == get_keys("A longer id")


def test_malformed_uid_does_not_affect_id(get_records, tmp_path):
    def get_id(patient):
        tags = {"StudyInstanceUID": patient, "SeriesInstanceUID": patient, "SOPInstanceUID": lambda i: f"{patient}.{i}"}
        return get_records(write_datasets(build_dicom_series(**tags), tmp_path / "in"))[0]["id"]

    assert get_id("PAT17") == get_id("PAT18")


def test_index_of_interrupted_run_contains_no_patient_tag_digest(stub_model, tmp_path):
    write_datasets(datasets := build_dicom_series(PatientID="17", size=97), tmp_path / "in")
    environment, gate = create_blocking_environment(tmp_path, 97)
    command = [*COMMAND, "predict", tmp_path / "in", "--model", stub_model, "--output", tmp_path / "out/results.csv"]

    def read_index():
        return b"".join(path.read_bytes() for path in tmp_path.glob("out/.*index*"))

    with subprocess.Popen(command, env=environment) as process:
        wait_until(lambda: datasets[0].SOPInstanceUID.encode() in read_index())
        process.kill()
    gate.unlink()
    series_key = compute_digest(datasets[0].StudyInstanceUID, datasets[0].SeriesInstanceUID, 1, "17")
    assert not any(key.encode() in read_index() for key in (compute_digest("17"), series_key))


@pytest.mark.parametrize("second_phase", ["venous", "arterial"], ids=["the same scan", "the same UIDs"])
def test_two_patients_with_same_study_uid_get_separate_directories(stub_model, tmp_path, second_phase):
    for series_number in (1, 2):
        write_datasets(
            build_dicom_series(number=series_number, PatientID="first"), tmp_path / f"in/first/{series_number}"
        )
    sort_studies(tmp_path / "in", tmp_path / "out", model=stub_model)
    write_datasets(build_dicom_series(second_phase, PatientID="second"), tmp_path / "in/second")
    sort_studies(tmp_path / "in", tmp_path / "out", model=stub_model, tags="PatientID")

    rows = read_rows(tmp_path / "out/volumes.csv")
    assert len({row["id"] for row in rows}) == len(list(tmp_path.glob("out/*/*/*"))) == 3
    assert len({(row["study"], row["PatientID"]) for row in rows}) == len(list(tmp_path.glob("out/study-*"))) == 2
    assert {path.name for path in tmp_path.glob("out/study-*")} == {row["study"] for row in rows}
    predict_to_file(tmp_path / "in", tmp_path / "results.csv", model=stub_model)
    assert len(best_volumes(read_results(tmp_path / "results.csv"), "venous")) == 1 + (second_phase == "venous")


def test_separate_runs_retain_rows_of_patients_with_same_uids(stub_model, tmp_path):
    for phase in ("venous", "arterial"):
        predict_to_file(
            write_datasets(build_dicom_series(phase, PatientID=phase), tmp_path / phase),
            tmp_path / "results.csv",
            model=stub_model,
        )
    assert [record["label"] for record in read_results(tmp_path / "results.csv")] == ["venous", "arterial"]


def test_concurrent_sort_with_same_output_is_rejected(cli, stub_model, tmp_path):
    write_datasets(build_dicom_series(size=97), tmp_path / "in")
    environment, gate = create_blocking_environment(tmp_path, 97)
    arguments = ["sort", tmp_path / "in", "--model", stub_model, "--output", tmp_path / "out"]
    with subprocess.Popen([*COMMAND, *arguments], env=environment) as process:
        wait_until((tmp_path / "out/.ct-phase-lock").exists)
        status, _, message = cli(*arguments)
        gate.unlink()
    assert (status, "locked by another ct-phase sort" in message, process.returncode) == (2, True, 0)
    assert cli(*arguments)[0] == 0 and not (tmp_path / "out/.ct-phase-lock").exists()


def test_repeated_phase_and_tags_options_accumulate(cli, stub_model, tmp_path):
    for series_number, phase in enumerate(("non-contrast", "arterial", "venous", "venous"), 1):
        write_datasets(build_dicom_series(phase, series_number), tmp_path / f"in/{series_number}")
    options = ["--phase", "arterial", "--phase", "venous", "--tags", "Rows", "--tags", "Modality"]
    assert cli("sort", tmp_path / "in", "--model", stub_model, "--output", tmp_path / "out", *options)[0] == 0
    delivered = [(row["phase"], row["Rows"], row["Modality"]) for row in read_rows(tmp_path / "out/volumes.csv")]
    assert delivered == [("arterial", "96", "CT"), ("venous", "96", "CT")]
