"""The persistent state of one study. It contains records and instance UIDs, but no pixels and no patient tags."""

import json
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ct_phase.findings import ErrorCode
from ct_phase.records.matching import replace_item_key
from ct_phase.records.migrations import migrate_record
from ct_phase.records.record import Record
from ct_phase.service.instances import get_instance_key
from ct_phase.utils.atomic import write_atomically
from ct_phase.utils.hashing import compute_digest

# Errors that may be temporary, or caused by the service and not by the instance.
_TRANSIENT_CODES = {
    ErrorCode.CRASHED,
    ErrorCode.TIMED_OUT,
    ErrorCode.UNREACHABLE,
    ErrorCode.MODEL_FAILED,
    ErrorCode.INTERNAL_ERROR,
}


@dataclass(frozen=True)
class Volume:
    """A classified volume: its record and its instances."""

    record: Record
    files: frozenset[str]  # file names in the spool; the files may have expired
    references: tuple[tuple[str, str], ...] = ()  # the SOP class and instance UIDs, for the report

    @property
    def instance_keys(self) -> frozenset[str]:
        return frozenset(map(get_instance_key, self.files))

    @property
    def has_transient_failure(self) -> bool:
        return not _TRANSIENT_CODES.isdisjoint(self.record["codes"])


@dataclass(frozen=True)
class SeriesState:
    """The result of classifying `files` together."""

    files: frozenset[str]  # includes files that belong to no volume, such as repeated slices
    volumes: tuple[Volume, ...]
    routed_at_s: float | None = None  # time.time() value; None until the series is recorded and forwarded


@dataclass(frozen=True)
class StudyState:
    """The classified series of a study, and what has been forwarded and reported. Stored as JSON."""

    series: tuple[SeriesState, ...] = ()
    forwarded: Mapping[str, frozenset[str]] = field(default_factory=dict)  # the delivery keys of each file
    report_key: str | None = None  # a digest of the volumes in the last report

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Load the state from `path`, or return an empty state if the file does not exist."""
        if not path.exists():
            return cls()
        serialized = json.loads(path.read_bytes())
        forwarded = {name: frozenset(keys) for name, keys in serialized["forwarded"].items()}
        return cls(tuple(map(_load_series, serialized["series"])), forwarded, serialized["report_key"])

    def save_to_file(self, path: Path) -> None:
        text = json.dumps(self, default=lambda value: sorted(value) if isinstance(value, frozenset) else vars(value))
        write_atomically(path, text)

    def find_unclassified_files(self, present_files: Set[str], includes_failures: bool = False) -> set[str]:
        """Return the `present_files` that belong to no classified series.

        With `includes_failures`, also return the files of series that had a transient failure.
        """
        classified = (
            series.files
            for series in self.series
            if not (includes_failures and any(volume.has_transient_failure for volume in series.volumes))
        )
        return set(present_files).difference(*classified)


def merge_series(previous: StudyState, classified: Sequence[SeriesState]) -> StudyState:
    """Return a copy of `previous` in which the `classified` series replace the older results for their instances.

    Volumes whose files have expired are retained, so that `best` rules and the report still include them.
    """
    new_files = frozenset[str]().union(*(series.files for series in classified))
    new_instances = set(map(get_instance_key, new_files))
    remaining, replaced = [], []
    for series in previous.series:
        outdated = [v for v in series.volumes if v.files & new_files or v.instance_keys <= new_instances]
        replaced += outdated
        files = series.files.difference(new_files, *(volume.files for volume in outdated))
        if files:
            remaining.append(
                replace(series, files=files, volumes=tuple(v for v in series.volumes if v not in outdated))
            )

    used_ids = {volume.record["id"] for series in remaining for volume in series.volumes}
    for series in classified:
        remaining.append(replace(series, volumes=tuple(_assign_ids(series.volumes, replaced, used_ids))))
    return replace(previous, series=tuple(remaining))


def _assign_ids(volumes: Iterable[Volume], replaced: Sequence[Volume], used_ids: set[str]) -> Iterable[Volume]:
    """Yield `volumes` with unique ids, and add those ids to `used_ids`.

    A volume that extends one in `replaced` inherits its id, so that its new result row replaces the previous one.
    """
    for volume in volumes:
        instance_keys = volume.instance_keys
        previous_ids = (v.record["id"] for v in replaced if v.instance_keys <= instance_keys)
        volume_id = next(
            (candidate_id for candidate_id in previous_ids if candidate_id not in used_ids), volume.record["id"]
        )
        while volume_id in used_ids:
            volume_id = replace_item_key(volume_id, compute_digest(volume_id))
        used_ids.add(volume_id)
        yield replace(volume, record=volume.record.copy_with(id=volume_id))


def _load_series(serialized: dict) -> SeriesState:
    volumes = (
        Volume(migrate_record(volume["record"]), frozenset(volume["files"]), tuple(map(tuple, volume["references"])))
        for volume in serialized["volumes"]
    )
    return SeriesState(frozenset(serialized["files"]), tuple(volumes), serialized["routed_at_s"])
