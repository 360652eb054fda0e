"""Reading of NIfTI, NRRD and MetaImage files."""

import tempfile
import tracemalloc
import zipfile

import nibabel
import numpy as np
import pytest
import SimpleITK
from builders import SPACING, build_nifti, build_volume, find_only_scan, list_scans
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from ct_phase import find_scans


@given(
    axes=st.permutations(range(3)),
    flips=st.tuples(*[st.booleans()] * 3),
    image_class=st.sampled_from([nibabel.Nifti1Image, nibabel.Nifti2Image]),
    suffix=st.sampled_from([".nii", ".nii.gz"]),
    dtype=st.sampled_from([np.int16, np.int32, np.float32, np.float64]),
)
def test_any_nifti_axis_order_matches_simpleitk(tmp_path_factory, axes, flips, image_class, suffix, dtype):
    hu, spacing = build_volume()[:, ::2, ::3], (20.0, 8.0, 12.0)
    build_nifti(hu.astype(dtype), axes, flips, image_class, spacing).to_filename(
        path := tmp_path_factory.mktemp("nifti") / f"a{suffix}"
    )
    scan = find_only_scan(path)
    assert_array_equal(scan.read(), hu)
    assert_allclose((scan.slice_spacing_mm, *scan.pixel_spacing_mm), spacing)
    if image_class is nibabel.Nifti1Image:
        assert_array_equal(
            scan.read(), SimpleITK.GetArrayFromImage(SimpleITK.DICOMOrient(SimpleITK.ReadImage(path), "LPS"))
        )


def replace_sform_with_qform(image):
    image.set_qform(image.affine, 1)
    image.set_sform(None, 0)
    return image


def add_shear(image):
    return nibabel.Nifti1Image(image.dataobj, image.affine + np.triu(np.full((4, 4), 0.01), 1))


def apply_slope_and_intercept(image):
    image = nibabel.Nifti1Image(((image.get_fdata() + 1024) * 2).astype(np.uint16), image.affine)
    image.header.set_slope_inter(0.5, -1024)
    return image


def convert_to_big_endian(image):
    return nibabel.Nifti1Image(image.dataobj, image.affine, image.header.as_byteswapped(">"))


def convert_to_meters(image):
    image = nibabel.Nifti1Image(image.dataobj, np.diag([1e-3, 1e-3, 1e-3, 1]) @ image.affine)
    image.header.set_xyzt_units("meter")
    return image


def replace_air_with_nan(image):
    return nibabel.Nifti1Image(np.where(image.get_fdata() == -1000, np.nan, image.get_fdata()), image.affine)


@pytest.mark.parametrize(
    "transform",
    [
        replace_sform_with_qform,
        add_shear,
        apply_slope_and_intercept,
        convert_to_big_endian,
        convert_to_meters,
        replace_air_with_nan,
    ],
)
def test_nifti_variants_give_same_slices(tmp_path, transform):
    transform(build_nifti(build_volume(), flips=(True, False, True))).to_filename(tmp_path / "a.nii.gz")
    (tmp_path / "a.nii.gz").rename(tmp_path / "no extension")
    scan = find_only_scan(tmp_path)
    assert_array_equal(scan.read(), build_volume())
    assert_allclose((scan.slice_spacing_mm, *scan.pixel_spacing_mm), SPACING, rtol=1e-3)


def test_4d_nifti_gives_one_scan_per_volume(tmp_path):
    images = [build_nifti(build_volume(phase)) for phase in ("arterial", "venous")]
    nibabel.Nifti1Image(np.stack([image.dataobj for image in images], -1), images[0].affine).to_filename(
        tmp_path / "a.nii.gz"
    )
    first, second = list_scans(tmp_path)
    assert (first.origin.part, second.origin.part) == (1, 2)
    assert_array_equal(second.read(), build_volume("venous"))
    assert_array_equal(first.read(), build_volume("arterial"))


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_nrrd_and_metaimage_are_read(tmp_path, suffix):
    image = SimpleITK.GetImageFromArray(build_volume())
    image.SetSpacing(SPACING[::-1])
    SimpleITK.WriteImage(SimpleITK.DICOMOrient(image, "ASR"), tmp_path / f"a{suffix}", useCompression=True)
    assert_array_equal(find_only_scan(tmp_path).read(), build_volume())


def test_volumes_in_zip_leave_no_temporary_files(tmp_path, monkeypatch):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(build_volume()), tmp_path / "a.nrrd")
    build_nifti(build_volume()).to_filename(tmp_path / "b.nii.gz")
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as archive:
        for name in ("a.nrrd", "b.nii.gz"):
            archive.write(tmp_path / name, name)
    (temporary_directory := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    assert_array_equal([scan.read() for scan in list_scans(tmp_path / "both.zip")], [build_volume()] * 2)
    assert not list(temporary_directory.iterdir())


def test_data_file_outside_header_directory_is_rejected(tmp_path):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(build_volume()), tmp_path / "a.mhd")
    (tmp_path / "upload").mkdir()
    (tmp_path / "upload/a.mhd").write_text((tmp_path / "a.mhd").read_text().replace("a.raw", "../a.raw"))
    (rejection,) = find_scans(tmp_path / "upload")
    assert rejection.status == "error"
    assert "beside it" in rejection.reason


