"""The 0 HU that a registration writes outside the source image becomes air, unlike other zero-filled regions."""

from functools import cache

import numpy as np
import pytest
import SimpleITK
from builders import build_enhanced_ct, build_nifti, build_reordered_series, find_only_scan, write_datasets
from numpy.testing import assert_array_equal

from ct_phase.formats.registration_fill import FillFilter, StoredPlane
from ct_phase.inference.preparation import prepare_scan
from ct_phase.models.preprocessing import Preprocessing
from ct_phase.scans import mixed_passes, validation
from ct_phase.synthetic.demo_study import create_dicom_datasets
from ct_phase.synthetic.phantom import Phantom

SPACING_MM = (8.0, 4.0, 4.0)
POSITIONS_MM = np.arange(-150, 100, SPACING_MM[0])
# Rotation about x, y and z in degrees, and translation in mm.
TRANSFORMS = {
    "left and top bands": ((0, 0, 0), (-20, -12, 0)),
    "right and bottom bands": ((0, 0, 0), (20, 60, 0)),
    "bottom band": ((0, 0, 0), (0, 60, 0)),
    "wedges": ((0, 0, 10), (0, 0, 0)),
    "narrow wedges": ((0, 0, -1.5), (0, 0, 0)),
    "first slices": ((0, 0, 0), (0, 0, -24)),
    "last slices": ((0, 0, 0), (0, 0, 24)),
    "many last slices and a band": ((0, 0, 0), (8, 0, 100)),
    "partial end slices": ((4, 0, 0), (0, 0, 0)),
    "rigid": ((-3, 5, 7), (10, -15, 20)),
}


@cache
def render_volume(phase="venous"):
    return Phantom().render_volume(phase, POSITIONS_MM, 96).astype(np.int16)


def resample_volume(hu, transform_name, fill_value=0):
    angles_degrees, translation_mm = TRANSFORMS[transform_name]
    image = SimpleITK.GetImageFromArray(hu)
    image.SetSpacing(SPACING_MM[::-1])
    center_mm = image.TransformContinuousIndexToPhysicalPoint([(size - 1) / 2 for size in image.GetSize()])
    transform = SimpleITK.Euler3DTransform(center_mm, *np.radians(angles_degrees), translation_mm)
    return SimpleITK.GetArrayFromImage(SimpleITK.Resample(image, transform, SimpleITK.sitkLinear, fill_value))


def write_nifti(hu, path, **options):
    build_nifti(hu, spacing=SPACING_MM, **options).to_filename(path)
    return path


def build_signed_series(hu):
    datasets = create_dicom_datasets(hu, POSITIONS_MM)
    for dataset, plane in zip(datasets, hu, strict=True):
        dataset.set_pixel_data(plane, "MONOCHROME2", 16)
        dataset.RescaleIntercept = 0
    return datasets


WRITERS = {
    "nifti": lambda hu, directory: write_nifti(hu, directory / "ct.nii.gz"),
    "sagittal nifti": lambda hu, directory: write_nifti(hu, directory / "ct.nii", axes=(0, 1, 2)),
    "unsigned dicom": lambda hu, directory: write_datasets(
        build_reordered_series(hu, (0, 1, 2), (False,) * 3, SPACING_MM), directory
    ),
    "signed dicom": lambda hu, directory: write_datasets(build_signed_series(hu), directory),
}


def get_codes(scan):
    return {decoded.code for decoded in scan.decode(range(len(scan))) if hasattr(decoded, "code")}


