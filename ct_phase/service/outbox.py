"""The persistent queue of forward jobs for each destination."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from threading import Event
from typing import NamedTuple

from ct_phase.service.instances import INSTANCE_SUFFIX, get_instance_key
from ct_phase.service.peers import Destination
from ct_phase.service.rewriting import NewSeries
from ct_phase.service.spool import Spool
from ct_phase.service.spool_directory import sync_directory
from ct_phase.service.telemetry import PENDING_JOBS, log_warning
from ct_phase.utils.atomic import replace_atomically, write_atomically
from ct_phase.utils.hashing import compute_digest

_ADDRESS_FILE, _NEW_SERIES_FILE = "destination.txt", "new-series.json"


class ForwardJob(NamedTuple):
    """A directory of hard links to instances that are sent in one association."""

    directory: Path

    @property
    def study(self) -> str:
        return self.directory.name.partition("-")[2]

    def list_instances(self) -> list[Path]:
        """Return the paths of the job's instances in mtime order, which is initially the order of arrival."""
        return sorted(self.directory.glob(f"*{INSTANCE_SUFFIX}"), key=lambda path: path.stat().st_mtime_ns)

    def read_new_series(self) -> NewSeries | None:
        """Return the series for the copies, or None if the original instances are sent."""
        path = self.directory / _NEW_SERIES_FILE
        return NewSeries(*json.loads(path.read_bytes())) if path.exists() else None


class Outbox:
    """The queue of one destination, stored in the spool. `has_new_job` is set whenever a job is enqueued."""

    def __init__(self, spool: Spool, destination: Destination) -> None:
        self.destination, self._spool = destination, spool
        self.directory = spool.outboxes_directory / compute_digest(str(destination))
        self.has_new_job = Event()
        write_atomically(self.directory / _ADDRESS_FILE, str(destination))
        sync_directory(spool.outboxes_directory)
        PENDING_JOBS.labels(destination).set_function(lambda: len(self.list_jobs()))

    def enqueue_job(self, study: str, instance_paths: Iterable[Path], new_series: NewSeries | None = None) -> None:
        """Create a job atomically and durably, with a hard link to each of `instance_paths`."""
        with replace_atomically(self.directory / f"{time.time_ns()}-{study}") as job_directory:
            job_directory.mkdir()
            if new_series:
                write_atomically(job_directory / _NEW_SERIES_FILE, json.dumps(new_series))
            for instance_path in instance_paths:
                os.link(instance_path, job_directory / instance_path.name)
            sync_directory(job_directory)
        sync_directory(self.directory)
        self.has_new_job.set()

    def list_jobs(self) -> list[ForwardJob]:
        """Return the pending jobs, oldest first."""
        return _list_jobs(self.directory)

    def remove_superseded_instances(self, job: ForwardJob) -> None:
        """Remove previous versions of the instances of `job` from older jobs, whose retries would overwrite them."""
        instance_keys = {get_instance_key(path.name) for path in job.list_instances()}
        for other_job in map(ForwardJob, self.directory.glob(f"[0-9]*-{job.study}")):
            if other_job < job and other_job.read_new_series() == job.read_new_series():
                for path in other_job.list_instances():
                    if get_instance_key(path.name) in instance_keys:
                        self.remove_instance(path)

    def remove_instance(self, instance_path: Path) -> None:
        self._spool.delete_file(instance_path)

    def remove_empty_job(self, job: ForwardJob) -> None:
        (job.directory / _NEW_SERIES_FILE).unlink(missing_ok=True)
        job.directory.rmdir()


def open_outboxes(spool: Spool, destinations: Sequence[Destination]) -> dict[Destination, Outbox]:
    """Return an outbox for each of `destinations`, after deleting partial jobs and moving jobs to changed addresses."""
    # The study of a partially written job is still in the spool, and will be routed again.
    for partial_directory in spool.outboxes_directory.glob("*/.*.partial/"):
        for instance_path in ForwardJob(partial_directory).list_instances():
            spool.delete_file(instance_path)
        shutil.rmtree(partial_directory)
    outboxes = {destination: Outbox(spool, destination) for destination in destinations}
    for address_file in spool.outboxes_directory.glob(f"*/{_ADDRESS_FILE}"):
        if (previous_destination := Destination.from_string(address_file.read_text())) not in outboxes:
            same_title_outboxes = [
                outbox
                for destination, outbox in outboxes.items()
                if destination.ae_title == previous_destination.ae_title
            ]
            _move_jobs(address_file.parent, previous_destination, same_title_outboxes)
    return outboxes


def _move_jobs(directory: Path, previous_destination: Destination, same_title_outboxes: Sequence[Outbox]) -> None:
    """Move the jobs in `directory` to the destination's new address, if exactly one outbox has the same AE title.

    Otherwise the jobs stay in `directory` until `previous_destination` is configured again.
    """
    jobs = _list_jobs(directory)
    if jobs and len(same_title_outboxes) != 1:
        log_warning("stranded", destination=previous_destination, parcels=len(jobs), folder=directory)
        PENDING_JOBS.labels(previous_destination).set(len(jobs))
        return
    for job in jobs:
        job.directory.rename(same_title_outboxes[0].directory / job.directory.name)
    shutil.rmtree(directory)


def _list_jobs(directory: Path) -> list[ForwardJob]:
    return [ForwardJob(path) for path in sorted(directory.glob("[0-9]*"))]
