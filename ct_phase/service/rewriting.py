"""Rewrites an instance as a copy in a new series, in a native transfer syntax, or with even value lengths.

Rewriting may decode pixels, so it runs in a worker. Text values keep their bytes, because the declared character set
may be wrong.
"""

import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pydicom
import pynetdicom  # noqa: F401 (it registers the JPEG XL transfer syntaxes, without which pydicom cannot write them)
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.encaps import encapsulate
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR

from ct_phase.errors import UnreadableError, convert_error_to_finding
from ct_phase.formats.dicom import codecs
from ct_phase.formats.dicom.frames import PixelEncoding
from ct_phase.formats.dicom.generated_uids import generate_uid
from ct_phase.formats.dicom.tags import HeaderParser
from ct_phase.records.record import Record

_MAX_TEXT_LENGTHS = {"SeriesDescription": 64, "DerivationDescription": 1024}
_PARTS_PER_SERIES, _MAX_SERIES_NUMBER = 100, 2**31 - 1
_WORD_BYTES = {"OW": 2, "OF": 4, "OL": 4, "OD": 8, "OV": 8}
_LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless)


class NewSeries(NamedTuple):
    """The attributes of the series that copies of a volume's instances are assigned to."""

    uid: str
    series_number: int
    description_prefix: str  # precedes the original description

    @classmethod
    def from_record(cls, record: Record) -> Self:
        series_number = abs(record["series_number"] or 0) * _PARTS_PER_SERIES + (record["part"] or 0)
        series_uid = generate_uid(record["study_uid"], record["id"], record["label"])
        return cls(series_uid, series_number % _MAX_SERIES_NUMBER, description_prefix=record["label"] or "")


def has_odd_length(path: Path, syntax: uid.UID) -> bool:
    """Return whether the data set, or a fragment of its pixel data, has an odd length. Receivers reject either."""
    size_bytes = path.stat().st_size
    if size_bytes % 2 or not syntax.is_compressed:
        return size_bytes % 2 == 1
    with path.open("rb") as file:
        parsed = HeaderParser().parse_file(file, size_bytes)
        if parsed.pixel_encoding != PixelEncoding.COMPRESSED or parsed.pixel_offset is None:
            return False
        return any(fragment.length % 2 for fragment in codecs.find_frames(file, parsed.pixel_offset, frame_count=1)[0])


