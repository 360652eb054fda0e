"""Decoding of unusual pixel data written by anonymizers and nonconforming scanners."""

import struct

import imagecodecs
import numpy as np
import pydicom
import pytest
from builders import (
    JPEG_XL,
    build_dicom_series,
    build_enhanced_ct,
    build_sequence,
    build_volume,
    find_only_scan,
    replace_bytes,
    set_tags,
    write_datasets,
    write_encoded,
)
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid


def classify_pydicom_datasets(get_records, directory):
    (record,) = get_records([pydicom.dcmread(file, force=True) for file in sorted(directory.iterdir())])
    return record["label"], record["codes"]


def test_12_bit_lossy_jpeg_is_decoded(tmp_path):
    assert_allclose(
        find_only_scan(write_encoded(build_dicom_series(), tmp_path, uid.JPEGExtended12Bit)).read(),
        build_volume(),
        atol=3,
    )


@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless])
@pytest.mark.parametrize("multi_frame", [False, True])
def test_multi_fragment_frames_are_decoded(tmp_path, syntax, multi_frame):
    directory = write_encoded(
        [build_enhanced_ct(build_dicom_series())] if multi_frame else build_dicom_series(),
        tmp_path,
        syntax,
        fragments=3,
    )
    assert_array_equal(find_only_scan(directory).read(), build_volume())


@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.RLELossless, uid.JPEG2000Lossless])
@pytest.mark.parametrize("bits", [12, 16])
def test_signed_values_are_restored_from_unsigned_codecs(tmp_path, syntax, bits):
    datasets = build_dicom_series(RescaleIntercept=0)
    for dataset, hu in zip(datasets, build_volume(), strict=True):
        dataset.set_pixel_data((hu.astype(int) % 2**bits).astype(np.uint16), "MONOCHROME2", bits)
    directory = write_encoded(datasets, tmp_path, syntax)
    pixel_representation_header = b"\x28\x00\x03\x01US\x02\x00"
    assert_array_equal(
        find_only_scan(
            replace_bytes(directory, pixel_representation_header + b"\0", pixel_representation_header + b"\1")
        ).read(),
        build_volume(),
    )


def test_odd_length_fragments_saved_by_pydicom_are_decoded(get_records, tmp_path):
    datasets = build_dicom_series()
    for dataset in datasets:
        stream = imagecodecs.jpeg2k_encode(dataset.pixel_array, codecformat="J2K", reversible=True)
        stream += b"\0" * (1 - len(stream) % 2)
        dataset.PixelData = b"".join(
            struct.pack("<HHI", 0xFFFE, 0xE000, len(fragment)) + fragment for fragment in (b"", stream)
        )
        dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
        dataset.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
    assert_array_equal(find_only_scan(write_datasets(datasets, tmp_path)).read(), build_volume())
    assert classify_pydicom_datasets(get_records, tmp_path) == ("venous", [])


@pytest.mark.parametrize(
    "syntax", [uid.JPEGLosslessSV1, uid.JPEG2000Lossless, uid.RLELossless, uid.ImplicitVRLittleEndian]
)
def test_blank_transfer_syntax_is_detected_from_content(get_records, tmp_path, syntax):
    replace_bytes(write_encoded(build_dicom_series(), tmp_path, syntax), syntax.encode(), bytes(len(syntax)))
    assert_array_equal(find_only_scan(tmp_path).read(), build_volume())
    assert classify_pydicom_datasets(get_records, tmp_path) == ("venous", [])


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize("keep_meta", [True, False])
def test_leading_command_group_is_ignored(tmp_path, syntax, keep_meta):
    elements = (
        struct.pack("<HHI", 0, 2, 26) + uid.CTImageStorage.encode() + b"\0" + struct.pack("<HHIH", 0, 0x100, 2, 1)
    )
    command_group = struct.pack("<HHII", 0, 0, 4, len(elements)) + elements
    for file in write_encoded(build_dicom_series(), tmp_path, syntax).iterdir():
        content = file.read_bytes()
        dataset_offset = 144 + struct.unpack_from("<I", content, 140)[0]
        file.write_bytes(content[: dataset_offset * keep_meta] + command_group + content[dataset_offset:])
    assert_array_equal(find_only_scan(tmp_path).read(), build_volume())


