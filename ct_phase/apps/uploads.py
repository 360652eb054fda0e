"""Stores uploads in temporary directories that are deleted after the request or, after a crash, at the next start.

An upload is one stream: a manifest (a line of JSON with each file's path and size), followed by the files' bytes.
Unlike a multipart form, this preserves directories, and lets the server reject an upload after its first line.
"""

import fcntl
import json
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from ct_phase.errors import UsageError

MAX_UPLOAD_MB, MAX_FILES = 1000, 6000

_DIRECTORY_PREFIX, _LOCK_FILE = "ct-phase-uploads-", "in-use"
_MAX_MANIFEST_BYTES = 2**22
_INCOMPLETE_MESSAGE = "The upload arrived incomplete. Try again."


@contextmanager
def create_upload_directory() -> Iterator[Path]:
    """Yield a locked temporary directory for this server's uploads, after deleting those left by killed servers."""
    for directory in Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*"):
        # Skip a directory that is locked or belongs to another user.
        with suppress(OSError), (directory / _LOCK_FILE).open() as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(directory)
    with (
        tempfile.TemporaryDirectory(prefix=_DIRECTORY_PREFIX) as upload_root,
        Path(upload_root, _LOCK_FILE).open("w") as lock_file,
    ):
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield Path(upload_root)


async def store_uploaded_files(chunks: AsyncIterator[bytes], directory: Path) -> None:
    """Write the files of the upload stream `chunks` to `directory`.

    Raises UsageError if the stream is truncated, exceeds a limit, or contains an invalid path.
    """
    buffer = b""
    while b"\n" not in buffer and len(buffer) <= _MAX_MANIFEST_BYTES:
        buffer += await _read_chunk(chunks)
    manifest_line, _, buffer = buffer.partition(b"\n")
    for path, remaining_bytes in _parse_manifest(manifest_line):
        with _allocate_file_path(directory, path).open("wb") as file:
            while remaining_bytes > len(buffer):
                remaining_bytes -= file.write(buffer)
                buffer = await _read_chunk(chunks)
            file.write(buffer[:remaining_bytes])
            buffer = buffer[remaining_bytes:]


async def _read_chunk(chunks: AsyncIterator[bytes]) -> bytes:
    if (chunk := await anext(chunks, None)) is None:
        raise UsageError(_INCOMPLETE_MESSAGE)
    return chunk


def _parse_manifest(manifest_line: bytes) -> list[tuple[PurePosixPath, int]]:
    try:
        files = [(PurePosixPath(path), int(size_bytes)) for path, size_bytes in json.loads(manifest_line)]
    except ValueError, TypeError, OverflowError:
        raise UsageError(_INCOMPLETE_MESSAGE) from None
    if len(files) > MAX_FILES or sum(size_bytes for _, size_bytes in files) > MAX_UPLOAD_MB * 2**20:
        raise UsageError(f"That is too much: the limit is {MAX_FILES:,} files and {MAX_UPLOAD_MB:,} MB.")
    for path, size_bytes in files:
        if size_bytes < 0 or path.is_absolute() or not path.name or ".." in path.parts or "\0" in str(path):
            raise UsageError("The upload holds a file name that cannot be used.")
    return files


def _allocate_file_path(directory: Path, path: PurePosixPath) -> Path:
    """Return an unused path for `path` under `directory`, and create its parent directories.

    Files that were selected from different directories may have the same name.
    """
    target_path = directory / path
    if target_path.exists():
        target_path = Path(tempfile.mkdtemp(prefix="same-name-", dir=directory), path)
    target_path.parent.mkdir(parents=True, exist_ok=True)
    return target_path
