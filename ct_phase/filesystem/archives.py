"""Lists and opens the members of zip and tar archives without extracting them."""

import os
import posixpath
import tarfile
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import IO, Protocol

from isal import igzip

from ct_phase.errors import UnreadableError
from ct_phase.filesystem import limits
from ct_phase.filesystem.compression import is_gzip, peek_content_prefix
from ct_phase.findings import ErrorCode

_TAR_GZ_SUFFIXES = (".tar.gz", ".tgz")
SUFFIXES = (".zip", ".tar", *_TAR_GZ_SUFFIXES)
_MAX_SMALL_TAR_GZ_BYTES, _MAX_TEMPORARY_FILE_BYTES = limits.GIB // 4, limits.GIB
_END_MARKER_BYTES, _MAX_RECORD_BYTES = 1024, 2**20
_DUPLICATE_NAME_MESSAGE = (
    "the archive holds several files of this name, and only the last is read; unpack it under other names"
)
_MIN_SEEK_POINT_BYTES, _MAX_SEEK_POINTS = 2**19, 2048  # each seek point stores 32 KiB
_DECOMPRESSION_CHUNK_BYTES = 2**19
# Larger buffers would decompress the pixel data after every header a second time.
_HEADER_BUFFER_BYTES, _READ_BUFFER_BYTES = 2**14, 2**17


class Archive(Protocol):
    """Read access to the members of an open archive."""

    member_sizes: dict[str, int]  # uncompressed bytes by member name, in the order that is fastest to read
    member_errors: dict[str, str]  # error message by member name, for duplicate names and links that leave the archive

    def open_member(self, member: str) -> IO[bytes]: ...


def has_archive_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_zip(prefix: bytes) -> bool:
    """Return whether `prefix`, the first bytes of a file, has the zip signature."""
    return prefix.startswith(b"PK\x03\x04")


def is_tar(prefix: bytes) -> bool:
    """Return whether `prefix`, the first bytes of a file, has the tar signature."""
    return prefix[257:262] == b"ustar"


def is_archive(path: str) -> bool:
    """Return whether the file at `path` is a zip or tar archive, by its suffix or its content."""
    with open(path, "rb") as stream:
        prefix = peek_content_prefix(stream)
    return has_archive_suffix(path) or is_zip(prefix) or is_tar(prefix)


def is_small_tar_gz(path: str) -> bool:
    """Return whether `path` is a .tar.gz or .tgz file of at most 256 MiB, such as a single study."""
    has_suffix = path.lower().endswith(_TAR_GZ_SUFFIXES)
    return has_suffix and os.path.isfile(path) and os.path.getsize(path) <= _MAX_SMALL_TAR_GZ_BYTES


def open_archive(path: str) -> Archive:
    """Open the archive at `path`, or return the cached instance if the file is unchanged."""
    stat_result = os.stat(path)
    # The process id is part of the cache key, because forked processes would otherwise share one file offset.
    return _open_archive(os.path.abspath(path), version=(stat_result.st_mtime_ns, stat_result.st_size, os.getpid()))


@lru_cache(maxsize=2)
def _open_archive(path: str, version: object) -> Archive:
    """Open an archive. `version` is only a cache key.

    Listing an archive takes as long as reading hundreds of headers, so the most recently used ones stay open.
    """
    with open(path, "rb") as stream:
        is_compressed, prefix = is_gzip(stream), peek_content_prefix(stream)
    if is_tar(prefix) or (path.lower().endswith(SUFFIXES[1:]) and not is_zip(prefix)):
        return _TarArchive(path, is_compressed)
    return _ZipArchive(path)


class _ZipArchive:
    def __init__(self, path: str) -> None:
        self._zip = zipfile.ZipFile(path)
        members = [info for info in self._zip.infolist() if not info.is_dir()]
        if any(info.flag_bits & 1 for info in members):
            raise UnreadableError("the archive is encrypted", ErrorCode.UNSUPPORTED)
        limits.check_uncompressed_size(max((info.file_size for info in members), default=0), limits.MAX_FILE_BYTES)
        limits.check_archive_size(sum(info.file_size for info in members), os.path.getsize(path))
        self.member_sizes = dict(sorted({info.filename: info.file_size for info in members}.items()))
        self.member_errors = _report_first_duplicate(info.filename for info in members)

    def open_member(self, member: str) -> IO[bytes]:
        return self._zip.open(member)