def rewrite_instance(path: Path, new_series: NewSeries | None, syntax: str) -> bytes:
    """Return the DICOM file at `path` encoded in `syntax`, which must be its current syntax or a native one.

    If `new_series` is set, the result is a copy in that series with a new SOPInstanceUID. Raises UnreadableError.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            dataset: Dataset = pydicom.dcmread(path)
            previous_syntax = dataset.file_meta.TransferSyntaxUID
            if new_series:
                _move_to_series(dataset, new_series)
            for item in _iter_datasets(dataset):
                _prepare_elements(item, is_transcoded=syntax != previous_syntax)
            _rewrite_pixel_data(dataset, previous_syntax, decompresses=syntax != previous_syntax)
            if previous_syntax == uid.ExplicitVRBigEndian != syntax:
                dataset = _convert_to_little_endian(dataset)
            dataset.file_meta.TransferSyntaxUID = uid.UID(syntax)
            dataset.save_as(content := io.BytesIO(), enforce_file_format=True)
            return content.getvalue()
    except Exception as error:
        raise UnreadableError(f"an instance cannot be rewritten: {convert_error_to_finding(error).text}") from None


def _move_to_series(dataset: Dataset, series: NewSeries) -> None:
    original = Dataset()
    original.ReferencedSOPClassUID, original.ReferencedSOPInstanceUID = dataset.SOPClassUID, dataset.SOPInstanceUID
    dataset.SourceImageSequence = [*(dataset.get("SourceImageSequence") or []), original]
    dataset.SOPInstanceUID = generate_uid(series.uid, dataset.SOPInstanceUID, dataset.get("ImagePositionPatient"))
    dataset.SeriesInstanceUID, dataset.SeriesNumber = series.uid, series.series_number
    _prepend_text(dataset, "SeriesDescription", series.description_prefix, separator=": ")
    derivation = "An unchanged image, copied by ct-phase into a series of its contrast phase"
    _prepend_text(dataset, "DerivationDescription", derivation, separator=". ")


def _prepend_text(dataset: Dataset, keyword: str, prefix: str, separator: str) -> None:
    original = (dataset.get_item(keyword).value or b"") if keyword in dataset else b""
    value: bytes | str = separator.encode().join(
        filter(None, [prefix.encode(), original.rstrip(b"\0 ") if original else b""])
    )
    if len(value) > (max_length := _MAX_TEXT_LENGTHS[keyword]):  # the limit is in characters, not bytes
        value = f"{prefix}{separator}{dataset[keyword].value}"[:max_length]
    dataset.pop(keyword, None)
    setattr(dataset, keyword, value)


def _iter_datasets(dataset: Dataset) -> Iterator[Dataset]:
    """Yield `dataset`, and then the items of its sequences at any depth, without converting other elements."""
    yield dataset
    for element in list(dataset.elements()):
        if element.VR == "SQ":
            for item in dataset[element.tag].value:
                yield from _iter_datasets(item)


def _prepare_elements(dataset: Dataset, is_transcoded: bool) -> None:
    """Convert the elements that cannot be written as they were read. pydicom pads a converted value."""
    for element in list(dataset.elements()):
        if isinstance(element, RawDataElement) and element.value and (is_transcoded or len(element.value) % 2):
            vr = dataset[element.tag].VR
            if vr in CUSTOMIZABLE_CHARSET_VR and not element.tag.is_private_creator:
                dataset.add_new(element.tag, vr, element.value)


def _rewrite_pixel_data(dataset: Dataset, syntax: uid.UID, decompresses: bool) -> None:
    """Decompress or pad the encapsulated pixel data of the image, and of any icon."""
    for item in list(_iter_datasets(dataset)):
        if "PixelData" not in item or not item["PixelData"].is_undefined_length:
            continue
        stream = io.BytesIO(item.PixelData)
        frames = codecs.find_frames(stream, 0, int(item.get("NumberOfFrames") or 1))
        if not decompresses and not any(fragment.length % 2 for fragments in frames for fragment in fragments):
            continue
        for keyword in ("ExtendedOffsetTable", "ExtendedOffsetTableLengths"):
            item.pop(keyword, None)
        if not decompresses:
            item.PixelData = encapsulate([codecs.read_frame(stream, fragments) for fragments in frames])
            continue
        try:
            _decompress_frames(item, [codecs.read_frame(stream, fragments) for fragments in frames], syntax)
        except UnreadableError, AttributeError, EOFError:
            if item is dataset:
                raise
            del item.PixelData  # a damaged icon must not block the image
            dataset.pop("IconImageSequence", None)


def _decompress_frames(dataset: Dataset, frames: list[bytes], syntax: uid.UID) -> None:
    dtype = np.dtype(f"<{'i' if dataset.PixelRepresentation else 'u'}{dataset.BitsAllocated // 8}")
    decoded = np.array([codecs.decompress_frame(frame, dtype) for frame in frames])
    values = codecs.extract_stored_bits(decoded.astype(dtype), dataset.BitsStored)
    if (
        values.size
        != int(dataset.get("NumberOfFrames") or 1) * dataset.Rows * dataset.Columns * dataset.SamplesPerPixel
    ):
        raise UnreadableError("its pixel data is not of the size that its header gives")
    dataset.add_new("PixelData", "OB" if dtype.itemsize == 1 else "OW", values.tobytes())
    if syntax in _LOSSY_SYNTAXES:
        dataset.LossyImageCompression = "01"
    if dataset.SamplesPerPixel > 1:
        dataset.PlanarConfiguration = int(syntax == uid.RLELossless)  # RLE stores color planes separately
        if syntax not in (uid.RLELossless, *uid.JPEGLSTransferSyntaxes):  # the other decoders convert the colors
            dataset.PhotometricInterpretation = "RGB"


def _convert_to_little_endian(dataset: Dataset) -> Dataset:
    """Byte-swap the `_WORD_BYTES` elements, which pydicom leaves as bytes although it converts numeric values."""
    for element in dataset.iterall():
        if element.VR in _WORD_BYTES and element.value:
            element.value = np.frombuffer(element.value, f"u{_WORD_BYTES[element.VR]}").byteswap().tobytes()
    converted = Dataset(dataset)  # unlike a dataset read from a file, a new one can be written in any byte order
    converted.file_meta = dataset.file_meta
    return converted
