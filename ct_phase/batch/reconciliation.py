"""Reduces a result file to one current row per volume, and moves user columns from outdated rows to their matches.

A row is dropped only on evidence that its volume has changed or is deleted. A run has no evidence about paths that it
was not given, about a disk that is not mounted, or about a series that a server has merely not listed.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from ct_phase.batch.cache import has_source
from ct_phase.findings import ErrorCode
from ct_phase.records.matching import MatchKey, VolumeIdentity, VolumeMatcher
from ct_phase.records.record import ERROR, Record
from ct_phase.results.serializers import ResultRow
from ct_phase.sources.registry import find_source, normalize_location

logger = logging.getLogger(__name__)

_OUTAGE_CODES = {ErrorCode.UNREACHABLE, ErrorCode.INCOMPLETE_LISTING}
_DUPLICATE_KEYS = (MatchKey.CONTENT, MatchKey.SERIES, MatchKey.SCORES)
_CHANGED_VOLUME_KEYS = (MatchKey.ID, MatchKey.SERIES, MatchKey.LOCATION, MatchKey.SCORES)


class Reconciliation(NamedTuple):
    """The result of `reconcile_rows`."""

    rows: list[ResultRow]
    unmatched_rows: list[ResultRow]  # outdated rows whose user columns cannot be merged into a current row
    unlisted_count: int = 0  # rows of series that a server has neither listed nor reported as deleted


def reconcile_rows(
    rows: list[ResultRow], current_ids: set[str], paths: Sequence[str], is_filtered: bool
) -> Reconciliation:
    """Reconcile all `rows` of a result file with `current_ids`, the volumes that a run found under `paths`.

    If several rows have the same id, the last one is used. If `is_filtered`, a series that is missing from the listing
    is not treated as deleted.
    """
    retained = {row.record["id"]: row for row in rows}
    if len(rows) == len(current_ids):
        return Reconciliation(rows, [])

    current = [row.record for row in retained.values() if row.record["id"] in current_ids]
    export = _Export(current, paths, [row.record for row in rows], is_filtered)
    outdated = [row for row in rows if row is not retained[row.record["id"]]]
    previous = [row for row in retained.values() if row.record["id"] not in current_ids]
    outdated += [retained.pop(row.record["id"]) for row in previous if export.is_outdated(row.record)]

    unmatched = []
    for row, match in zip(outdated, export.match_outdated([row.record for row in outdated]), strict=True):
        target = retained[match["id"]] if match else None
        if target and all(
            target.user_columns.get(column, value) == value for column, value in row.user_columns.items()
        ):
            retained[target.record["id"]] = ResultRow(target.record, target.user_columns | row.user_columns)
        elif row.user_columns:
            unmatched.append(row)
    if missing_count := sum(row.record["id"] in retained and _is_missing(row.record) for row in previous):
        logger.warning(
            "Kept %s previous row(s) whose files cannot be found, in case their disk is not mounted. "
            "If an empty directory remains of deleted scans, remove it and run again",
            f"{missing_count:,}",
        )
    return Reconciliation(list(retained.values()), unmatched, export.unlisted_count)


class _Export:
    """The `current` records that a run found under its `paths`."""

    def __init__(
        self, current: list[Record], paths: Sequence[str], all_records: list[Record], is_filtered: bool
    ) -> None:
        self.unlisted_count = 0
        self._is_filtered = is_filtered
        self._matcher = VolumeMatcher(current)
        self._locations = set(map(_get_location, current))
        self._unreachable = {_get_location(record) for record in current if _is_outage(record)}
        self._unreachable_parents = {location.parent for location in self._unreachable}
        # A path without a single item is more likely an empty mount point than an export that was deleted.
        used_directories = {directory for location in self._locations for directory in _get_path_and_parents(location)}
        self._roots = used_directories & {PurePath(normalize_location(path)) for path in paths}
        self._real_roots = {PurePath(os.path.realpath(root)) for root in self._roots}
        self._moves = self._find_moves(all_records)

    def is_outdated(self, record: Record) -> bool:
        """Return whether the run shows that `record`, which it did not produce, is outdated."""
        previous = self._get_moved_identity(record)
        location = previous.location
        if any(record["status"] == ERROR or not _is_outage(other) for other in self._find_versions(previous)):
            return True
        if not has_source(record):
            is_failed_path = record["status"] == ERROR and not previous.is_relative_to_other_directory
            if is_failed_path or self._matcher.find_candidates(previous, _DUPLICATE_KEYS):
                return True
        if location in self._unreachable_parents or self._unreachable & _get_path_and_parents(location):
            return record["status"] == ERROR and location in self._unreachable
        if not (source := find_source(record["source"])).has_local_files:
            is_audited = any(map(location.is_relative_to, self._roots))
            return is_audited and self._is_deleted_from_server(record)
        real_location = PurePath(os.path.realpath(location))
        roots = self._roots & _get_path_and_parents(location)
        real_roots = self._real_roots & _get_path_and_parents(real_location)
        return bool(roots or real_roots) and source.is_location_deleted(str(location))

    def match_outdated(self, outdated: Sequence[Record]) -> list[Record | None]:
        """Return the current record for each of `outdated`, or None.

        A volume that has only moved matches its previous row, not the row of the volume whose location it took.
        """
        identities = list(map(self._get_moved_identity, outdated))
        moved = [self._matcher.find_match(identity, [MatchKey.CONTENT]) for identity in identities]
        moved_ids = {match.volume["id"] for match in moved if match}
        matches: list[Record | None] = []
        for identity, match in zip(identities, moved, strict=True):
            changed = None if match else self._matcher.find_match(identity, _CHANGED_VOLUME_KEYS)
            match = changed if changed and changed.volume["id"] not in moved_ids else match
            matches.append(match.volume if match else None)
        return matches

    def _find_versions(self, previous: VolumeIdentity) -> list[Record]:
        """Return the current rows of the same item, or of the same series with more or fewer files."""
        if same_item := self._matcher.find_candidates(previous, [MatchKey.ID]):
            return same_item
        if not previous.series_uid:
            neighbors = self._matcher.find_candidates(previous, [MatchKey.LOCATION])
            return [
                record
                for record in neighbors
                if record["series_number"] is not None and record["series_number"] == previous.series_number
            ]
        # The source of a series is the directory that holds all its files, which may lie above the paths.
        return [
            record
            for record in self._matcher.find_candidates(previous, [MatchKey.SERIES])
            if previous.location.is_relative_to(other := _get_location(record))
            or other.is_relative_to(previous.location)
        ]

    def _is_deleted_from_server(self, record: Record) -> bool:
        if record["status"] == ERROR and _get_location(record) in self._roots:  # a listing that has now succeeded
            return True
        if self._is_filtered:
            return False
        is_deleted = find_source(record["source"]).is_location_deleted(record["source"])
        self.unlisted_count += not is_deleted
        return is_deleted

    def _get_moved_identity(self, record: Record) -> VolumeIdentity:
        """Return the identity of `record`, with the new source if its directory has moved."""
        identity = VolumeIdentity.from_row(record)
        location = identity.location
        previous_root = next((path for path in (location, *location.parents) if path in self._moves), None)
        if previous_root is None or has_source(record):
            return identity
        return VolumeIdentity.from_row(
            record | {"source": str(self._moves[previous_root] / location.relative_to(previous_root))}
        )

    def _find_moves(self, records: list[Record]) -> dict[PurePath, PurePath]:
        """Map previous directories to the run's paths, where a missing volume reappears at the same relative path."""
        moves: dict[PurePath, PurePath] = {}
        for record in records:
            previous = VolumeIdentity.from_row(record)
            previous_location = previous.location
            if (
                previous_location in self._locations
                or moves.keys() & _get_path_and_parents(previous_location)
                or has_source(record)
            ):
                continue
            for current_location in map(_get_location, self._matcher.find_candidates(previous, _DUPLICATE_KEYS)):
                for root in self._roots & _get_path_and_parents(current_location):
                    relative_parts = current_location.relative_to(root).parts
                    root_parts = previous_location.parts[: len(previous_location.parts) - len(relative_parts)]
                    if (*root_parts, *relative_parts) == previous_location.parts:
                        moves[PurePath(*root_parts)] = root
        return moves


def _is_outage(record: Record) -> bool:
    return not _OUTAGE_CODES.isdisjoint(record["codes"])


def _is_missing(record: Record) -> bool:
    source = find_source(record["source"])
    return not has_source(record) or (source.has_local_files and not source.is_location_deleted(record["source"]))


def _get_location(record: Record) -> PurePath:
    return VolumeIdentity.from_row(record).location


def _get_path_and_parents(location: PurePath) -> set[PurePath]:
    return {location, *location.parents}
