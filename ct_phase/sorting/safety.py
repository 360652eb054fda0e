"""Validates a complete plan before anything is written, because an output file may be the only copy of its scan."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from ct_phase.errors import UsageError
from ct_phase.filesystem.files import File
from ct_phase.records.matching import get_item_key, replace_item_key
from ct_phase.sorting.file_writer import hash_planned_file, is_copy_of_planned_file
from ct_phase.sorting.plan import PlannedFile
from ct_phase.sorting.sort_index import PreviousFile

_MAX_SYMLINK_DEPTH = 40  # the limit of Linux on symlinks in one path


class OutputChanges(NamedTuple):
    """The operations on the files of a previous run that must precede writing."""

    moves: dict[Path, Path]  # from the previous path to the new path, which does not exist
    redundant_files: list[Path]  # symlinks, and files that are byte-identical to a retained source


def reject_nested_paths(paths: Sequence[str], output_directory: Path) -> None:
    """Raise UsageError if `output_directory` contains, or is inside, any of the input `paths`."""
    real_output_directory = _resolve_path(output_directory)
    for source in paths:
        real_source = _resolve_path(source)
        if real_output_directory.is_relative_to(real_source) or real_source.is_relative_to(real_output_directory):
            raise UsageError(f"the output {output_directory} and the input {source} must not lie inside one another")


def reject_crossing_symlinks(plan: Sequence[PlannedFile], output_directory: Path) -> None:
    """Raise UsageError if symlinks put an input inside `output_directory`, or redirect a part of the output."""
    real_output_directory = _resolve_path(output_directory)
    for source in dict.fromkeys(planned.file.path for planned in plan):
        if any(chain_path.is_relative_to(real_output_directory) for chain_path in _iter_symlink_chain(source)):
            raise _create_conflict_error(
                f"the input {source} leads, by a link, into the output {output_directory}", "remove that link"
            )
    for directory in {planned.placement.folder for planned in plan if planned.placement.folder}:
        _reject_symlinked_directory(directory, output_directory)


def plan_changes(
    plan: Sequence[PlannedFile],
    previous_files: Sequence[PreviousFile],
    output_directory: Path,
    keys_by_legacy_key: Mapping[str, str],
) -> OutputChanges:
    """Return the changes to `previous_files` in `output_directory` that must precede writing `plan`.

    `keys_by_legacy_key` maps item keys of older releases to current ones. Raises UsageError if any other file conflicts
    with `plan`.
    """
    sources, changes = _SourceFinder(plan), OutputChanges({}, [])
    unmatched_targets = {planned.target_path: planned for planned in plan if planned.target_path}
    directories_by_id = {planned.placement.record["id"]: planned.placement.folder for planned in plan}
    for previous in {previous.target_path: previous for previous in previous_files}.values():
        # A volume's directory is renamed if its id is from an older release, or if its study has another name.
        volume_id = replace_item_key(
            previous.id, keys_by_legacy_key.get(item_key := get_item_key(previous.id), item_key)
        )
        directory = directories_by_id.get(volume_id, previous.volume_directory)
        previous_phase_directory = _get_phase_directory(previous.volume_directory)
        has_same_phase = directory is not None and _get_phase_directory(directory) == previous_phase_directory
        target = f"{directory}/{PurePath(previous.target_path).name}" if has_same_phase else previous.target_path
        if not os.path.lexists(path := output_directory / previous.target_path):
            continue
        has_same_target = target == previous.target_path
        if not has_same_target:
            _reject_symlinked_directory(os.path.dirname(previous.target_path), output_directory)
        planned = (
            unmatched_targets.pop(target, None)
            if has_same_target or not os.path.lexists(output_directory / target)
            else None
        )
        if planned and _is_reusable_file(path, planned, sources.find_by_path(previous)):
            changes.moves.update({} if has_same_target else {path: output_directory / target})
            continue
        _reject_symlinked_directory(os.path.dirname(previous.target_path), output_directory)
        identical_source = sources.find_by_content(path, previous)
        if (identical_source or sources.find_by_path(previous)) is None or not has_same_phase:
            # Such files could be mistaken for volumes of this run.
            cause = (
                f"{output_directory} holds volumes from a run with other inputs, options or model, "
                f"such as {previous.volume_directory}"
            )
            raise _create_conflict_error(cause, "remove those first")
        if not path.is_symlink() and (identical_source is None or os.path.samefile(path, identical_source.file.path)):
            raise _create_mismatch_error(path)
        changes.redundant_files.append(path)

    for target, planned in unmatched_targets.items():
        if (path := output_directory / target).exists() and not _is_reusable_file(path, planned, previous_source=None):
            raise _create_mismatch_error(path)
    return changes


def _get_phase_directory(volume_directory: str) -> str:
    return PurePath(volume_directory).parent.name


class _SourceFinder:
    """Finds the input file that a file of a previous run was copied from."""

    def __init__(self, plan: Sequence[PlannedFile]) -> None:
        self._by_path = {os.path.abspath(str(planned.file)): planned for planned in plan}
        self._by_series: dict[str | None, list[PlannedFile]] = defaultdict(list)
        for planned in plan:
            self._by_series[planned.placement.record["series_uid"]].append(planned)
        self._by_digest: dict[str, dict[bytes, PlannedFile]] = {}

    def find_by_path(self, previous: PreviousFile) -> PlannedFile | None:
        return self._by_path.get(os.path.abspath(previous.source_path))

    def find_by_content(self, path: Path, previous: PreviousFile) -> PlannedFile | None:
        if not path.is_file():
            return None
        if (planned_source := self.find_by_path(previous)) and is_copy_of_planned_file(path, planned_source):
            return planned_source
        # A series that was exported again, or is accessed by another path, has different file names.
        if previous.series_uid not in self._by_digest:
            self._by_digest[previous.series_uid] = {
                hash_planned_file(planned): planned for planned in self._by_series[previous.series_uid]
            }
        return self._by_digest[previous.series_uid].get(hashlib.sha256(path.read_bytes()).digest())


def _is_reusable_file(path: Path, planned: PlannedFile, previous_source: PlannedFile | None) -> bool:
    if planned.is_converted:
        return True  # `convert_item` compares the contents
    is_same_source = previous_source is not None and previous_source.file == planned.file
    return (
        path.is_symlink()
        or (is_same_source and _is_unmodified_dicom_copy(path, planned))
        or is_copy_of_planned_file(path, planned)
    )


def _is_unmodified_dicom_copy(path: Path, planned: PlannedFile) -> bool:
    """Return whether `path` is a DICOM copy with the size and modification time of its source.

    This saves a rerun from reading both files. No file is removed based on this check alone.
    """
    return bool(planned.placement.record.sop_instance_uids) and File(str(path)).version == planned.file.version


def _iter_symlink_chain(path: str) -> Iterator[Path]:
    """Yield each symlink that is followed to resolve `path`, and then the final file."""
    for _ in range(_MAX_SYMLINK_DEPTH):
        directory, name = os.path.split(path)
        chain_path = _resolve_path(directory) / name
        yield chain_path
        if not chain_path.is_symlink():
            return
        path = os.path.join(chain_path.parent, os.readlink(chain_path))


def _reject_symlinked_directory(directory: str, output_directory: Path) -> None:
    if _resolve_path(output_directory / directory) != _resolve_path(output_directory) / directory:
        raise _create_conflict_error(f"{output_directory / directory} is redirected by a link", "remove that link")


def _resolve_path(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _create_mismatch_error(path: Path) -> UsageError:
    return _create_conflict_error(
        f"{path} differs from its source, and may be the only copy of a scan", "move it away first"
    )


def _create_conflict_error(cause: str, remedy: str) -> UsageError:
    return UsageError(f"{cause}. Nothing was changed: choose another output directory, or {remedy}")
