"""Detects file formats by content, and reads file headers into index entries."""

import json
import os
import re
import warnings
import zlib
from collections import defaultdict

from ct_phase.errors import UnreadableError, convert_error_to_finding
from ct_phase.filesystem import archives
from ct_phase.filesystem.compression import PREFIX_BYTES, peek_content_prefix
from ct_phase.filesystem.files import File
from ct_phase.filesystem.walking import UnreadablePath, walk_files
from ct_phase.findings import ErrorCode
from ct_phase.formats.dicom.checksums import compute_checksum_parts
from ct_phase.formats.dicom.frames import Frame, dump_frames
from ct_phase.formats.dicom.headers import FrameReader
from ct_phase.formats.dicom.tags import is_dicom
from ct_phase.formats.registry import VOLUME_FORMATS
from ct_phase.sources.entries import DICOM_KIND, BatchEntries, FileBatch, IndexEntry
from ct_phase.sources.file_source import create_problem_entry
from ct_phase.utils.hashing import compute_digest, compute_digest_sum

_SAMPLE_BYTES = 4096
# Multiples of the golden ratio, because even steps could all fall on the same row of air in each slice.
_SAMPLE_FRACTIONS = (*sorted(index * 0.6180339887 % 1 for index in range(24)), 1.0)
_SCAN_NAME_PATTERN = re.compile(r"\.(dcm|dicom|ima|nii|nrrd|nhdr|mha|mhd)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
# Typical PACS file names: IM0001, a UID or a counter.
_SLICE_NAME_PATTERN = re.compile(r"([A-Za-z_-]*[\d._-]*\d|[0-9A-Fa-f]{8})(\.gz)?")
_UNSUPPORTED_ARCHIVE_PATTERN = re.compile(
    r"\.(7z|rar|iso|zipx|tar\.(bz2|xz|zst|lz4?)|tbz2?|txz|(7z|zip)\.001)$", re.IGNORECASE
)
_UNSUPPORTED_ARCHIVE_SIGNATURES = (b"7z\xbc\xaf\x27\x1c", b"Rar!\x1a\x07")


def read_batch_entries(batch: FileBatch) -> BatchEntries:
    """Read the file headers of `batch`, and return an entry per DICOM series, volume file and unreadable path."""
    paths = list(walk_files(map(str, batch.files))) if batch.is_unlisted_archive else batch.files
    entries = [create_problem_entry(path) for path in paths if isinstance(path, UnreadablePath)]
    ignored_count = 0
    frames_by_series: dict[str, list[Frame]] = defaultdict(list)
    reader = FrameReader()
    with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote header values
        for file in (path for path in paths if isinstance(path, File)):
            try:
                with file.open() as stream:
                    prefix = peek_content_prefix(stream)
                    if is_dicom(prefix):
                        for frame in reader.read_frames(file, stream):
                            frames_by_series[frame.header.grouping_keys.series_key].append(frame)
                    elif volume := _detect_volume(file, prefix):
                        entries.append(_create_volume_entry(*volume))
                        if VOLUME_FORMATS[volume[0]].has_opaque_data_files and not batch.is_explicit_input:
                            # Offset the data files, which are counted as ignored when they are visited.
                            ignored_count -= len(volume[1]) - 1
                    else:
                        _raise_unless_ignorable(file, prefix, batch.is_explicit_input)
                        ignored_count += 1
            except Exception as error:
                entries.append(create_problem_entry(UnreadablePath(file, convert_error_to_finding(error))))
        return BatchEntries([*entries, *map(_create_series_entry, frames_by_series.values())], ignored_count)


def _detect_volume(file: File, prefix: bytes) -> tuple[str, list[File]] | None:
    """Return the name of the file's volume format, and the volume's files."""
    detected = ((name, volume_format.detect_files(file, prefix)) for name, volume_format in VOLUME_FORMATS.items())
    return next(((name, files) for name, files in detected if files), None)


def _raise_unless_ignorable(file: File, prefix: bytes, is_explicit_input: bool) -> None:
    """Raise UnreadableError for an unrecognized `file` that is an explicit input, named like a scan, or an archive."""
    if _UNSUPPORTED_ARCHIVE_PATTERN.search(file.name) or prefix.startswith(_UNSUPPORTED_ARCHIVE_SIGNATURES):
        raise UnreadableError("only zip, tar and tar.gz archives are read; unpack it first", ErrorCode.UNSUPPORTED)
    # Office documents and saved models are zips too, but have a suffix.
    is_archive = archives.is_tar(prefix) or (archives.is_zip(prefix) and not re.search(r"\.[A-Za-z]\w*$", file.name))
    if file.member and (is_archive or archives.has_archive_suffix(file.name)):
        raise UnreadableError("an archive inside an archive is not read; unpack the outer one", ErrorCode.UNSUPPORTED)
    if is_archive:
        raise UnreadableError("an archive under another name; rename it, or give its own path", ErrorCode.UNSUPPORTED)
    is_scan_expected = is_explicit_input or _SCAN_NAME_PATTERN.search(file.name)
    if not any(prefix) and (is_scan_expected or _SLICE_NAME_PATTERN.fullmatch(file.name)):
        raise UnreadableError("it is truncated, or begins with nothing but zeros" if prefix else "the file is empty")
    if is_scan_expected:
        cause = "it is not DICOM, NIfTI, NRRD, MetaImage or zip, or its beginning is damaged"
        raise UnreadableError(cause, ErrorCode.UNSUPPORTED)


def _create_series_entry(frames: list[Frame]) -> IndexEntry:
    first_frame = frames[0]
    checksum_parts = compute_checksum_parts(frames)
    return IndexEntry(
        None,
        DICOM_KIND,
        source=first_frame.file.directory,
        payload=dump_frames(frames),
        series_number=min(abs(first_frame.header.series_number or 0), 2**31),
        frame_count=len(frames),
        content_sum=compute_digest_sum((f.file.name, f.file.version, f.instance_uid, f.position_mm) for f in frames),
        location_sum=compute_digest_sum(_get_location_key(frame.file) for frame in frames),
        sample=checksum_parts.sample,
        digest_sum=checksum_parts.digest_sum,
        study_uid=first_frame.header.study_uid,
        first_file=json.dumps(first_frame.file.location),
        grouping_keys=first_frame.header.grouping_keys,
    )


def _create_volume_entry(kind: str, files: list[File]) -> IndexEntry:
    header_file = files[0]
    with header_file.open() as stream:
        key = compute_digest(os.path.abspath(str(header_file)), header_file.size, zlib.crc32(stream.read(PREFIX_BYTES)))
    sample = compute_digest(*map(_sample_content, files))
    return IndexEntry(
        key,
        kind,
        source=str(header_file),
        payload=json.dumps([file.location for file in files]),
        content_sum=compute_digest_sum((file.name, file.version, sample) for file in files),
        location_sum=compute_digest_sum([_get_location_key(header_file)]),
        sample=sample,
    )


def _sample_content(file: File) -> tuple[str | None, int, int]:
    """Sample `file` independently of its name and mtime. For an archive member, sample the archive."""
    size, checksum = os.path.getsize(file.path), 0
    with open(file.path, "rb", buffering=0) as stream:
        for fraction in _SAMPLE_FRACTIONS:
            stream.seek(round(max(size - _SAMPLE_BYTES, 0) * fraction))
            checksum = zlib.crc32(stream.read(_SAMPLE_BYTES), checksum)
    return file.member, size, checksum


def _get_location_key(file: File) -> tuple[str, str]:
    """Return the directory as it was passed. A record's `source` keeps that form, so another form is a new location."""
    return "" if os.path.isabs(file.path) else os.getcwd(), file.directory
