"""Migrates a spool of release 0.3.0 (format 1). An interrupted migration resumes at the next start.

Format 1 named an instance by the digest of its bytes, and a study by a digest of its UID and PatientID. It saved a
study's state as the JSON list [volumes, frames, {file name: delivery keys}].
"""

import json
import re
from dataclasses import replace
from pathlib import Path

from ct_phase.errors import UsageError
from ct_phase.service.instances import INSTANCE_SUFFIX, format_file_name, read_identity
from ct_phase.service.outbox import ForwardJob
from ct_phase.service.spool import Spool, compute_content_digest
from ct_phase.service.spool_directory import MARKER_FILE, sync_directory
from ct_phase.service.study_state import StudyState

FORMAT_VERSION = 2

_FORMAT_1_FILE = re.compile(r"[0-9a-f]{32}\.dcm")


def prepare_spool(spool: Spool) -> None:
    """Recover `spool`, and migrate it to the current format. Raises UsageError if a newer release wrote it."""
    marker_path = spool.directory / MARKER_FILE
    version = int(marker_path.read_text() or 1)
    if version > FORMAT_VERSION:
        raise UsageError(f"--spool {spool.directory} has format {version}; upgrade ct-phase to use it")
    spool.restore_after_restart()
    if version == 1:
        _recover_arrivals(spool)
        for directory in list(spool.studies_directory.iterdir()):
            _migrate_study(spool, directory)
        for directory in list(spool.outboxes_directory.glob("*/[0-9]*")):
            _migrate_job(spool, ForwardJob(directory))
        marker_path.write_text(str(FORMAT_VERSION))
    # Only an instance identifies the patient of a study key, so a state without instances cannot be reused.
    for path in spool.states_directory.glob("*.json"):
        if not spool.list_files(path.stem):
            path.unlink()


def _recover_arrivals(spool: Spool) -> None:
    for arrival_path in list(spool.arrivals_directory.iterdir()):
        study, digest, _ = arrival_path.name.split("-")
        target_path = spool.studies_directory / study / f"{digest}{INSTANCE_SUFFIX}"
        if target_path.exists() or compute_content_digest(arrival_path.read_bytes()) != digest:
            spool.delete_file(arrival_path)
        else:
            target_path.parent.mkdir(exist_ok=True)
            arrival_path.rename(target_path)


def _migrate_study(spool: Spool, directory: Path) -> None:
    """Rename the study's files, and preserve their delivery keys. Its series will be classified again."""
    if paths := [path for path in directory.iterdir() if _FORMAT_1_FILE.fullmatch(path.name)]:
        study = spool.registry.assign_key(read_identity(paths[0]))
        new_names: dict[Path, str] = {}
        sequence_number = 0
        for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns):
            sequence_number = max(path.stat().st_mtime_ns, sequence_number + 1)
            new_names[path] = format_file_name(read_identity(path).key, sequence_number)

        previous_path = spool.get_state_path(directory.name)
        delivery_keys = json.loads(previous_path.read_bytes())[2] if previous_path.exists() else {}
        state = StudyState.from_file(spool.get_state_path(study))
        forwarded = {name: frozenset(delivery_keys.get(path.name, [])) for path, name in new_names.items()}
        replace(state, forwarded={**state.forwarded, **forwarded}).save_to_file(spool.get_state_path(study))
        for path, name in new_names.items():
            spool.move_into_study(path, study, name)
        sync_directory(spool.studies_directory / study)
    spool.delete_study_files(directory.name, [])


def _migrate_job(spool: Spool, job: ForwardJob) -> None:
    """Rename the job for its study's new key, and its files so that later versions of them are recognized."""
    if not (paths := job.list_instances()):
        return
    study = spool.registry.assign_key(read_identity(paths[0]))
    for path in paths:
        if _FORMAT_1_FILE.fullmatch(path.name):
            path.rename(path.with_name(f"{read_identity(path).key}-{path.name}"))
    job.directory.rename(job.directory.with_name(job.directory.name.removesuffix(job.study) + study))
