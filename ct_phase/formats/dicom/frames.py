"""The DICOM frame metadata that the index stores, as named tuples that serialize to JSON and need no pydicom."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum, auto
from typing import NamedTuple

from ct_phase.filesystem.files import File

_UID_PATTERN = re.compile(r"(?=.*[1-9])\d+(\.\d+){2,}")


class PixelEncoding(StrEnum):
    """The encoding of a file's pixel data."""

    LITTLE_ENDIAN = auto()
    BIG_ENDIAN = auto()
    COMPRESSED = auto()
    PRIVATE = auto()  # a vendor-specific transfer syntax


class GroupingKeys(NamedTuple):
    """Digests that group frames. A short PatientID can be recovered from them, so they are never stored or shown."""

    series_key: str
    merge_key: str | None  # equal for CT slices that differ only in their series UID
    patient_key: str | None


class Header(NamedTuple):
    """The attributes that a frame usually has in common with the rest of its series."""

    grouping_keys: GroupingKeys
    study_uid: str | None
    series_uid: str | None
    series_number: int | None
    series_description: str | None
    skip_reason: str | None  # why this is not a CT slice
    rows: int = 0
    columns: int = 0
    orientation: tuple[float, ...] | None = None
    pixel_spacing_mm: tuple[float, ...] | None = None
    slice_spacing_mm: float | None = None
    pixel_encoding: str = PixelEncoding.LITTLE_ENDIAN
    bits_allocated: int = 16
    bits_stored: int = 16
    is_signed: bool = False
    padding_range: tuple[int, int] | None = None  # the minimum and maximum stored value outside the scan circle
    has_lookup_table: bool = False
    number_of_frames: int = 1
    spectral_fields: tuple = ()  # the fields of a `SpectralProperties`
    injection_time_s: float | None = None  # since midnight
    sop_class_uid: str = ""


class Frame(NamedTuple):
    """One image, and the location of its pixel data."""

    header: Header
    file: File
    frame_index: int = 0
    pixel_offset: int = 0
    instance_uid: str = ""
    position_mm: tuple[float, ...] | None = None
    slice_location_mm: float | None = None
    instance_number: int | None = None
    acquisition_key: tuple[int, ...] = ()  # acquisition number and temporal position
    stack_id: str = ""
    date_ordinal: int | None = None
    acquisition_time_s: float | None = None  # since midnight
    content_time_s: float | None = None  # set only if `acquisition_time_s` is missing
    slope: float = 1.0
    intercept: float = 0.0
    damage_reason: str | None = None


def is_real_uid(text: str) -> bool:
    """Return whether `text` is a well-formed UID. Anonymizers write arbitrary text into UIDs, including patient ids."""
    return _UID_PATTERN.fullmatch(text) is not None


def dump_frames(frames: Iterable[Frame]) -> str:
    """Serialize `frames` as JSON, without their grouping keys."""
    rows_by_header = defaultdict(list)
    for frame in frames:
        rows_by_header[frame.header[1:]].append((frame.file.location, *frame[2:]))
    return json.dumps(list(rows_by_header.items()))


def load_frames(text: str, keys: GroupingKeys) -> list[Frame]:
    """Deserialize the output of `dump_frames`, and assign the grouping `keys` to every frame."""
    frames = []
    for header_fields, rows in json.loads(text):
        header = Header(keys, *_convert_lists_to_tuples(header_fields))
        frames += [
            Frame(header, File.from_location(location), *_convert_lists_to_tuples(frame_fields))
            for location, *frame_fields in rows
        ]
    return frames


def _convert_lists_to_tuples(fields: list) -> list:
    return [tuple(field) if isinstance(field, list) else field for field in fields]
