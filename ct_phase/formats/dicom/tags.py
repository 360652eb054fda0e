"""Parses a DICOM file up to its pixel data. Values are read leniently: a malformed value counts as missing."""

import io
import math
import struct
import zlib
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import IO, Any, NamedTuple

import numpy as np
from pydicom import uid
from pydicom.charset import convert_encodings, decode_bytes
from pydicom.datadict import keyword_dict
from pydicom.dataelem import DataElement, RawDataElement, convert_raw_data_element
from pydicom.filereader import data_element_generator, read_preamble

from ct_phase.errors import UnreadableError
from ct_phase.filesystem import limits
from ct_phase.filesystem.compression import decompress_if_gzip, is_gzip
from ct_phase.formats.dicom.frames import PixelEncoding, is_real_uid

PIXEL_DATA_TAG = 0x7FE00010
FLOAT_PIXEL_DATA_TAGS = (0x7FE00008, 0x7FE00009)
UNDEFINED_LENGTH = 0xFFFFFFFF
_CACHED_PREFIX_BYTES = 12_000  # larger than a typical header, and within the buffer of an open `File`
_MAX_INTEGER = 10**12  # the bound of the 12 characters of an IS value
_COMMAND_GROUP = b"\x00\x00"
_FIRST_GROUPS = (_COMMAND_GROUP, b"\x02\x00", b"\x08\x00", b"\x00\x08")


def is_dicom(prefix: bytes) -> bool:
    """Return whether a file that starts with `prefix` is DICOM, with or without preamble and file meta information."""
    if prefix[128:132] == b"DICM":
        return True
    # Without the magic number, require a plausible first element and a DICOM UID in `prefix`.
    return prefix[:2] in _FIRST_GROUPS and min(prefix[2:4], default=1) == 0 and b"1.2.840.10008." in prefix


class Tags:
    """The elements of one dataset. Values are converted from their raw bytes, as pydicom's objects cost 10x more."""

    def __init__(self, elements: Mapping[int, RawDataElement | DataElement]) -> None:
        self._elements = elements

    def get_bytes(self, keyword: str) -> bytes:
        """Return the raw value, or b"" if it is missing."""
        element = self._elements.get(keyword_dict[keyword])
        return element.value if element is not None and isinstance(element.value, bytes) else b""

    def get_ascii(self, keyword: str) -> str:
        """Return a value that the standard restricts to ASCII (a code string, UID, date or time), or "" if missing."""
        return self.get_bytes(keyword).decode("ascii", "replace").strip("\0 ")

    def get_text(self, keyword: str) -> str:
        """Return the value decoded with SpecificCharacterSet, or "" if it is missing."""
        return _decode_text(self.get_bytes(keyword), self.get_ascii("SpecificCharacterSet"))

    def get_decimals(self, keyword: str, count: int) -> tuple[float, ...] | None:
        """Return the values of a decimal string, or None unless it holds exactly `count` finite numbers."""
        return _parse_decimals(self.get_bytes(keyword), count)

    def get_decimal(self, keyword: str) -> float | None:
        """Return the single value of a decimal string (DS), or None."""
        values = self.get_decimals(keyword, 1)
        return values[0] if values else None

    def get_integer(self, keyword: str) -> int | None:
        """Return the single value of an integer string (IS), or None."""
        value = self.get_decimal(keyword)
        return None if value is None or abs(value) > _MAX_INTEGER else int(value)

    def get_unsigned(self, keyword: str) -> int | None:
        """Return a binary integer (US or UL), or None. An SS value is reinterpreted as unsigned."""
        element = self._elements.get(keyword_dict[keyword])
        if not isinstance(element, RawDataElement) or not element.value:
            return None
        return int.from_bytes(element.value[:4], "little" if element.is_little_endian else "big")

    def get_double(self, keyword: str) -> float | None:
        """Return a finite binary double (FD), or None."""
        element = self._elements.get(keyword_dict[keyword])
        if not isinstance(element, RawDataElement) or len(element.value or b"") != 8:
            return None
        (value,) = struct.unpack("<d" if element.is_little_endian else ">d", self.get_bytes(keyword))
        return value if math.isfinite(value) else None

    def get_uint16_array(self, keyword: str) -> np.ndarray:
        """Return 16-bit binary values (US, SS or OW), interpreted as unsigned."""
        element = self._elements.get(keyword_dict[keyword])
        is_big_endian = isinstance(element, RawDataElement) and not element.is_little_endian
        return np.frombuffer(self.get_bytes(keyword), ">u2" if is_big_endian else "<u2")

    def has_element(self, keyword: str) -> bool:
        return keyword_dict[keyword] in self._elements

    def get_first_item(self, keyword: str) -> "Tags | None":
        """Return the first item of a sequence, or None if it is missing or empty."""
        return next(
            (
                Tags({int(element.tag): element for element in item.values()})
                for item in self.get_sequence_items(keyword)
            ),
            None,
        )

    def get_sequence_items(self, keyword: str) -> list[Any]:
        """Return the items of a sequence as pydicom datasets, or [] if it is missing."""
        element = self._elements.get(keyword_dict[keyword])
        return [] if element is None else _parse_sequence_items(element)

    def merge_functional_groups(self, groups: Any) -> "Tags":
        """Return these tags, overridden by the macros in `groups`, one item of a functional groups sequence."""
        nested_elements = {
            int(element.tag): element
            for macro in groups.values()
            if not macro.tag.is_private
            for item in _parse_sequence_items(macro)[:1]
            for element in item.values()
        }
        return Tags(ChainMap(nested_elements, self._elements))  # type: ignore[arg-type]


