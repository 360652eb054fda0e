"""The input source for local files, directories and archives."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import batched, groupby
from typing import TYPE_CHECKING

from ct_phase.errors import UsageError
from ct_phase.filesystem.archives import is_small_tar_gz
from ct_phase.filesystem.files import File
from ct_phase.filesystem.walking import UnreadablePath, is_existing_path, is_possible_mount_point, walk_files
from ct_phase.scans.scan import Origin, Rejection, Scan
from ct_phase.sources.entries import DICOM_KIND, BatchEntries, FileBatch, IndexEntry, Item
from ct_phase.sources.study_dates import DateRange

if TYPE_CHECKING:
    from ct_phase.formats.dicom.tags import Tags

MAX_BATCH_FILES = 1000


class _PathKind(Enum):
    UNREADABLE = auto()
    UNLISTED_ARCHIVE = auto()
    EXPLICIT_FILE = auto()
    FILE_IN_DIRECTORY = auto()


class FileSource:
    """The `InputSource` for local paths."""

    name, has_local_files = "file", True

    def supports_location(self, location: str) -> bool:
        return True

    def normalize_location(self, location: str) -> str:
        return os.path.abspath(location)

    def has_location(self, location: str) -> bool:
        return is_existing_path(location)

    def is_location_deleted(self, location: str) -> bool:
        return not is_possible_mount_point(location)

    def list_entries(
        self, locations: Sequence[str], study_dates: DateRange | None
    ) -> Iterator[BatchEntries | FileBatch]:
        if study_dates:
            raise UsageError(f"--study-date applies only to DICOMweb URLs; got the path {locations[0]}")
        explicit_paths = set(locations)

        def get_path_kind(path: File | UnreadablePath) -> _PathKind:
            if isinstance(path, UnreadablePath):
                return _PathKind.UNREADABLE
            if path.member is None and is_small_tar_gz(path.path):  # listing it here would decompress it twice
                return _PathKind.UNLISTED_ARCHIVE
            return _PathKind.EXPLICIT_FILE if str(path) in explicit_paths else _PathKind.FILE_IN_DIRECTORY

        for kind, paths in groupby(walk_files(locations, should_defer_archive=is_small_tar_gz), key=get_path_kind):
            is_unlisted_archive = kind is _PathKind.UNLISTED_ARCHIVE
            for batch in batched(paths, 1 if is_unlisted_archive else MAX_BATCH_FILES):
                if files := [path for path in batch if isinstance(path, File)]:
                    yield FileBatch(files, kind is _PathKind.EXPLICIT_FILE, is_unlisted_archive)
                else:
                    yield BatchEntries(
                        [create_problem_entry(path) for path in batch if isinstance(path, UnreadablePath)]
                    )

    def open_item(self, item: Item) -> list[Scan | Rejection]:
        from ct_phase.formats.dicom.series import read_series
        from ct_phase.formats.registry import VOLUME_FORMATS

        if item.kind == DICOM_KIND:
            volumes = read_series(item.load_frames(), item.key)
            return [
                replace(volume, origin=replace(volume.origin, study_qualifier=item.study_qualifier))
                for volume in volumes
            ]
        files = tuple(map(File.from_location, json.loads(item.payloads[0])))
        return VOLUME_FORMATS[item.kind].read_scans(Origin(item.key, item.source, files))

    def read_tags(self, file: File) -> "Tags":
        from ct_phase.formats.dicom.tags import HeaderParser

        with file.open() as stream:
            return HeaderParser().parse_file(stream, file.size).tags


def create_problem_entry(path: UnreadablePath) -> IndexEntry:
    """Return the index entry that reports the unreadable `path`."""
    return IndexEntry.from_problem(path.file, os.path.abspath(str(path.file)), path.cause)
