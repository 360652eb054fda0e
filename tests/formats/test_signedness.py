"""Negative stored values are recovered despite a wrong signedness or bit depth, and unsigned values are preserved."""

import nibabel
import numpy as np
import pytest
from builders import SIZE, build_dicom_series, build_nifti, build_volume, find_only_scan, write_datasets, write_encoded
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid

IS_OUTSIDE = np.hypot(*np.ogrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]) > 1


def build_series(stored_values, intercept=-1024, **tags):
    """Return datasets whose pixel data is the low 16 bits of `stored_values`, declared unsigned by default."""
    datasets = build_dicom_series(**{"RescaleIntercept": intercept, "PixelRepresentation": 0} | tags)
    for dataset, plane in zip(datasets, stored_values, strict=True):
        dataset.PixelData = plane.astype("<u2").tobytes()
    return datasets


def build_hu():
    return build_volume().astype(np.int64)


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize("intercept", [-1024, 0])
@pytest.mark.parametrize(("bits_stored", "bit_mask"), [(16, 0xFFFF), (12, 0xFFFF), (12, 0xFFF)])
def test_signed_pixels_declared_unsigned_are_recovered(tmp_path, bits_stored, bit_mask, intercept, is_declared):
    hu = build_hu()
    hu[:, 48, 48] = 2096 - 1024  # bone whose stored value equals the 12-bit padding
    datasets = build_series(np.where(IS_OUTSIDE, -2000, hu - intercept) & bit_mask, intercept, BitsStored=bits_stored)
    if is_declared:
        for dataset in datasets:
            dataset.add_new("PixelPaddingValue", "SS", -2000)
    assert_array_equal(find_only_scan(write_datasets(datasets, tmp_path)).read(), np.where(IS_OUTSIDE, -1000, hu))


@pytest.mark.parametrize("pixel_representation", [0, 1])
def test_padding_that_exceeds_bits_stored_is_air(tmp_path, pixel_representation):
    stored_values = np.where(IS_OUTSIDE, -3024, build_hu())
    datasets = build_series(stored_values, intercept=0, BitsStored=12, PixelRepresentation=pixel_representation)
    assert_array_equal(find_only_scan(write_datasets(datasets, tmp_path)).read(), stored_values.clip(-1000))


@pytest.mark.parametrize("intercept", [-1024, 0])
@pytest.mark.parametrize("bits_stored", [12, 16])
def test_negative_air_noise_without_padding_is_recovered(tmp_path, bits_stored, intercept):
    hu = build_hu() - np.random.default_rng(0).integers(0, 40, build_hu().shape)
    datasets = build_series((hu - intercept) % 2**bits_stored, intercept, BitsStored=bits_stored)
    assert_array_equal(find_only_scan(write_datasets(datasets, tmp_path)).read(), hu.clip(-1000))


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLSLossless, uid.RLELossless])
def test_converted_nifti_has_negative_padding(cli, stub_model, tmp_path, syntax):
    write_encoded(build_series(np.where(IS_OUTSIDE, -2000, build_hu() + 1024)), tmp_path / "in", syntax)
    options = ("--model", stub_model, "--convert", "nifti")
    assert cli("sort", tmp_path / "in", "--output", tmp_path / "out", *options)[0] == 0
    (path,) = tmp_path.glob("out/**/volume.nii.gz")
    voxels = np.asarray(nibabel.load(path).dataobj).T
    assert voxels.dtype == np.int16
    assert_array_equal(voxels, np.where(IS_OUTSIDE, -3024, build_hu()))


def test_signed_voxels_in_unsigned_nifti_are_recovered(tmp_path):
    hu = np.where(IS_OUTSIDE, -3024, build_hu())
    build_nifti(hu.astype(np.uint16)).to_filename(tmp_path / "ct.nii")
    assert_array_equal(find_only_scan(tmp_path).read(), hu.clip(-1000))


@pytest.mark.parametrize("has_padding", [False, True])
@pytest.mark.parametrize(("bits_stored", "metal_values"), [(16, [33000, 50000, 65535]), (12, [2096, 3000, 4095])])
def test_unsigned_metal_is_preserved(tmp_path, bits_stored, metal_values, has_padding):
    stored_values = build_hu() + 1024
    stored_values[:, 47:50, 40:50] = np.array(metal_values)[:, None]
    stored_values[:, 47:50, [0, -1]] = metal_values[-1]  # implants at the edge of the field of view
    is_padding = IS_OUTSIDE & has_padding
    datasets = build_series(np.where(is_padding, 2**bits_stored - 2000, stored_values), BitsStored=bits_stored)
    expected_hu = np.where(is_padding, -1000, stored_values - 1024)
    assert_array_equal(find_only_scan(write_datasets(datasets, tmp_path)).read(), expected_hu)


@pytest.mark.parametrize(("slope", "intercept"), [(1, -32768), (0.03125, -1024)])
def test_tissue_with_sign_bit_at_border_is_preserved(tmp_path, slope, intercept):
    hu = np.where(IS_OUTSIDE, 50, build_hu().clip(max=1000))
    datasets = build_series((hu - intercept) / slope, intercept, RescaleSlope=slope)
    assert_allclose(find_only_scan(write_datasets(datasets, tmp_path)).read(), hu)
