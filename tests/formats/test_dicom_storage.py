"""The same volume gives the same slices for every DICOM encoding and file layout."""

import os
import shutil
import zipfile

import numpy as np
import pytest
import SimpleITK
from builders import (
    JPEG_XL,
    POSITIONS_MM,
    SPACING,
    build_dicom_series,
    build_enhanced_ct,
    build_reordered_series,
    build_volume,
    find_only_scan,
    list_scans,
    set_tags,
    write_datasets,
    write_encoded,
)
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid
from pydicom.fileset import FileSet

from ct_phase import find_scans
from ct_phase.synthetic.demo_study import create_dicom_datasets

TRANSFER_SYNTAXES = [
    *(uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian),
    *(uid.DeflatedExplicitVRLittleEndian, uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless),
    *(uid.JPEG2000Lossless, uid.HTJ2KLossless, JPEG_XL),
]


@pytest.mark.parametrize("syntax", TRANSFER_SYNTAXES, ids=lambda syntax: syntax.keyword or "JPEGXL")
@pytest.mark.parametrize("multi_frame", [False, True])
def test_every_transfer_syntax_is_decoded(tmp_path, syntax, multi_frame):
    scan = find_only_scan(
        write_encoded(
            [build_enhanced_ct(build_dicom_series())] if multi_frame else build_dicom_series(), tmp_path, syntax
        )
    )
    assert_array_equal(scan.read(), build_volume())
    assert_allclose(scan.positions_mm, POSITIONS_MM)
    assert scan.warnings == scan.review_reasons == []


def test_legacy_converted_multi_frame_is_split_into_two_passes(tmp_path):
    enhanced_dataset = build_enhanced_ct(
        build_dicom_series("arterial") + build_dicom_series("venous"), uid.LegacyConvertedEnhancedCTImageStorage
    )
    first, second = list_scans(write_datasets([enhanced_dataset], tmp_path))
    assert_array_equal(first.read(), build_volume("arterial"))
    assert_array_equal(second.read(), build_volume("venous"))


@given(
    axes=st.permutations(range(3)),
    flips=st.tuples(*[st.booleans()] * 3),
    syntax=st.sampled_from(TRANSFER_SYNTAXES),
    random=st.randoms(),
)
def test_any_orientation_order_and_syntax_matches_simpleitk(tmp_path_factory, axes, flips, syntax, random):
    hu, spacing = build_volume()[:, 4:92:4, ::3], (20.0, 16.0, 12.0)
    datasets = build_reordered_series(hu, axes, flips, spacing)
    random.shuffle(datasets)
    directory = write_encoded(
        set_tags(datasets, InstanceNumber=lambda index: index + 1), tmp_path_factory.mktemp("dicom"), syntax
    )
    scan = find_only_scan(directory)
    assert_array_equal(scan.read(), hu)
    assert_allclose((scan.slice_spacing_mm, *scan.pixel_spacing_mm), spacing)
    if syntax not in (uid.HTJ2KLossless, JPEG_XL, uid.DeflatedExplicitVRLittleEndian):
        image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
        assert_array_equal(scan.read(), SimpleITK.GetArrayFromImage(SimpleITK.DICOMOrient(image, "LPS")))