class ParsedFile(NamedTuple):
    """The header of a DICOM file, and the byte offset and length of its pixel data."""

    tags: Tags
    pixel_encoding: PixelEncoding
    pixel_offset: int | None  # in `stream`; None if there is no pixel data
    pixel_length: int
    stream: IO[bytes]  # as returned by `HeaderParser.open_dataset`
    stream_size: int


class HeaderParser:
    """A parser that caches elements: consecutive files share most of them, so pydicom parses only those that differ."""

    def __init__(self) -> None:
        # Maps (encoding, section), then the tag's bytes, to the element's bytes, its tag and the parsed element.
        self._element_cache: dict[tuple, dict[bytes, tuple[bytes, int, Any]]] = defaultdict(dict)

    def open_dataset(self, stream: IO[bytes]) -> tuple[IO[bytes], dict[int, Any]]:
        """Return a stream at the start of the main dataset, decompressed if needed, and the file meta information."""
        if is_gzip(stream):
            stream = _buffer_chunks(_iter_chunks(decompress_if_gzip(stream)))
        read_preamble(stream, force=True)  # type: ignore[arg-type]
        _skip_command_group(stream)
        file_meta = self._read_elements(stream, (False, True), "meta", lambda tag, vr, length: tag >> 16 != 2)
        first_bytes = _peek_bytes(stream, 6)
        is_uncompressed = first_bytes[:2] in _FIRST_GROUPS and _is_vr(first_bytes[4:])
        if Tags(file_meta).get_ascii("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian and not is_uncompressed:
            stream = _buffer_chunks(map(zlib.decompressobj(-zlib.MAX_WBITS).decompress, _iter_chunks(stream)))
        _skip_command_group(stream)
        return stream, file_meta

    def parse_file(self, file: IO[bytes], size: int) -> ParsedFile:
        """Parse `file`, of `size` bytes, up to its pixel data. Raises UnreadableError for an impossible length."""
        stream, file_meta = self.open_dataset(file)
        if isinstance(stream, io.BytesIO):
            size = stream.getbuffer().nbytes
        # Detect the encoding from the data, because anonymizers remove the transfer syntax or leave it stale.
        first_bytes = _peek_bytes(stream, 6)
        is_implicit_vr, is_little_endian = not _is_vr(first_bytes[4:]), first_bytes[:2] != b"\x00\x08"
        pixel_length = None

        def should_stop_parsing(tag: int, vr: str | None, length: int) -> bool:
            nonlocal pixel_length
            if (tag_value := int(tag)) == PIXEL_DATA_TAG:
                pixel_length = length
            if tag_value == PIXEL_DATA_TAG or tag_value in FLOAT_PIXEL_DATA_TAGS:
                return True
            if length != UNDEFINED_LENGTH and length > min(size, limits.MAX_IN_MEMORY_BYTES):
                raise UnreadableError("its header is damaged or truncated")
            return False

        tags = Tags(
            file_meta | self._read_elements(stream, (is_implicit_vr, is_little_endian), "main", should_stop_parsing)
        )
        pixel_encoding = _detect_pixel_encoding(tags.get_ascii("TransferSyntaxUID"), pixel_length, is_little_endian)
        if pixel_length is None:
            return ParsedFile(tags, pixel_encoding, pixel_offset=None, pixel_length=0, stream=stream, stream_size=size)
        return ParsedFile(
            tags, pixel_encoding, stream.tell() + (8 if is_implicit_vr else 12), pixel_length, stream, size
        )

    def _read_elements(self, stream: Any, encoding: tuple[bool, bool], section: str, stop_when: Any) -> dict[int, Any]:
        cache, elements = self._element_cache[encoding, section], {}
        prefix = stream.read(_CACHED_PREFIX_BYTES)
        base_offset, offset = stream.tell() - len(prefix), 0
        element_iterator = data_element_generator(stream, *encoding, stop_when)
        while True:
            cached = cache.get(prefix[offset : offset + 4])
            if cached and prefix.startswith(cached[0], offset):
                elements[cached[1]] = cached[2]
                offset += len(cached[0])
                continue
            stream.seek(base_offset + offset)
            element = next(element_iterator, None)
            if element is None or not element.tag:  # a run of zeros could otherwise be read for minutes
                return elements
            elements[tag := int(element.tag)] = element
            start_offset, offset = offset, stream.tell() - base_offset
            if offset < len(prefix):
                cache[prefix[start_offset : start_offset + 4]] = prefix[start_offset:offset], tag, element


def _detect_pixel_encoding(syntax: str, pixel_length: int | None, is_little_endian: bool) -> PixelEncoding:
    if pixel_length == UNDEFINED_LENGTH:
        return PixelEncoding.COMPRESSED
    if is_real_uid(syntax) and not syntax.startswith(uid.ImplicitVRLittleEndian):
        return PixelEncoding.PRIVATE
    return PixelEncoding.LITTLE_ENDIAN if is_little_endian else PixelEncoding.BIG_ENDIAN


def _skip_command_group(stream: IO[bytes]) -> None:
    """Skip the C-STORE command (group 0000), which some receivers store with the dataset, in a separate encoding."""
    while (
        (element_header := _peek_bytes(stream, 8)).startswith(_COMMAND_GROUP)
        and len(element_header) == 8
        and any(element_header)
    ):
        length = int.from_bytes(element_header[6:] if _is_vr(element_header[4:6]) else element_header[4:], "little")
        stream.seek(len(element_header) + length, io.SEEK_CUR)


def _peek_bytes(stream: IO[bytes], byte_count: int) -> bytes:
    data = stream.read(byte_count)
    stream.seek(-len(data), io.SEEK_CUR)
    return data


def _is_vr(vr_bytes: bytes) -> bool:
    return vr_bytes.isalpha() and vr_bytes.isupper()


def _iter_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(2**14), b"")


def _buffer_chunks(chunks: Iterable[bytes]) -> io.BytesIO:
    content = io.BytesIO()
    for chunk in chunks:
        content.write(chunk)
        limits.check_uncompressed_size(content.tell(), limits.MAX_IN_MEMORY_BYTES)
    content.seek(0)
    return content


def _parse_sequence_items(element: RawDataElement | DataElement) -> list[Any]:
    converted = convert_raw_data_element(element) if isinstance(element, RawDataElement) else element
    return list(converted.value) if converted.VR == "SQ" else []


@lru_cache(maxsize=256)
def _decode_text(value: bytes, character_set: str) -> str:
    return decode_bytes(value, convert_encodings(character_set.split("\\")), set()).strip("\0 ")


@lru_cache(maxsize=256)
def _parse_decimals(value: bytes, count: int) -> tuple[float, ...] | None:
    try:
        numbers = tuple(map(float, value.rstrip(b"\0").replace(b",", b".").split(b"\\")))
    except ValueError:
        return None
    return numbers if len(numbers) == count and all(map(math.isfinite, numbers)) else None
