"""Corrections are matched to volumes by content, and unmatched corrections are reported."""

import csv
import shutil
from functools import partial

import pytest
from builders import build_dicom_series, build_nifti, build_volume, write_datasets

from ct_phase import predict_to_file, read_results
from ct_phase.apps.review import ReviewSession


@pytest.fixture
def export(tmp_path):
    for name, phase in (("a", "venous"), ("b", "arterial"), ("duplicate of b", "arterial")):
        (tmp_path / "export" / name).mkdir(parents=True)
        build_nifti(build_volume(phase)).to_filename(tmp_path / "export" / name / "ct.nii")
    return tmp_path / "export"


@pytest.fixture
def run_sort(cli, stub_model, tmp_path):
    return partial(
        cli, "sort", "--model", stub_model, "--output", tmp_path / "out", "--corrections", tmp_path / "c.csv"
    )


@pytest.fixture
def exclude_volumes(stub_model, tmp_path):
    """Return a function that excludes the volumes whose source contains `text`, as `ct-phase review` does."""

    def exclude_by_source(export, text):
        predict_to_file(export, results := tmp_path / "results.csv", model=stub_model)
        review = ReviewSession(results, tmp_path / "c.csv")
        ids = [record["id"] for record in read_results(results) if text in record["source"]]
        for volume_id in ids:
            review.set_correction(volume_id, "exclude")
        return ids

    return exclude_by_source


def read_delivered_volumes(tmp_path):
    rows = csv.DictReader((tmp_path / "out/volumes.csv").read_text().splitlines())
    return sorted((row["source"].split("/")[-2], row["status"]) for row in rows)


@pytest.mark.parametrize("written_by", ["review", "user", "release 0.3.0"])
def test_exclusion_applies_to_copy_with_new_mtimes(export, exclude_volumes, run_sort, tmp_path, written_by):
    ids = exclude_volumes(export, "/a/") + exclude_volumes(export, "/duplicate")
    options = []
    if written_by == "user":
        (tmp_path / "c.csv").write_text("id,phase\n" + "".join(f"{volume_id},exclude\n" for volume_id in ids))
        options = ["--results", tmp_path / "results.csv"]
    elif written_by == "release 0.3.0":
        lines = (tmp_path / "c.csv").read_text().splitlines()
        (tmp_path / "c.csv").write_text("\n".join([lines[0], *(line.rpartition("-")[0] + '"' for line in lines[1:])]))
    copy = shutil.copytree(export, tmp_path / "copy", copy_function=shutil.copyfile)
    assert run_sort(copy, *options)[0] == 0
    assert read_delivered_volumes(tmp_path) == [("b", "ok")]


def test_correction_is_not_applied_to_different_content_at_same_path(export, exclude_volumes, run_sort, tmp_path):
    exclude_volumes(export, "/a/")
    hu = build_volume("venous").copy()
    hu[1:] = build_volume("delayed")[1:]  # the same size and header, so the same id
    build_nifti(hu).to_filename(export / "a/ct.nii")
    assert run_sort(export)[0] == 0
    assert read_delivered_volumes(tmp_path)[0] == ("a", "review")


def test_correction_is_not_applied_to_another_patient_with_same_uids(exclude_volumes, run_sort, tmp_path):
    exclude_volumes(write_datasets(build_dicom_series("venous", PatientID="1"), tmp_path / "first/ct"), "first")
    assert run_sort(write_datasets(build_dicom_series("arterial", PatientID="2"), tmp_path / "second/ct"))[0] == 0
    assert read_delivered_volumes(tmp_path) == [("second", "review")]


def test_unmatched_correction_aborts_sort(export, exclude_volumes, run_sort, tmp_path):
    (volume_id,) = exclude_volumes(export, "/a/")
    build_nifti(build_volume("venous")).to_filename(export / "a/ct.nii.gz")
    (export / "a/ct.nii").unlink()
    status, _, message = run_sort(export)
    assert (status, (tmp_path / "out").exists()) == (2, False)
    assert f"row 2: exclude, id {volume_id} {export}/a/ct.nii" in message

    status, _, message = run_sort(export, "--ignore-unmatched")
    assert (status, volume_id in message, len(read_delivered_volumes(tmp_path))) == (0, True, 3)


def test_repeated_corrections_option_is_rejected(export, run_sort, tmp_path):
    status, _, message = run_sort(export, "--corrections", tmp_path / "other.csv")
    assert status == 2 and "--corrections takes one value" in message
