"""Locks the spool directory, and syncs writes so that they survive a power failure. POSIX only."""

import fcntl
import os
from pathlib import Path

from ct_phase.errors import UsageError

MARKER_FILE = ".ct-phase-spool"


def lock_directory(directory: Path) -> int:
    """Make `directory` private, lock it, and return the descriptor that holds the lock.

    The service deletes files there, so a directory with other content raises UsageError.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if not (directory / MARKER_FILE).exists() and set(os.listdir(directory)) - {"lost+found"}:
            raise UsageError(
                f"--spool requires a new or empty directory, or a previous spool; {directory} holds other files"
            )
        directory.chmod(0o700)
        descriptor = os.open(directory / MARKER_FILE, os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        raise UsageError(f"--spool {directory} cannot be used: {error.strerror}") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise UsageError(f"--spool {directory} is in use by another service") from None
    return descriptor


def sync_descriptor(descriptor: int) -> None:
    """Flush the file `descriptor` to disk. Uses F_FULLFSYNC on macOS, where fsync skips the drive's volatile cache."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        fcntl.fcntl(descriptor, full_sync)
    else:
        os.fsync(descriptor)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk. Syncing a file does not make its name durable."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)