def test_peak_memory_is_independent_of_compressed_nifti_size(tmp_path):
    def measure_peak_bytes(repeat_count):
        build_nifti(np.tile(build_volume(), (repeat_count, 1, 1))).to_filename(
            path := tmp_path / f"{repeat_count}.nii.gz"
        )
        tracemalloc.start()
        find_only_scan(path).read(range(0, 11 * repeat_count, repeat_count))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(100) < measure_peak_bytes(10) + 2**20  # The larger volume has 20 MB of voxels.


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Pair, nibabel.Nifti2Pair, nibabel.AnalyzeImage])
@pytest.mark.parametrize("name", ["a.img", "a.img.gz"])
def test_header_and_image_pair_is_found_by_either_path(tmp_path, image_class, name):
    image = build_nifti(build_volume(), flips=(False, True, False))  # The orientation assumed for Analyze.
    image_class(image.dataobj, image.affine).to_filename(tmp_path / name)
    for path in (tmp_path, *tmp_path.iterdir()):
        assert_array_equal(find_only_scan(path).read(), build_volume())


NONCONFORMING_HEADER_FIELDS = {
    "no intercept": {"scl_slope": 1, "scl_inter": np.nan},
    "a negative voxel size": {"pixdim": [1, -4, 4, 20, 1, 1, 1, 1]},
    "a negative slice step": {"pixdim": [1, 4, 4, -20, 1, 1, 1, 1]},
    "a quaternion just over 1": {"quatern_d": 1.0001},
}


@pytest.mark.parametrize("fields", NONCONFORMING_HEADER_FIELDS.values(), ids=NONCONFORMING_HEADER_FIELDS)
def test_nonconforming_nifti_header_matches_simpleitk(tmp_path, fields):
    content = replace_sform_with_qform(build_nifti(build_volume(), spacing=(20, 4, 4))).to_bytes()
    header = nibabel.Nifti1Header(content[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    (path := tmp_path / "a.nii").write_bytes(header.binaryblock + content[348:])
    expected = SimpleITK.GetArrayFromImage(SimpleITK.DICOMOrient(SimpleITK.ReadImage(path), "LPS"))
    assert_array_equal(find_only_scan(path).read(), expected)


def write_nrrd(path, voxels, *header_lines):
    sizes = " ".join(map(str, voxels.shape[::-1]))
    header = [
        "NRRD0005",
        "type: short",
        f"dimension: {voxels.ndim}",
        f"sizes: {sizes}",
        "endian: little",
        "encoding: raw",
        *header_lines,
    ]
    path.write_bytes("\n".join([*header, "", ""]).encode() + voxels.astype("<i2").tobytes())
    return path


@pytest.mark.parametrize(
    ("axis", "kinds", "directions"),
    [(-1, "list domain domain domain", "none {}"), (0, "domain domain domain list", "{} none")],
)
def test_slicer_sequence_gives_one_scan_per_volume(tmp_path, axis, kinds, directions):
    volumes = [build_volume("arterial"), build_volume("venous")]
    directions_field = "space directions: " + directions.format("(4,0,0) (0,4,0) (0,0,20)")
    write_nrrd(tmp_path / "a.seq.nrrd", np.stack(volumes, axis), "space: LPS", f"kinds: {kinds}", directions_field)
    assert_array_equal([scan.read() for scan in list_scans(tmp_path)], volumes)


@pytest.mark.parametrize(
    "header_lines",
    [
        ("space: LPS", "space directions: (0.004,0,0) (0,0.004,0) (0,0,0.02)", 'space units: "m" "m" "m"'),
        ("spacings: 0.4 0.4 2", 'units: "cm" "cm" "cm"'),
    ],
)
def test_nrrd_units_are_converted_to_mm(tmp_path, header_lines):
    scan = find_only_scan(write_nrrd(tmp_path / "a.nrrd", build_volume(), *header_lines))
    assert_allclose((scan.slice_spacing_mm, *scan.pixel_spacing_mm), (20, 4, 4))
    assert scan.findings == ()


def test_placeholder_geometry_is_reported_but_real_1_mm_spacing_is_not(tmp_path):
    write_nrrd(tmp_path / "a.nrrd", build_volume())
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(build_volume()), tmp_path / "b.mha")
    nibabel.Nifti1Image(build_volume().T, np.eye(4)).to_filename(tmp_path / "c.nii")
    nibabel.Nifti1Image(build_volume().T, None).to_filename(tmp_path / "d.nii")
    nibabel.Nifti1Image(build_volume().T, np.eye(4) + 99 * np.eye(4, k=3)).to_filename(tmp_path / "e.nii")
    assert ["guessed_geometry" in [finding.code for finding in scan.findings] for scan in list_scans(tmp_path)] == [
        True
    ] * 4 + [False]


def test_4d_bolus_monitoring_gives_one_rejection(tmp_path):
    nibabel.Nifti1Image(build_volume().T[:, :, None], np.diag([4, 4, 5, 1])).to_filename(tmp_path / "a.nii")
    assert [rejection.cause.code for rejection in find_scans(tmp_path)] == ["bolus_monitoring"]
