"""Copies or links one planned file into the output directory."""

import gzip
import hashlib
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ct_phase.filesystem.compression import decompress_if_gzip, is_gzip
from ct_phase.formats.volumes import nifti
from ct_phase.sorting.plan import PlannedFile
from ct_phase.utils.atomic import replace_atomically

_CHUNK_BYTES = 2**20


def write_planned_file(planned: PlannedFile, target: Path, link: bool) -> None:
    """Write `planned` to `target`, as a symlink if `link` is set and the source file needs no transformation.

    A symlink at `target` may be replaced, but never a regular file: `safety` has verified that its content is correct.
    """
    if target.exists() and not target.is_symlink():
        return
    source = os.path.realpath(planned.file.path)  # so that a created symlink never points to another symlink
    is_verbatim_copy = planned.file.member is None and planned.volume_index is None and not _is_gzipped_dicom(planned)
    if link and is_verbatim_copy and target.is_symlink() and os.readlink(target) == source:
        return
    with replace_atomically(target, durable=False) as temporary_path:
        if is_verbatim_copy and link:
            temporary_path.symlink_to(source)
        elif is_verbatim_copy:
            shutil.copy2(source, temporary_path)
        else:
            with _open_source(planned) as source_stream, _open_target(planned, temporary_path, "wb") as target_stream:
                shutil.copyfileobj(source_stream, target_stream)


def is_copy_of_planned_file(path: Path, planned: PlannedFile) -> bool:
    """Return whether `path` has exactly the content that `write_planned_file` would copy there."""
    try:
        with _open_source(planned) as source_stream, _open_target(planned, path, "rb") as target_stream:
            while chunk := source_stream.read(_CHUNK_BYTES):
                if target_stream.read(len(chunk)) != chunk:
                    return False
            return not target_stream.read(1)
    except (gzip.BadGzipFile, EOFError, IsADirectoryError):
        return False


def hash_planned_file(planned: PlannedFile) -> bytes:
    """Return the SHA-256 digest of the content to write for `planned`."""
    with _open_source(planned) as source_stream:
        return hashlib.sha256(source_stream.read()).digest()


@contextmanager
def _open_source(planned: PlannedFile) -> Iterator[IO[bytes]]:
    if planned.volume_index is not None:
        yield io.BytesIO(nifti.extract_volume(planned.file, planned.volume_index))
    else:
        with planned.file.open() as stream:
            yield decompress_if_gzip(stream) if planned.placement.record.sop_instance_uids else stream


def _is_gzipped_dicom(planned: PlannedFile) -> bool:
    """Return whether `planned` is gzipped DICOM, which is written decompressed because viewers cannot open it."""
    if not planned.placement.record.sop_instance_uids:
        return False
    with planned.file.open() as stream:
        return is_gzip(stream)


def _open_target(planned: PlannedFile, path: Path, mode: str) -> IO[bytes]:
    if planned.volume_index is not None and (planned.target_path or "").endswith(".gz"):
        return gzip.GzipFile(path, mode, compresslevel=1)  # type: ignore[return-value]
    return path.open(mode)
