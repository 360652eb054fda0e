"""The directory that stores every instance from arrival until expiry, and all persistent state of the service.

    arrivals/                               instances that are being written, or were at the time of a crash
    studies/STUDY/INSTANCE.dcm              instances that are waiting or retained
    outboxes/DESTINATION/JOB/               hard links to instances that a destination has not yet acknowledged
    memories/STUDY.json                     the study's state: its volumes, and what has been forwarded where
    scratch/                                temporary files

All names are digests and numbers, so a peer cannot control any path. A file's space is freed when its last hard link is
deleted.
"""

import errno
import hashlib
import os
import shutil
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import RLock
from uuid import uuid4

from ct_phase.service.instances import (
    INSTANCE_SUFFIX,
    InstanceIdentity,
    format_file_name,
    get_sequence_number,
    read_identity,
)
from ct_phase.service.spool_directory import lock_directory, sync_descriptor, sync_directory
from ct_phase.service.study_registry import StudyRegistry
from ct_phase.service.telemetry import EVICTED_INSTANCES, log_event

# Disk space that is left free, because routing must write some data before any instance can be sent and deleted.
_RESERVE_FRACTION, _MAX_RESERVE_BYTES = 0.02, 2**28


class SpoolFullError(OSError):
    """The spool has reached its size limit, or the disk is full."""

    def __init__(self) -> None:
        super().__init__(errno.ENOSPC, "the spool is full")