@pytest.mark.parametrize("write_volume", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("transform_name", TRANSFORMS)
def test_fill_is_read_as_air(tmp_path, transform_name, write_volume):
    write_volume(resample_volume(render_volume(), transform_name), tmp_path)
    scan = find_only_scan(tmp_path)
    assert get_codes(scan) == {"registration_fill"}
    # Tissue of exactly 0 HU next to the fill, and fill of a few pixels in a corner, cannot be told apart.
    assert (scan.read() != resample_volume(render_volume(), transform_name, fill_value=-1000)).mean() < 1e-3


@pytest.mark.parametrize("transform_name", ["right and bottom bands", "wedges", "last slices", "rigid"])
def test_registered_scan_is_ok_with_warning(get_records, transform_name):
    (record,) = get_records(resample_volume(render_volume(), transform_name), spacing=SPACING_MM)
    assert (record["status"], record["label"], record["codes"]) == ("ok", "venous", ["registration_fill"])


def test_short_last_row_of_rotated_image_is_not_an_incomplete_copy(tmp_path):
    hu = render_volume().copy()
    hu[:, 90:], hu[-1, 89, 40:] = 0, 0
    assert get_codes(find_only_scan(write_nifti(hu, tmp_path / "ct.nii"))) == {"registration_fill"}


def test_filled_end_slices_are_air_when_read_alone(tmp_path):
    hu = np.pad(render_volume(), [(20, 20), (0, 0), (0, 0)])
    scan = find_only_scan(write_nifti(hu, tmp_path / "ct.nii.gz"))
    assert_array_equal(scan.read([0, 60]), -1000)
    assert scan.find_nonblank_range() == range(20, 20 + len(POSITIONS_MM))
    samples = {index: validation.subsample_slice(image) for index, image in enumerate(scan.read())}
    assert list(mixed_passes.detect_mixed_passes(scan, samples)) == []


def test_filled_end_slices_are_not_sampled(tmp_path):
    hu = np.pad(render_volume(), [(20, 20), (0, 0), (0, 0)])
    prepared = prepare_scan(find_only_scan(write_nifti(hu, tmp_path / "ct.nii")), Preprocessing(size=32))
    assert [image.slice_index for image in prepared.images] == list(range(20, 20 + len(POSITIONS_MM)))


def test_converted_nifti_has_air_instead_of_fill(cli, stub_model, tmp_path):
    WRITERS["unsigned dicom"](resample_volume(render_volume(), "left and top bands"), tmp_path / "in")
    options = ("--model", stub_model, "--convert", "nifti")
    assert cli("sort", tmp_path / "in", "--output", tmp_path / "out", *options)[0] == 0
    (path,) = tmp_path.glob("out/**/volume.nii.gz")
    assert get_codes(find_only_scan(path)) == set()
    assert_array_equal(find_only_scan(path).read(), find_only_scan(tmp_path / "in").read())


@pytest.mark.parametrize("transform_name", [None, "left and top bands", "wedges"])
@pytest.mark.parametrize("copied_fraction", [0.3, 0.51, 0.95, 0.99])
@pytest.mark.parametrize("name", ["ct.nii", "000.dcm"])
def test_incomplete_copy_reports_zero_filled(tmp_path, name, copied_fraction, transform_name):
    hu = resample_volume(render_volume(), transform_name) if transform_name else render_volume()
    if name == "ct.nii":
        write_nifti(hu, tmp_path / name)
    else:
        write_datasets([build_enhanced_ct(build_signed_series(hu)[::-1])], tmp_path)
    content = (tmp_path / name).read_bytes()
    header_bytes, row_bytes = len(content) - hu.nbytes, hu[0, 0].nbytes
    copied_bytes = header_bytes + int((int(copied_fraction * hu.nbytes / row_bytes) + 0.5) * row_bytes)
    (tmp_path / name).write_bytes(content[:copied_bytes].ljust(len(content), b"\0"))
    assert "zero_filled" in get_codes(find_only_scan(tmp_path))


@pytest.mark.parametrize(
    "zero_region", [np.s_[16:], np.s_[13], np.s_[13, 48:]], ids=["last half", "inner slice", "part of an inner slice"]
)
def test_zeros_that_resampling_does_not_explain_report_zero_filled(tmp_path, zero_region):
    hu = render_volume().copy()
    hu[zero_region] = 0
    assert get_codes(find_only_scan(write_datasets(build_signed_series(hu), tmp_path))) == {"zero_filled"}


@pytest.mark.parametrize("air_hu", [0, -1000])
def test_registered_subtraction_is_not_ok(get_records, air_hu):
    noise = np.random.default_rng(0).normal(0, 10, render_volume().shape)
    difference = np.where(render_volume() < -500, air_hu, (render_volume() - render_volume("arterial")) / 2 + noise)
    (record,) = get_records(resample_volume(difference.astype(np.int16), "rigid"), spacing=SPACING_MM)
    assert record["status"] != "ok" and {"subtraction", "not_hu"} & set(record["codes"])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
def test_mask_background_is_preserved(tmp_path, dtype):
    mask = np.pad(render_volume() > 100, [(2, 2), (0, 0), (0, 0)]).astype(dtype)
    assert_array_equal(find_only_scan(write_nifti(mask, tmp_path / "mask.nii")).read(), mask)


def test_ordinary_scan_needs_no_additional_read():
    fill_filter = FillFilter(pytest.fail, len(POSITIONS_MM), is_axial=True, is_in_file_order=True)
    planes = [StoredPlane(index, hu, hu) for index, hu in enumerate(render_volume())]
    assert all(hu is planes[index].hu for index, hu in fill_filter.filter_planes(planes))