UNUSUAL_TAGS = {
    "empty UIDs": {"StudyInstanceUID": "", "SeriesInstanceUID": "", "SOPInstanceUID": ""},
    "missing UIDs": dict.fromkeys(("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")),
    "malformed UIDs": {"StudyInstanceUID": "anon", "SeriesInstanceUID": "a1/b2", "SOPInstanceUID": "x"},
    "one SOP UID for all": {"SOPInstanceUID": "1.2.3.4"},
    "no optional tags": dict.fromkeys(("Modality", "ImageType", "SeriesNumber", "InstanceNumber", "AcquisitionNumber")),
    "no orientation": {"ImageOrientationPatient": None},
    "only slice locations": {"ImagePositionPatient": None, "SliceLocation": lambda i: POSITIONS_MM[i]},
    "shuffled instance numbers": {"InstanceNumber": lambda i: i * 7 % 11},
    "repeated instance numbers": {"InstanceNumber": lambda i: i % 2},
    "an acquisition per slice": {"AcquisitionNumber": lambda i: i * 7 % 11},
    "two adjacent acquisitions": {"AcquisitionNumber": lambda i: i // 6},
    "jittering orientation": {"ImageOrientationPatient": lambda i: [1, i * 1e-5, 0, 0, 1, 0]},
    "inverted display": {"PhotometricInterpretation": "MONOCHROME1"},
}


@pytest.mark.parametrize("tags", UNUSUAL_TAGS.values(), ids=UNUSUAL_TAGS)
def test_unusual_tags_do_not_change_slices(tmp_path, tags):
    scan = find_only_scan(write_datasets(build_dicom_series(**tags), tmp_path))
    assert_array_equal(scan.read(), build_volume())
    assert scan.review_reasons == []


@pytest.mark.parametrize("missing_keyword", ["PixelSpacing", "ImagePositionPatient"])
def test_guessed_geometry_is_review_reason(tmp_path, missing_keyword):
    assert find_only_scan(write_datasets(build_dicom_series(**{missing_keyword: None}), tmp_path)).review_reasons


@pytest.mark.parametrize("name", ["IM{:04d}", "{}.IMA", "1.2.840.{}", "{}.txt", "снимок 肝 {}"])
def test_any_file_name_is_read(tmp_path, name):
    assert_array_equal(
        find_only_scan(write_datasets(build_dicom_series(), tmp_path / "étude", name)).read(), build_volume()
    )


@pytest.mark.parametrize("keep_meta", [True, False])
@pytest.mark.parametrize("implicit", [True, False])
def test_files_without_preamble_are_read(tmp_path, keep_meta, implicit):
    datasets = build_dicom_series()
    for dataset in datasets:
        dataset.preamble = None
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        if not keep_meta:
            del dataset.file_meta
    assert_array_equal(
        find_only_scan(write_datasets(datasets, tmp_path, "{}", implicit_vr=implicit)).read(), build_volume()
    )


@pytest.mark.parametrize(
    ("character_set", "text"), [("ISO_IR 100", "Leber früh"), ("ISO_IR 192", "肝脏"), (["", "ISO 2022 IR 87"], "肝臓")]
)
def test_series_description_is_decoded_with_character_set(tmp_path, character_set, text):
    directory = write_datasets(build_dicom_series(SpecificCharacterSet=character_set, SeriesDescription=text), tmp_path)
    assert find_only_scan(directory).origin.series_description == text


def test_dicomdir_tree_is_read(tmp_path):
    file_set = FileSet()
    for dataset in build_dicom_series(StudyDate="20200101", StudyTime="1200", StudyID="1", AccessionNumber=""):
        file_set.add(dataset)
    file_set.write(tmp_path)
    assert_array_equal(find_only_scan(tmp_path).read(), build_volume())


def test_zip_with_macos_metadata_and_traversal_names_is_read_without_extraction(tmp_path):
    files = sorted(write_datasets(build_dicom_series(), tmp_path / "loose").iterdir())
    with zipfile.ZipFile(tmp_path / "study.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in files:
            archive.write(file, f"../../escape/{file.name}")
            archive.writestr(f"__MACOSX/escape/._{file.name}", b"litter")
    shutil.rmtree(tmp_path / "loose")
    assert_array_equal(find_only_scan(tmp_path / "study.zip").read(), build_volume())
    assert_array_equal(find_only_scan(tmp_path).read(), build_volume())
    assert os.listdir(tmp_path) == ["study.zip"]
    assert not (tmp_path / "../../escape").exists()


def test_unrelated_files_fifos_and_symlink_loops_are_ignored(tmp_path):
    write_datasets(build_dicom_series(), tmp_path)
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / ".DS_Store").write_bytes(bytes(100))
    (tmp_path / "notes.gz").write_bytes(b"\x1f\x8bnot really")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.dcm")
    assert_array_equal(find_only_scan(tmp_path).read(), build_volume())


def test_directories_are_merged_by_valid_series_uid(tmp_path):
    write_datasets(build_dicom_series()[::2], tmp_path / "a")
    write_datasets(build_dicom_series()[1::2], tmp_path / "b")
    scan = find_only_scan(tmp_path)
    assert_array_equal(scan.read(), build_volume())
    assert scan.origin.source == str(tmp_path)


@pytest.mark.parametrize("series_uid", ["", None, "anonymous", "0.0.0"])
def test_directories_are_not_merged_without_valid_series_uid(tmp_path, series_uid):
    write_datasets(build_dicom_series(SeriesInstanceUID=series_uid)[:6], tmp_path / "a")
    write_datasets(build_dicom_series(SeriesInstanceUID=series_uid)[6:], tmp_path / "b")
    assert [len(scan) for scan in list_scans(tmp_path)] == [6, 5]


@pytest.mark.parametrize(
    "instance_uids", [{}, {"SOPInstanceUID": None}, {"SOPInstanceUID": lambda i: uid.generate_uid()}]
)
def test_duplicate_slices_are_dropped_with_warning(tmp_path, instance_uids):
    write_datasets(build_dicom_series(**instance_uids), tmp_path)
    write_datasets(build_dicom_series(**instance_uids), tmp_path, "copy of {}.dcm")
    scan = find_only_scan(tmp_path)
    assert_array_equal(scan.read(), build_volume())
    assert "duplicate" in scan.warnings[0]


@pytest.mark.parametrize("instance_number", [4, 99])
@pytest.mark.parametrize("acquisition_number", [1, 2])
def test_slice_at_repeated_position_is_dropped_with_warning(tmp_path, instance_number, acquisition_number):
    repeated_slice = build_dicom_series(
        "arterial", InstanceNumber=instance_number, AcquisitionNumber=acquisition_number, SOPInstanceUID="1.2.3"
    )[3]
    scan = find_only_scan(write_datasets([*build_dicom_series(), repeated_slice], tmp_path))
    assert_array_equal(scan.read(), build_volume())
    assert scan.warnings == ["ignored 1 slices at repeated positions"]


def test_slice_positions_are_preserved_across_gaps(tmp_path):
    retained_indices = [0, 1, 2, 5, 6, 7, 8, 10]
    scan = find_only_scan(write_datasets([build_dicom_series()[index] for index in retained_indices], tmp_path))
    assert_allclose(scan.positions_mm, POSITIONS_MM[retained_indices])
    assert "uneven" in scan.warnings[0]


def test_gantry_tilt_corrects_spacing_and_adds_warning(tmp_path):
    scan = find_only_scan(
        write_datasets(build_dicom_series(ImageOrientationPatient=[1, 0, 0, 0, 0.939693, -0.34202]), tmp_path)
    )
    assert_array_equal(scan.read(), build_volume())
    assert scan.warnings == ["slices are tilted by 20.0 degrees"]
    assert scan.slice_spacing_mm == pytest.approx(SPACING[0] * 0.939693)


def test_per_slice_rescale_is_applied_to_signed_pixels(tmp_path):
    datasets = build_dicom_series(RescaleSlope=lambda i: 1 / (1 + i % 2), RescaleIntercept=lambda i: -100 * i)
    for index, dataset in enumerate(datasets):
        dataset.set_pixel_data(
            ((build_volume()[index] + 100 * index) * (1 + index % 2)).astype(np.int16), "MONOCHROME2", 16
        )
    assert_array_equal(find_only_scan(write_datasets(datasets, tmp_path)).read(), build_volume())


@pytest.mark.parametrize(
    ("dtype", "padding", "is_declared"), [(np.int16, -2000, False), (np.uint16, 63536, True), (np.int16, 3000, True)]
)
def test_padding_outside_scan_circle_is_converted_to_air(tmp_path, dtype, padding, is_declared):
    is_outside = np.hypot(*np.ogrid[-1:1:96j, -1:1:96j]) > 1
    datasets = build_dicom_series()
    for dataset in datasets:
        dataset.set_pixel_data(
            np.where(is_outside, padding, dataset.pixel_array.astype(int)).astype(dtype), "MONOCHROME2", 16
        )
        if is_declared:
            dataset.add_new("PixelPaddingValue", "US" if dtype == np.uint16 else "SS", padding)
    assert_array_equal(
        find_only_scan(write_datasets(datasets, tmp_path)).read(), np.where(is_outside, -1000, build_volume())
    )


def test_localizer_in_series_is_skipped(tmp_path):
    for image_type in (["ORIGINAL", "PRIMARY", "LOCALIZER"], ["DERIVED", "SECONDARY"]):
        localizer = build_dicom_series(
            ImageType=image_type, ImageOrientationPatient=[1, 0, 0, 0, 0, -1], SOPInstanceUID="1.2.3"
        )[0]
        scan, rejection = find_scans(write_datasets([localizer, *build_dicom_series()], tmp_path))
        assert_array_equal(scan.read(), build_volume())
        assert (rejection.status, "localizer" in rejection.reason) == ("skipped", True)


SECOND_PASS_TAGS = {
    "next acquisition": {"AcquisitionNumber": 2},
    "continued instance numbers": {"InstanceNumber": lambda i: 12 + i},
    "continued instance numbers, reverse direction": {"InstanceNumber": lambda i: 22 - i},
    "later time, restarted instance numbers": {"AcquisitionTime": "120100"},
    "positions offset from first pass": {
        "InstanceNumber": lambda i: 12 + i,
        "ImagePositionPatient": lambda i: [-190, -190, POSITIONS_MM[i] + 7],
    },
}


@pytest.mark.parametrize("tags", SECOND_PASS_TAGS.values(), ids=SECOND_PASS_TAGS)
def test_passes_with_overlapping_positions_are_separate_volumes(tmp_path, tags):
    second_pass = set_tags(
        build_dicom_series("venous", AcquisitionTime="120000", SOPInstanceUID=lambda i: f"1.2.3.{i}"), **tags
    )
    first, second = list_scans(
        write_datasets(second_pass + build_dicom_series("arterial", AcquisitionTime="120000"), tmp_path)
    )
    assert (first.origin.part, second.origin.part) == (1, 2)
    assert_array_equal(first.read(), build_volume("arterial"))
    assert_array_equal(second.read(), build_volume("venous"))
    assert first.review_reasons == second.review_reasons == []


def test_longer_second_pass_adds_no_slices_to_first(tmp_path):
    second_pass = build_dicom_series("venous", InstanceNumber=lambda i: 40 - i, SOPInstanceUID=lambda i: f"1.2.3.{i}")
    first, second = list_scans(
        write_datasets(build_dicom_series("arterial", InstanceNumber=lambda i: 11 - i)[5:] + second_pass, tmp_path)
    )
    assert_array_equal(first.read(), build_volume("arterial")[5:])
    assert_array_equal(second.read(), build_volume("venous"))


def test_passes_interleaved_by_position_are_separated(tmp_path):
    second_pass = build_dicom_series(
        "venous", InstanceNumber=lambda i: 2 * i + 1, SOPInstanceUID=lambda i: f"1.2.3.{i}"
    )
    first, second = list_scans(
        write_datasets(build_dicom_series("arterial", InstanceNumber=lambda i: 2 * i) + second_pass, tmp_path)
    )
    assert_array_equal(first.read(), build_volume("arterial"))
    assert_array_equal(second.read(), build_volume("venous"))


def test_indistinguishable_passes_have_review_reasons(tmp_path):
    scans = list_scans(
        write_datasets(
            build_dicom_series("arterial") + build_dicom_series("venous", SOPInstanceUID=lambda i: f"1.2.3.{i}"),
            tmp_path,
        )
    )
    assert [bool(scan.review_reasons) for scan in scans] == [True, True]


def test_only_requested_slices_are_decoded(tmp_path):
    scan = find_only_scan(write_datasets(build_dicom_series(), tmp_path))
    for file in sorted(tmp_path.iterdir())[1:]:
        file.unlink()
    assert_array_equal(scan.read([0]), build_volume()[:1])


def test_series_of_ten_thousand_slices_is_indexed(tmp_path):
    (dataset,) = create_dicom_datasets(build_volume()[:1, ::8, ::8], [12345.6789])
    template = (write_datasets([dataset], tmp_path) / "000.dcm").read_bytes()
    for index in range(10_000):
        (tmp_path / f"{index:03d}.dcm").write_bytes(template.replace(b"12345.6789", b"%010.1f" % (index / 5)))
    scan = find_only_scan(tmp_path)
    assert (len(scan), round(scan.coverage_mm)) == (10_000, 2000)


def test_real_dicom_matches_simpleitk(real_data):
    for directory in (real_data / "dicom/liver-study/2-pre", real_data / "dicom/wrong-header"):
        image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
        expected = SimpleITK.GetArrayFromImage(SimpleITK.DICOMOrient(image, "LPS")).clip(min=-1000)
        assert_array_equal(find_only_scan(directory).read(), expected)
