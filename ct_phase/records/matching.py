"""Finds the current volume that a stored row refers to, for result files, corrections, `sort` and `review`.

This module does no I/O and has no policy: each caller selects the match keys and handles changed volumes.
"""

import operator
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import takewhile
from pathlib import PurePath
from typing import Any, NamedTuple, Self

from ct_phase.records.stamps import Stamp, hash_working_directory
from ct_phase.scans.scan import Origin, Rejection, Scan
from ct_phase.sources.entries import Item
from ct_phase.sources.registry import is_absolute_location, normalize_location


class MatchKey(Enum):
    """An attribute by which a stored row can be matched to a current volume."""

    ID = auto()  # the item key of the id
    CONTENT = auto()  # the checksum of the files, at any location
    SERIES = auto()  # the series UID
    LOCATION = auto()  # the source
    SCORES = auto()  # the file name and the exact scores; identifies a copy that has no checksum and no UID


@dataclass(frozen=True)
class VolumeIdentity:
    """The attributes that identify a volume. A field is None if its value is unknown."""

    id: str
    source: str | None = None
    stamp: Stamp | None = None
    study_uid: str | None = None
    series_uid: str | None = None
    series_number: int | None = None
    slice_count: int | None = None
    scores: Mapping[str, float] | None = None

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        """Build the identity from `row`, which has the key `id` and any other keys of a record."""
        optional_values = map(row.get, ("study_uid", "series_uid", "series_number", "n_slices", "scores"))
        return cls(row["id"], row.get("source"), Stamp.from_string(row.get("stamp")), *optional_values)

    @classmethod
    def from_origin(cls, origin: Origin, slice_count: int | None = None) -> Self:
        series_fields = origin.study_uid, origin.series_uid, origin.series_number
        return cls(origin.id, origin.source, None, *series_fields, slice_count)

    @classmethod
    def from_scan(cls, scan: Scan | Rejection) -> Self:
        return cls.from_origin(scan.origin, len(scan) if isinstance(scan, Scan) else None)

    @classmethod
    def from_item(cls, item: Item) -> Self:
        return cls(item.key, item.source, Stamp.from_item(item, record_count=0))

    @property
    def item_key(self) -> str:
        return get_item_key(self.id)

    @property
    def checksum(self) -> str | None:
        """The stamp's checksum, or else its content digest, which also depends on file times and on the release."""
        return self.stamp and (self.stamp.checksum or self.stamp.content_digest)

    @property
    def is_relative_to_other_directory(self) -> bool:
        """Whether `source` is relative to a working directory other than the current one."""
        return bool(
            self.stamp
            and self.source
            and not is_absolute_location(self.source)
            and self.stamp.working_directory_digest != hash_working_directory(self.source)
        )

    @cached_property
    def location(self) -> PurePath:
        """`source` as an absolute path. A source relative to another working directory gets a placeholder root."""
        if self.stamp and self.is_relative_to_other_directory:
            return PurePath(f"{os.sep}<{self.stamp.working_directory_digest}>", self.source or "")
        return PurePath(normalize_location(self.source) if self.source else "")

    def has_same_files(self, other: "VolumeIdentity") -> bool:
        """Return whether the files have equal names, sizes, times and checksum, and were read by the same release."""
        return bool(self.stamp and other.stamp and self.stamp.content_digest == other.stamp.content_digest)


class Match[Volume](NamedTuple):
    """A current volume, the key that matched it, and how it compares with the stored row."""

    volume: Volume
    key: MatchKey
    has_same_content: bool | None  # None if either identity has no checksum
    has_same_slice_count: bool | None  # None if either count is unknown


class _Candidate[Volume](NamedTuple):
    volume: Volume
    identity: VolumeIdentity


_KEY_FUNCTIONS: dict[MatchKey, Callable[[VolumeIdentity], Hashable]] = {
    MatchKey.ID: lambda identity: identity.item_key,
    MatchKey.CONTENT: lambda identity: identity.checksum,
    MatchKey.SERIES: lambda identity: identity.series_uid,
    MatchKey.LOCATION: lambda identity: identity.source and identity.location,
    MatchKey.SCORES: lambda identity: (
        (identity.location.name, identity.slice_count, *sorted(identity.scores.items())) if identity.scores else None
    ),
}