def test_mr_object_with_float_pixels_is_skipped(get_records, tmp_path):
    enhanced_dataset = build_enhanced_ct(build_dicom_series(Modality="MR"), uid.EnhancedMRImageStorage)
    set_tags(
        [enhanced_dataset], PixelData=None, BitsAllocated=32, FloatPixelData=build_volume().astype("<f4").tobytes()
    )
    (record,) = get_records(write_datasets([enhanced_dataset], tmp_path))
    assert (record["status"], record["reason"]) == ("skipped", "an MR image, not a CT volume")


@pytest.mark.parametrize("intercept", [None, -1024])
def test_modality_lut_is_applied(tmp_path, intercept):
    # The LUT is descending and starts at stored value 100, so a default rescale cannot produce the same HU.
    lookup_table = (np.arange(4096)[::-1] - (0 if intercept else 1024)).astype("<i2")
    datasets = build_dicom_series(RescaleSlope=None, RescaleIntercept=intercept)
    for dataset in datasets:
        dataset.set_pixel_data(100 + 4095 - dataset.pixel_array, "MONOCHROME2", 16)
        dataset.ModalityLUTSequence = build_sequence(ModalityLUTType="HU")
        dataset.ModalityLUTSequence[0].add_new("LUTDescriptor", "US", [4096, 100, 16])
        dataset.ModalityLUTSequence[0].add_new("LUTData", "OW", lookup_table.tobytes())
    assert_array_equal(find_only_scan(write_datasets(datasets, tmp_path)).read(), build_volume())


@pytest.mark.parametrize(
    ("dtype", "padding_range"), [(np.uint16, (4000, 4095)), (np.uint16, (4095, 4000)), (np.int16, (-5, 20))]
)
def test_padding_range_is_converted_to_air(tmp_path, dtype, padding_range):
    is_outside = np.hypot(*np.ogrid[-1:1:96j, -1:1:96j]) > 1
    datasets = build_dicom_series()
    for dataset in datasets:
        padding = np.random.default_rng(0).integers(min(padding_range), max(padding_range) + 1, is_outside.shape)
        dataset.set_pixel_data(np.where(is_outside, padding, dataset.pixel_array).astype(dtype), "MONOCHROME2", 16)
        for keyword, value in zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), padding_range, strict=True):
            dataset.add_new(keyword, "US" if dtype == np.uint16 else "SS", value)
    assert_array_equal(
        find_only_scan(write_datasets(datasets, tmp_path)).read(), np.where(is_outside, -1000, build_volume())
    )


@pytest.mark.parametrize(
    ("actual", "declared"),
    [
        (uid.RLELossless, uid.ExplicitVRLittleEndian),
        (uid.ExplicitVRLittleEndian, uid.RLELossless),
        (JPEG_XL, JPEG_XL),
        (uid.ExplicitVRBigEndian, uid.ExplicitVRBigEndian),
        (uid.DeflatedExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian),
    ],
)
def test_pydicom_datasets_are_decoded_like_their_files(get_records, tmp_path, actual, declared):
    replace_bytes(write_encoded(build_dicom_series(), tmp_path, actual), actual.encode(), declared.encode())
    assert_array_equal(find_only_scan(tmp_path).read(), build_volume())
    assert classify_pydicom_datasets(get_records, tmp_path) == ("venous", [])


def test_uncompressed_data_declared_as_deflated_is_read(tmp_path):
    explicit_syntax_element, deflated_syntax_element = (
        b"UI" + struct.pack("<H", len(text)) + text
        for text in (uid.ExplicitVRLittleEndian.encode() + b"\0", uid.DeflatedExplicitVRLittleEndian.encode())
    )
    assert_array_equal(
        find_only_scan(
            replace_bytes(
                write_datasets(build_dicom_series(), tmp_path), explicit_syntax_element, deflated_syntax_element
            )
        ).read(),
        build_volume(),
    )
