"""Prevents concurrent runs of `sort` on one output directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ct_phase.errors import UsageError

_LOCK_FILE = ".ct-phase-lock"


@contextmanager
def lock_output(output_directory: Path) -> Iterator[None]:
    """Hold the lock on `output_directory`, or raise UsageError. New directories that stay empty are removed."""
    new_directories = [path for path in (output_directory, *output_directory.parents) if not path.exists()]
    lock_path = output_directory / _LOCK_FILE
    try:
        lock = FileLock(lock_path, timeout=0).acquire()
    except Timeout:
        raise UsageError(
            f"the output {output_directory} is locked by another ct-phase sort; wait until it exits, or change --output"
        ) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # a directory is not empty
                lock_path.unlink()
                for directory in new_directories:
                    directory.rmdir()