class VolumeMatcher[Volume]:
    """Matches stored identities against the `current` volumes, which `get_identity` converts to identities.

    The lookup table for each `MatchKey` is built on first use.
    """

    def __init__(
        self, current: Iterable[Volume], get_identity: Callable[[Any], VolumeIdentity] = VolumeIdentity.from_row
    ) -> None:
        self._current, self._get_identity = current, get_identity
        self._tables: dict[MatchKey, dict[Hashable, list[_Candidate[Volume]]]] = {}

    def find_candidates(self, previous: VolumeIdentity, keys: Sequence[MatchKey]) -> list[Volume]:
        """Return all volumes that match `previous` by the first of `keys` that has any match."""
        return next(
            (self._get_volumes(candidates) for key in keys if (candidates := self._query_table(previous, key))), []
        )

    def find_item(self, previous: VolumeIdentity, keys: Sequence[MatchKey]) -> list[Volume]:
        """Return the volumes of the series or file that `previous` belongs to; an empty list if that is ambiguous."""
        return self._get_volumes(self._find_item(previous, keys)[1])

    def find_match(self, previous: VolumeIdentity, keys: Sequence[MatchKey]) -> Match[Volume] | None:
        """Return the volume that `previous` refers to by the first of `keys` that has candidates; None if ambiguous."""
        key, candidates = self._find_item(previous, keys)
        if (candidate := _select_part(previous, candidates)) is None:
            return None
        current = candidate.identity
        checksums = [identity.stamp and identity.stamp.checksum for identity in (previous, current)]
        return Match(
            candidate.volume,
            key,
            has_same_content=_compare_known(*checksums),
            has_same_slice_count=_compare_known(previous.slice_count, current.slice_count),
        )

    def _find_item(
        self, previous: VolumeIdentity, keys: Sequence[MatchKey]
    ) -> tuple[MatchKey, list[_Candidate[Volume]]]:
        for key in keys:
            if candidates := self._query_table(previous, key):
                return key, _select_item(previous, candidates)
        return keys[-1], []

    def _query_table(self, previous: VolumeIdentity, key: MatchKey) -> list[_Candidate[Volume]]:
        if not (value := _KEY_FUNCTIONS[key](previous)):
            return []
        if key not in self._tables:
            self._tables[key] = defaultdict(list)
            for candidate in self._candidates:
                self._tables[key][_KEY_FUNCTIONS[key](candidate.identity)].append(candidate)
        return [
            candidate for candidate in self._tables[key].get(value, []) if _is_compatible(previous, candidate.identity)
        ]

    @cached_property
    def _candidates(self) -> list[_Candidate[Volume]]:
        return [_Candidate(volume, self._get_identity(volume)) for volume in self._current]

    @staticmethod
    def _get_volumes(candidates: list[_Candidate[Volume]]) -> list[Volume]:
        return [candidate.volume for candidate in candidates]


def get_item_key(volume_id: str) -> str:
    """Return the prefix of `volume_id` that is common to all volumes of one series or file."""
    return volume_id.partition("-")[0]


def replace_item_key(volume_id: str, item_key: str) -> str:
    """Return `volume_id` with its item key replaced by `item_key`. The part suffix is unchanged."""
    return item_key + volume_id.removeprefix(get_item_key(volume_id))


def find_scan(record: Mapping[str, Any], scans: Sequence[Scan | Rejection]) -> Scan | Rejection | None:
    """Return the volume of `record` among `scans`, or None. Its source may contain only a part of its series."""
    previous, matcher = VolumeIdentity.from_row(record), VolumeMatcher(scans, VolumeIdentity.from_scan)
    keys = (MatchKey.ID, MatchKey.SERIES, MatchKey.LOCATION)
    match = matcher.find_match(previous, keys)
    if match and (match.key is MatchKey.ID or match.has_same_slice_count is not False):
        return match.volume
    same_size_scans = [
        scan
        for scan in matcher.find_item(previous, keys)
        if isinstance(scan, Scan) and len(scan) == previous.slice_count
    ]
    return same_size_scans[0] if len(same_size_scans) == 1 else None


def _is_compatible(previous: VolumeIdentity, current: VolumeIdentity) -> bool:
    """Return whether the UIDs and series numbers agree. Unknown values pass: an unreadable file's row has no UIDs."""
    if previous.item_key == current.item_key:
        return True
    fields = ("study_uid", "series_uid", "series_number")
    return all(_compare_known(getattr(previous, name), getattr(current, name)) is not False for name in fields)


def _select_item[Volume](previous: VolumeIdentity, candidates: list[_Candidate[Volume]]) -> list[_Candidate[Volume]]:
    """Select one item among duplicates: by equal id, then by equal files, then by the most similar path."""
    rankings: list[Callable[[VolumeIdentity], int]] = [
        lambda current: current.item_key == previous.item_key,
        previous.has_same_files,
        lambda current: _count_common_trailing_parts(previous.location, current.location),
    ]
    for get_rank in rankings:
        if _count_items(candidates) == 1:
            break
        best_rank = max(get_rank(candidate.identity) for candidate in candidates)
        best_items = {identity.item_key for _, identity in candidates if get_rank(identity) == best_rank}
        candidates = [candidate for candidate in candidates if candidate.identity.item_key in best_items]
    return candidates if _count_items(candidates) == 1 else []


def _select_part[Volume](previous: VolumeIdentity, parts: list[_Candidate[Volume]]) -> _Candidate[Volume] | None:
    """Return the entry of `parts` that `previous` refers to, or None.

    Parts are renumbered when a series gains a pass, so the part number is used only if the part count is unchanged.
    """
    if same_id := [part for part in parts if part.identity.id == previous.id]:
        return same_id[0]
    same_scores = [
        part
        for part in parts
        if (part.identity.scores, part.identity.slice_count) == (previous.scores, previous.slice_count)
    ]
    if previous.scores and len(same_scores) == 1:
        return same_scores[0]
    if previous.stamp and previous.stamp.record_count not in (0, len(parts)):
        return None
    same_part = (part for part in parts if part.identity.id == replace_item_key(previous.id, part.identity.item_key))
    return parts[0] if len(parts) == 1 else next(same_part, None)


def _count_common_trailing_parts(first: PurePath, second: PurePath) -> int:
    return sum(takewhile(bool, map(operator.eq, reversed(first.parts), reversed(second.parts))))


def _count_items[Volume](candidates: list[_Candidate[Volume]]) -> int:
    return len({candidate.identity.item_key for candidate in candidates})


def _compare_known(first: object, second: object) -> bool | None:
    return None if first in (None, "") or second in (None, "") else first == second
