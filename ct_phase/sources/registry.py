"""The input sources. To add one, write an `InputSource` and add it to `SOURCES`."""

import json
import os
import warnings

from ct_phase.errors import convert_error_to_finding
from ct_phase.filesystem.files import File
from ct_phase.findings import ErrorCode, Finding
from ct_phase.scans.scan import Origin, Rejection, Scan
from ct_phase.sources.dicomweb.source import DicomWebSource
from ct_phase.sources.entries import PROBLEM_KIND, Item
from ct_phase.sources.file_source import FileSource
from ct_phase.sources.input_source import InputSource

SOURCES: tuple[InputSource, ...] = (DicomWebSource(), FileSource())  # the last supports any location


def find_source(location: str) -> InputSource:
    """Return the first of `SOURCES` that supports `location`."""
    return next(source for source in SOURCES if source.supports_location(location))


def normalize_location(location: str) -> str:
    """Return the absolute form of `location`."""
    return find_source(location).normalize_location(location)


def has_location(location: str) -> bool:
    """Return whether `location` exists, as far as can be determined without a network request."""
    return find_source(location).has_location(location)


def is_absolute_location(location: str) -> bool:
    """Return whether `location` is an absolute path or a remote location."""
    return os.path.isabs(location) or not find_source(location).has_local_files


def open_item(item: Item) -> list[Scan | Rejection]:
    """Return the volumes of `item`, with a `Rejection` for whatever cannot be read. No pixels are decoded."""
    if item.kind == PROBLEM_KIND:
        location, code, text = json.loads(item.payloads[0])
        return [
            Rejection(Origin(item.key, item.source, (File.from_location(location),)), Finding(ErrorCode(code), text))
        ]
    try:
        with warnings.catch_warnings(action="ignore"):
            return find_source(item.source).open_item(item)
    except Exception as error:
        return [Rejection(Origin(item.key, item.source), convert_error_to_finding(error))]