class _TarArchive:
    """A tar archive, optionally gzipped. Links are followed only within the archive."""

    def __init__(self, path: str, is_compressed: bool) -> None:
        compressed_bytes = os.path.getsize(path)
        stream = (
            (_decompress_to_temporary_file(path) or _open_seekable_gzip(path, compressed_bytes))
            if is_compressed
            else open(path, "rb")  # noqa: SIM115
        )
        try:
            self._tar = tarfile.open(fileobj=stream, mode="r:")  # noqa: SIM115
            for info in self._tar:  # check each member's size before seeking to the next one decompresses it
                limits.check_uncompressed_size(info.size, limits.MAX_FILE_BYTES)
                limits.check_archive_size(info.offset_data + info.size, compressed_bytes)
                if is_compressed:
                    limits.check_uncompressed_size(info.offset_data + info.size, limits.MAX_TAR_GZ_BYTES)
            _check_tar_end(stream, self._tar.offset)
        except (tarfile.TarError, EOFError, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise UnreadableError("the archive is damaged or truncated") from None
        named_members = [(info.name.removeprefix("./"), info) for info in self._tar.getmembers()]
        self._members = {name: info for name, info in named_members if info.isfile()}
        self.member_errors = _report_first_duplicate(name for name, info in named_members if info.isfile())
        names = {posixpath.normpath(name) for name, _ in named_members}
        for name, info in named_members:
            if info.islnk() and (target := self._members.get(info.linkname.removeprefix("./"))):
                self._members[name] = target
            elif info.issym() and posixpath.normpath(posixpath.join(name, "..", info.linkname)) not in names:
                self.member_errors[name] = "it is a link to something outside its archive"
        self.member_sizes = {name: info.size for name, info in self._members.items()}

    def open_member(self, member: str) -> IO[bytes]:
        stream = self._tar.extractfile(self._members[member])
        assert stream
        return stream


def _report_first_duplicate(names: Iterable[str]) -> dict[str, str]:
    """Map the first duplicate in `names`, if any, to an error message. One result row represents all duplicates."""
    duplicates = [name for name, count in Counter(names).items() if count > 1]
    return dict.fromkeys(duplicates[:1], _DUPLICATE_NAME_MESSAGE)


def _check_tar_end(stream: IO[bytes], offset: int) -> None:
    """Raise `EOFError` unless valid end-of-archive padding follows `offset`.

    `tarfile` treats a truncation, or the zeros of an incomplete copy, as the end of the archive. Reading to the end
    also verifies the gzip checksum.
    """
    stream.seek(offset)
    padding = stream.read(_MAX_RECORD_BYTES + _END_MARKER_BYTES)
    # Valid zeros are the end-of-archive marker plus the padding of the last record. The record size is tar's default or
    # a power of two.
    record_padding_bytes = len(padding) - _END_MARKER_BYTES
    record_bytes = 1 << max(record_padding_bytes, 0).bit_length()
    is_record_aligned = record_padding_bytes < tarfile.RECORDSIZE or (offset + len(padding)) % record_bytes == 0
    if not padding or any(padding) or not is_record_aligned:
        raise EOFError


def _decompress_to_temporary_file(path: str) -> IO[bytes] | None:
    """Decompress a small .tar.gz into an unnamed temporary file, which is four times as fast as seeking in gzip data.

    Returns None if the archive is not small or decompression fails. The caller then falls back to
    `_open_seekable_gzip`, and reports any error.
    """
    if not is_small_tar_gz(path):
        return None
    with ExitStack() as cleanup_stack, suppress(Exception), igzip.open(path) as compressed_file:
        decompressed_file = cleanup_stack.enter_context(tempfile.TemporaryFile())
        while decompressed_file.write(compressed_file.read(_DECOMPRESSION_CHUNK_BYTES)):
            limits.check_uncompressed_size(decompressed_file.tell(), _MAX_TEMPORARY_FILE_BYTES)
        decompressed_file.seek(0)
        cleanup_stack.pop_all()
        return decompressed_file
    return None


def _open_seekable_gzip(path: str, compressed_bytes: int) -> IO[bytes]:
    """Open a gzip file with a seek index.

    Without the index, each series is decompressed from the start of the file, which takes quadratic time.
    """
    from indexed_gzip import IndexedGzipFile

    seek_point_spacing_bytes = max(compressed_bytes // _MAX_SEEK_POINTS, _MIN_SEEK_POINT_BYTES)
    return IndexedGzipFile(
        path,
        spacing=seek_point_spacing_bytes,
        buffer_size=_HEADER_BUFFER_BYTES,
        readbuf_size=_READ_BUFFER_BYTES,
        drop_handles=False,
    )
