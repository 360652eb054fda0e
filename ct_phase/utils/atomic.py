"""Atomic writes of files and directories: a killed process or a full disk leaves the old or the new version intact."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_atomically(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield an unused temporary path next to `target`, and rename it to `target` if the block raises no exception.

    The caller creates a file or a directory at that path. A symbolic link at `target` is replaced, not followed. If
    `durable` is true, a file is synced to disk and so survives a power failure; pass False when writing many files that
    can be regenerated.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.name}.partial")
    _remove_path(temporary_path)
    try:
        yield temporary_path
        if _is_regular_file(temporary_path):
            if durable:
                with temporary_path.open("rb+") as file:
                    os.fsync(file.fileno())
            if _is_regular_file(target):
                shutil.copymode(target, temporary_path)  # preserve restrictive permissions
        temporary_path.replace(target)
    finally:
        _remove_path(temporary_path)


def write_atomically(target: Path, text: str) -> None:
    """Replace `target` atomically with a UTF-8 file that contains `text`."""
    with replace_atomically(target) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def _is_regular_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
