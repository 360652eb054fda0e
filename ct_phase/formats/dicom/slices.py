"""Frames as slices along one axis: their positions, their acquisition order and their duplicates."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np

from ct_phase.findings import Finding
from ct_phase.formats.dicom.frames import Frame, is_real_uid
from ct_phase.formats.dicom.pixels import PixelReader, decode_frames

POSITION_TOLERANCE_MM = 0.02


class Slice(NamedTuple):
    """A frame and its position along the slice normal."""

    frame: Frame
    offset_mm: float  # along the normal
    position_index: int  # the rank of `offset_mm`; equal for slices at the same position


def rank_slices(frames: list[Frame], offsets_mm: np.ndarray) -> list[Slice]:
    """Return `frames` as slices, sorted by `offsets_mm`. Offsets within `POSITION_TOLERANCE_MM` get one rank."""
    order = np.argsort(offsets_mm, kind="stable")
    position_indices = np.cumsum(np.diff(offsets_mm[order], prepend=-np.inf) > POSITION_TOLERANCE_MM)
    return [
        Slice(frames[i], float(offsets_mm[i]), int(position_index))
        for i, position_index in zip(order, position_indices, strict=True)
    ]


def deduplicate_slices(slices: list[Slice], reader_class: type[PixelReader]) -> list[Slice]:
    """Remove duplicates from `slices`. If the UIDs are inconclusive, compare pixels decoded by `reader_class`."""
    position_counts = Counter(
        instance_key for instance_key, _ in {(_get_instance_key(s), s.position_index) for s in slices}
    )

    def are_same_instance(candidates: list[Slice]) -> bool:
        instance_key = _get_instance_key(candidates[0])
        is_uid_reliable = is_real_uid(candidates[0].frame.instance_uid) and position_counts[instance_key] == 1
        return is_uid_reliable and all(_get_instance_key(candidate) == instance_key for candidate in candidates)

    unique_slices = []
    for candidates in group_slices(slices, lambda s: (s.position_index, get_acquisition_sort_key(s))):
        unique_slices += (
            candidates[:1]
            if len(candidates) == 1 or are_same_instance(candidates)
            else _deduplicate_by_pixels(candidates, reader_class)
        )
    return unique_slices


def _get_instance_key(slice_: Slice) -> tuple[str, int]:
    return slice_.frame.instance_uid, slice_.frame.frame_index


def _deduplicate_by_pixels(candidates: list[Slice], reader_class: type[PixelReader]) -> list[Slice]:
    slices_by_checksum = {}
    for decoded in decode_frames([candidate.frame for candidate in candidates], reader_class, range(len(candidates))):
        if not isinstance(decoded, Finding):
            index, _, hu = decoded
            slices_by_checksum[zlib.crc32(hu.tobytes())] = candidates[index]
    return list(slices_by_checksum.values()) or candidates[:1]


def get_acquisition_sort_key(slice_: Slice) -> tuple[float, tuple[int, ...], int, int]:
    return (
        slice_.frame.acquisition_time_s or 0.0,
        slice_.frame.acquisition_key,
        slice_.frame.instance_number or 0,
        slice_.frame.frame_index,
    )


def sort_groups_by_acquisition(groups: list[list[Slice]]) -> list[list[Slice]]:
    """Sort `groups` by their first acquired slice."""
    return sorted(groups, key=lambda group: min(map(get_acquisition_sort_key, group)))


def has_repeated_positions(slices: list[Slice]) -> bool:
    return len({s.position_index for s in slices}) < len(slices)


def group_slices(slices: Iterable[Slice], key: Callable[[Slice], Hashable]) -> list[list[Slice]]:
    """Group `slices` by `key`, in order of first occurrence."""
    groups = defaultdict(list)
    for s in slices:
        groups[key(s)].append(s)
    return list(groups.values())
