"""Compare `HeaderParser` with pydicom. Set CT_PHASE_FUZZ to the number of headers for a longer run."""

import io
import os
import struct
import warnings
import zlib

import numpy as np
import pydicom
import pytest
from builders import build_dicom_series, build_enhanced_ct, build_sequence
from pydicom import uid
from pydicom.datadict import tag_for_keyword

from ct_phase.errors import UnreadableError
from ct_phase.formats.dicom.tags import HeaderParser

HEADER_COUNT = int(os.environ.get("CT_PHASE_FUZZ", 1500))
TRANSFER_SYNTAXES = (
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
)
DECIMAL_VALUE_COUNTS = {
    "ImagePositionPatient": 3,
    "ImageOrientationPatient": 6,
    "PixelSpacing": 2,
    "RescaleIntercept": 1,
    "InstanceNumber": 1,
}
ASCII_KEYWORDS = ("SeriesInstanceUID", "SOPInstanceUID", "Modality", "AcquisitionTime")
UNSIGNED_KEYWORDS = ("Rows", "Columns", "BitsStored")
# The exceptions that HeaderParser and pydicom's reader raise for a damaged file. Any other is a parser defect.
EXPECTED_ERRORS = (UnreadableError, EOFError, OSError, ValueError, NotImplementedError, struct.error, zlib.error)


def generate_random_file(rng, template):
    """Return the file content of `template` with some values changed and some elements added.

    Consecutive files have most bytes in common, like the slices of a series.
    """
    dataset = pydicom.Dataset(dict(template.items()))
    changes = pydicom.Dataset()
    changes.ImagePositionPatient = [
        f"{value:.{rng.integers(1, 6)}{rng.choice(['f', 'e'])}}" for value in rng.normal(0, 200, 3)
    ]
    changes.InstanceNumber, changes.AcquisitionTime = (
        int(rng.integers(-5, 3000)),
        f"{rng.integers(10, 24)}0102.{rng.integers(999)}",
    )
    changes.SpecificCharacterSet, text = [("ISO_IR 100", "früh"), ("ISO_IR 192", "肝 ä"), ("", "plain")][
        rng.integers(3)
    ]
    changes.SeriesDescription = text * int(rng.integers(3))
    changes.add_new(0x00091001, "OB", rng.bytes(2 * int(rng.choice([0, 3, 200, 7000]))))
    changes.ReferencedImageSequence = build_sequence(
        SeriesInstanceUID="9.9.9", IconImageSequence=build_sequence(Rows=1, BitsAllocated=16, PixelData=b"ab")
    )
    changes["ReferencedImageSequence"].is_undefined_length = bool(rng.integers(2))
    changes.ReferencedImageSequence[0].is_undefined_length_sequence_item = bool(rng.integers(2))
    for element in changes:
        if rng.random() < 0.7 or element.keyword in ("SpecificCharacterSet", "SeriesDescription"):
            dataset.add(element)
    dataset.pop(rng.choice([*DECIMAL_VALUE_COUNTS, *ASCII_KEYWORDS]), None)
    dataset.file_meta, dataset.preamble = pydicom.FileMetaDataset(), bytes(128)
    dataset.file_meta.TransferSyntaxUID = TRANSFER_SYNTAXES[rng.choice(4, p=[0.3, 0.5, 0.1, 0.1])]
    pydicom.dcmwrite(buffer := io.BytesIO(), dataset)
    return buffer.getvalue()


def corrupt_content(rng, content):
    data = bytearray(content)
    for offset in rng.integers(132, len(data), size=rng.integers(1, 4)):
        match rng.integers(4):
            case 0:
                data[offset : offset + 4] = [b"\xff" * 4, bytes(4), b"\xfe\xff\x00\xe0"][rng.integers(3)]
            case 1:
                del data[offset : offset + rng.integers(1, 9)]
            case _:
                data[offset : offset + 1] = rng.bytes(1)
    return bytes(data[: rng.integers(len(data) + 1)] if rng.random() < 0.1 else data)


@pytest.fixture(scope="module")
def templates():
    return build_dicom_series(size=8)[0], build_enhanced_ct(build_dicom_series(size=8)[:2])


def test_valid_header_values_match_pydicom(templates):
    parser = HeaderParser()
    for seed in range(HEADER_COUNT // 3):
        content = generate_random_file(np.random.default_rng(seed), templates[seed // 50 % 2])
        parsed, expected = parser.parse_file(io.BytesIO(content), len(content)), pydicom.dcmread(io.BytesIO(content))
        for keyword, count in DECIMAL_VALUE_COUNTS.items():
            values = tuple(map(float, np.atleast_1d(expected[keyword].value))) if keyword in expected else None
            assert parsed.tags.get_decimals(keyword, count) == values, seed
        assert [parsed.tags.get_ascii(keyword) for keyword in ASCII_KEYWORDS] == [
            expected.get(keyword, "") for keyword in ASCII_KEYWORDS
        ], seed
        assert [parsed.tags.get_unsigned(keyword) for keyword in UNSIGNED_KEYWORDS] == [
            expected.get(keyword) for keyword in UNSIGNED_KEYWORDS
        ], seed
        assert parsed.tags.get_text("SeriesDescription") == expected.SeriesDescription, seed
        parsed.stream.seek(parsed.pixel_offset)
        assert parsed.stream.read(parsed.pixel_length) == expected.PixelData, seed


def test_damaged_header_matches_pydicom_bytes_or_is_rejected(templates, caplog):
    caplog.set_level("ERROR", "pydicom")
    parser, compared_count = HeaderParser(), 0
    for seed in range(HEADER_COUNT):
        rng = np.random.default_rng(seed)
        if seed % 5 == 0:
            intact_content = generate_random_file(rng, templates[seed // 50 % 2])
            # The parser reuses state from the previous file, so give it a similar file that could mislead it.
            parser.parse_file(io.BytesIO(intact_content), len(intact_content))
        content = corrupt_content(rng, intact_content)
        with warnings.catch_warnings(action="ignore"):
            try:
                parsed = parser.parse_file(io.BytesIO(content), len(content))
            except EXPECTED_ERRORS:
                continue
            try:
                expected = pydicom.dcmread(io.BytesIO(content), force=True, stop_before_pixels=True)
            except Exception:
                continue
        # Two cases are not compared. A file without pixel data is rejected later. If the transfer syntax is damaged,
        # pydicom follows the declared syntax, whereas HeaderParser detects it from the content.
        # The transfer syntax is the only element of the file meta group.
        meta_end_offset = 140 + struct.unpack_from("<H", intact_content, 138)[0]
        if parsed.pixel_offset is not None and content[:meta_end_offset] == intact_content[:meta_end_offset]:
            compared_count += 1
            for keyword in (*DECIMAL_VALUE_COUNTS, *ASCII_KEYWORDS, *UNSIGNED_KEYWORDS, "SeriesDescription"):
                element = expected.get_item(tag_for_keyword(keyword), keep_deferred=True)
                value = element.value if element is not None and isinstance(element.value, bytes) else b""
                assert parsed.tags.get_bytes(keyword) == value, (seed, keyword)
    assert compared_count > HEADER_COUNT / 5
