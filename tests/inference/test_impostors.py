"""Inputs that only resemble a valid scan never get the status `ok`, and valid scans cause no false positives."""

import csv
from functools import cache

import nibabel
import numpy as np
import pytest
from builders import (
    SPACING,
    build_dicom_series,
    build_enhanced_ct,
    build_nifti,
    build_reordered_series,
    build_volume,
    list_scans,
    write_datasets,
)

from ct_phase.findings import ReviewCode
from ct_phase.inference.preparation import prepare_scan
from ct_phase.models.preprocessing import Preprocessing
from ct_phase.synthetic.demo_study import create_dicom_datasets
from ct_phase.synthetic.phantom import Phantom


@cache
def render_volume(phase, shift_mm=0):
    return Phantom().render_volume(phase, np.arange(-150, 100, 8) + shift_mm, 96)


def interleave_volumes(*volumes):
    return np.stack(volumes, 1).reshape(-1, *volumes[0].shape[1:])


VOLUME_COMBINATIONS = {
    "stacked": lambda first, second: np.concatenate([first, second]),
    "stacked, second reversed": lambda first, second: np.concatenate([first, second[::-1]]),
    "stacked, unequal lengths": lambda first, second: np.concatenate([first[len(first) // 2 :], second]),
    "interleaved": interleave_volumes,
    "interleaved at one end": lambda first, second: np.concatenate(
        [second[:-8], interleave_volumes(first[-8:], second[-8:])]
    ),
    "three interleaved": lambda first, second: interleave_volumes(first, second, second),
}


@pytest.mark.parametrize("combine_volumes", VOLUME_COMBINATIONS.values(), ids=VOLUME_COMBINATIONS)
@pytest.mark.parametrize("first_phase", ["non-contrast", "arterial"])
def test_two_phases_in_one_array_report_mixed_passes(get_records, combine_volumes, first_phase):
    (record,) = get_records(combine_volumes(render_volume(first_phase), render_volume("venous", 3)), spacing=(8, 4, 4))
    assert (record["status"], record["codes"][0]) == ("review", "mixed_passes")


@pytest.mark.parametrize("combine_volumes", VOLUME_COMBINATIONS.values(), ids=VOLUME_COMBINATIONS)
def test_two_real_phases_in_one_array_report_mixed_passes(get_records, real_data, combine_volumes):
    arterial, venous = (scan.read()[:, ::2, ::2] for scan in list_scans(real_data / "dicom/liver-study/4-three-phase"))
    assert "mixed_passes" in get_records(combine_volumes(arterial, venous), spacing=(7.5, 1.4, 1.4))[0]["codes"]


@pytest.mark.parametrize("keep_air", [False, True])
def test_real_subtraction_image_is_detected(get_records, real_data, keep_air):
    arterial, venous = (scan.read() for scan in list_scans(real_data / "dicom/liver-study/4-three-phase"))
    difference = np.where(keep_air & (venous < -500), -1000, venous - arterial)
    assert "subtraction" in get_records(difference, spacing=(7.5, 0.7, 0.7))[0]["codes"]


def write_nifti_with_intercept(path):
    image = build_nifti((build_volume() + 1024).astype(np.uint16))
    image.header.set_slope_inter(1, -1024)
    image.to_filename(path)


WRITERS_BY_FILE_NAME = {
    "a.nii": lambda path: build_nifti(build_volume()).to_filename(path),
    "scaled.nii": write_nifti_with_intercept,
    "sagittal.nii": lambda path: build_nifti(build_volume(), axes=(0, 1, 2)).to_filename(path),
    "000.dcm": lambda path: write_datasets([build_enhanced_ct(build_dicom_series())], path.parent),
}


@pytest.mark.parametrize("name", WRITERS_BY_FILE_NAME)
@pytest.mark.parametrize("copied_fraction", [0.45, 0.9])
def test_partially_copied_file_reports_zero_filled(get_records, tmp_path, name, copied_fraction):
    WRITERS_BY_FILE_NAME[name](path := tmp_path / name)
    assert get_records(path)[0]["status"] == "ok"
    content = path.read_bytes()
    path.write_bytes(content[: int(copied_fraction * len(content))].ljust(len(content), b"\0"))
    assert "zero_filled" in get_records(path)[0]["codes"]


def test_partially_copied_slice_reports_zero_filled(get_records, tmp_path):
    content = (path := write_datasets(build_dicom_series(), tmp_path) / "005.dcm").read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert "zero_filled" in get_records(tmp_path)[0]["codes"]


def test_air_stored_as_zero_is_not_reported_as_zero_filled(get_records, tmp_path):
    datasets = build_dicom_series()
    for dataset in datasets:
        dataset.set_pixel_data(np.where(dataset.pixel_array < 200, 0, dataset.pixel_array), "MONOCHROME2", 16)
    assert get_records(write_datasets(datasets, tmp_path))[0]["codes"] == []


@pytest.mark.parametrize("axes", [(2, 1, 0), (1, 2, 0), (1, 0, 2)])
def test_axis_order_inconsistent_with_spacing_reports_axes_misfit(get_records, axes):
    hu, spacing = render_volume("venous").repeat(2, 0)[1:], (5, *SPACING[1:])
    for record in (
        *get_records(hu.transpose(axes), spacing=spacing),
        *get_records(hu, spacing=[spacing[axis] for axis in axes]),
    ):
        assert "axes_misfit" in record["codes"]


def test_placeholder_spacing_in_memory_reports_guessed_geometry(get_records):
    hu = build_volume(size=512)
    for records in (
        get_records(hu, spacing=(1, 1, 1)),
        get_records(nibabel.Nifti1Image(hu.T, np.eye(4) + 99 * np.eye(4, k=3))),
        get_records(nibabel.Nifti1Image(hu.T, np.eye(4))),
        get_records(nibabel.Nifti1Image(hu.T, None)),
    ):
        assert "guessed_geometry" in records[0]["codes"]


def test_real_torsos_have_no_review_findings(real_data):
    rows = [
        row
        for manifest_name in ("labels.csv", "validation.csv")
        for row in csv.DictReader((real_data / manifest_name).read_text().splitlines())
    ]
    torsos = list_scans(*(real_data / row["path"] for row in rows if row["phase"]))
    findings = [
        finding
        for scan in torsos
        for finding in prepare_scan(scan, Preprocessing(size=8, slice_step_mm=15, min_slices=16)).findings
    ]
    assert len(torsos) >= 100 and [finding for finding in findings if isinstance(finding.code, ReviewCode)] == []


def test_zero_padded_reformat_is_not_reported_as_zero_filled(get_records, tmp_path):
    padded = np.pad(render_volume("venous"), [(10, 0), (0, 0), (0, 0)], constant_values=-1024)
    coronal = build_reordered_series(padded, axes=(1, 0, 2), flips=(False, True, False), spacing=(8, 4, 4))
    assert "zero_filled" not in get_records(write_datasets(coronal, tmp_path))[0]["codes"]


@pytest.mark.parametrize("indices", [[5] * 11, [5, 6] * 6, [0, 1, 2] + [5] * 8])
def test_identical_slices_need_review_in_every_format(get_records, tmp_path, indices):
    hu = build_volume()[indices]
    build_nifti(hu).to_filename(tmp_path / "ct.nii")
    write_datasets(create_dicom_datasets(hu, np.arange(len(hu)) * SPACING[0]), tmp_path / "dicom")
    records = get_records(tmp_path) + get_records(hu, spacing=SPACING)
    assert [(record["status"], "identical_slices" in record["codes"]) for record in records] == [("review", True)] * 3
