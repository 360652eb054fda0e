"""Converts DICOM JSON to `Tags`, so that the same reader handles files and DICOMweb metadata."""

import struct
from collections.abc import Iterator, Mapping

from pydicom import DataElement, Dataset
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from ct_phase.formats.dicom.tags import Tags
from ct_phase.sources.dicomweb.client import JsonDataset

_BINARY_FORMATS = {"US": "H", "SS": "h", "UL": "I", "SL": "i", "FD": "d", "FL": "f"}
# JSON is always UTF-8, whatever the file used.
_UTF_8_CHARACTER_SET = {"00080005": {"vr": "CS", "Value": ["ISO_IR 192"]}}


def convert_to_tags(dataset: JsonDataset) -> Tags:
    return Tags(_LazyElements(dataset | _UTF_8_CHARACTER_SET))


class _LazyElements(Mapping[int, RawDataElement | DataElement]):
    """A mapping that converts each JSON element on access."""

    def __init__(self, dataset: JsonDataset) -> None:
        self._dataset = dataset

    def __getitem__(self, tag: int) -> RawDataElement | DataElement:
        element = self._dataset[f"{tag:08X}"]
        vr, values = element.get("vr"), element.get("Value") or []
        if vr == "SQ":
            items = [Dataset({Tag(key): value for key, value in _LazyElements(item or {}).items()}) for item in values]
            return DataElement(tag, vr, items)
        data = _encode_values(vr, values)
        return RawDataElement(Tag(tag), vr, len(data), data, 0, is_implicit_VR=False, is_little_endian=True)

    def __iter__(self) -> Iterator[int]:
        return (int(tag, 16) for tag in self._dataset)

    def __len__(self) -> int:
        return len(self._dataset)


def _encode_values(vr: str, values: list) -> bytes:
    if vr in _BINARY_FORMATS:
        try:
            return struct.pack(f"<{len(values)}{_BINARY_FORMATS[vr]}", *values)
        except struct.error:
            return b""
    # A person name is a dict of component groups.
    texts = ("=".join(value.values()) if isinstance(value, dict) else value for value in values)
    return "\\".join("" if text is None else str(text) for text in texts).encode()