class Spool:
    """The locked spool directory. It is thread-safe, but only one process may open it.

    Call `restore_after_restart` before storing instances.
    """

    def __init__(self, directory: Path, limit_bytes: int) -> None:
        self.directory, self.limit_bytes = directory.resolve(), limit_bytes
        self._lock_descriptor = lock_directory(self.directory)
        (
            self.arrivals_directory,
            self.studies_directory,
            self.outboxes_directory,
            self.states_directory,
            self.scratch_directory,
        ) = subdirectories = [
            self.directory / name for name in ("arrivals", "studies", "outboxes", "memories", "scratch")
        ]
        shutil.rmtree(self.scratch_directory, ignore_errors=True)
        for subdirectory in subdirectories:
            subdirectory.mkdir(exist_ok=True)
        sync_directory(self.directory)
        self.registry = StudyRegistry()
        self._lock, self._sync_executor = RLock(), ThreadPoolExecutor()
        self._evictable_files: dict[str, Collection[str]] = {}  # by study, the oldest first
        self._last_sequence_number = 0
        stat_results = (
            path.stat() for subdirectory in subdirectories for path in subdirectory.rglob(f"*{INSTANCE_SUFFIX}")
        )
        self.used_bytes = sum({stat_result.st_ino: stat_result.st_size for stat_result in stat_results}.values())

    def close(self) -> None:
        """Release the lock on the directory."""
        os.close(self._lock_descriptor)

    def restore_after_restart(self) -> None:
        """Complete the moves that a crash interrupted, and open every study that has instances."""
        for arrival_path in self.arrivals_directory.glob("*.*.*.dcm"):
            study, digest, name = arrival_path.name.split(".", 2)
            if compute_content_digest(arrival_path.read_bytes()) == digest:
                self.move_into_study(arrival_path, study, name)
            else:  # it was never acknowledged
                self.delete_file(arrival_path)
        for directory in self.studies_directory.iterdir():
            if paths := list(directory.glob(f"*-*{INSTANCE_SUFFIX}")):
                for path in paths:
                    with suppress(Exception):  # a corrupted file must not stop the service; classification reports it
                        self.registry.register_key(directory.name, read_identity(path))
                        break
                self.registry.open_study(directory.name)
                self._last_sequence_number = max(
                    self._last_sequence_number, *(get_sequence_number(path.name) for path in paths)
                )

    def ensure_free_space(self, size_bytes: int) -> bool:
        """Evict decided instances until `size_bytes` more bytes fit, and return whether they fit."""
        while not self._has_free_space(size_bytes):
            with self._lock:
                studies = (study for study in self._evictable_files if not self.registry.is_open(study))
                if size_bytes > self.limit_bytes or not any(map(self._evict_study, studies)):
                    return self._has_free_space(size_bytes)
        return True

    def set_evictable_files(self, study: str, names: Collection[str]) -> None:
        """Replace the evictable file names of `study`, and move the study to the end of the eviction order."""
        with self._lock:
            self._evictable_files.pop(study, None)
            self._evictable_files.update({study: names} if names else {})

    def store_instance(self, identity: InstanceIdentity, content: bytes) -> str:
        """Store the DICOM file `content` durably, open its study, and return the study's key. Raises OSError."""
        if not self.ensure_free_space(len(content)):
            raise SpoolFullError
        with self._lock:
            self.registry.open_study(study := self.registry.assign_key(identity))
            self._last_sequence_number = max(time.time_ns(), self._last_sequence_number + 1)
            name = format_file_name(identity.key, self._last_sequence_number)
        self._write_file(
            arrival_path := self.arrivals_directory / f"{study}.{compute_content_digest(content)}.{name}", content
        )
        self.move_into_study(arrival_path, study, name)
        return study

    @contextmanager
    def write_temporary_file(self, content: bytes) -> Iterator[Path]:
        """Write `content` durably and yield its path. The path is deleted on exit; hard links to it remain."""
        self._write_file(path := self.scratch_directory / f"{uuid4().hex}{INSTANCE_SUFFIX}", content)
        try:
            yield path
        finally:
            self.delete_file(path)

    def move_into_study(self, path: Path, study: str, name: str) -> None:
        """Move `path` into the directory of `study` as `name`, and open the study.

        The move is not synced: if a crash loses it, `restore_after_restart` repeats it.
        """
        with self._lock:
            if not (directory := self.studies_directory / study).exists():
                directory.mkdir()
                sync_directory(self.studies_directory)
            path.replace(directory / name)
            self.registry.open_study(study)

    def update_active_transfer(self, previous_study: str | None, study: str | None) -> None:
        with self._lock:
            self.registry.update_active_transfer(previous_study, study)

    def close_idle_studies(self, settle_s: float, incomplete_settle_s: float) -> dict[str, float]:
        with self._lock:
            return self.registry.close_idle_studies(settle_s, incomplete_settle_s)

    def list_files(self, study: str) -> set[str]:
        """Return the names of the instance files of `study`, including superseded versions."""
        return {path.name for path in (self.studies_directory / study).glob(f"*{INSTANCE_SUFFIX}")}

    def get_state_path(self, study: str) -> Path:
        return self.states_directory / f"{study}.json"

    def delete_file(self, path: Path) -> None:
        """Delete the hard link `path`, and reduce `used_bytes` if it was the file's last link."""
        with self._lock:
            stat_result = path.stat()
            path.unlink()
            self.used_bytes -= stat_result.st_size if stat_result.st_nlink == 1 else 0

    def delete_study_files(self, study: str, names: Collection[str]) -> None:
        """Delete the files `names` of `study`, and the study's directory if it is then empty."""
        for name in names:
            self.delete_file(self.studies_directory / study / name)
        with self._lock, suppress(OSError):  # the directory is not empty
            (self.studies_directory / study).rmdir()

    def delete_study_state(self, study: str) -> None:
        """Delete the state and the key of `study`, which must have no instances, unless a new instance is arriving."""
        with self._lock:
            if not self.registry.is_open(study):
                self.get_state_path(study).unlink(missing_ok=True)
                self.registry.remove_key(study)

    def _has_free_space(self, size_bytes: int) -> bool:
        disk_usage = shutil.disk_usage(self.directory)
        reserve_bytes = min(_RESERVE_FRACTION * disk_usage.total, _MAX_RESERVE_BYTES)
        return self.used_bytes + size_bytes <= self.limit_bytes and size_bytes + reserve_bytes <= disk_usage.free

    def _evict_study(self, study: str) -> bool:
        """Delete the study's evictable files that no outbox links to. Return whether there were any."""
        evictable = self._evictable_files[study]
        if deletable := {name for name in evictable if (self.studies_directory / study / name).stat().st_nlink == 1}:
            self._evictable_files[study] = set(evictable) - deletable
            self.delete_study_files(study, deletable)
            EVICTED_INSTANCES.inc(len(deletable))
            log_event("evicted", study=study, instances=len(deletable))
        return bool(deletable)

    def _write_file(self, path: Path, content: bytes) -> None:
        """Create `path` durably. The directory and the file are synced concurrently, as disk latency dominates."""
        try:
            with path.open("xb") as file:
                file.write(content)
                file.flush()
                directory_sync = self._sync_executor.submit(sync_directory, path.parent)
                sync_descriptor(file.fileno())
                directory_sync.result()
        except OSError:
            path.unlink(missing_ok=True)
            raise
        with self._lock:
            self.used_bytes += len(content)


def compute_content_digest(content: bytes) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:32]
