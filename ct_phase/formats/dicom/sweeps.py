"""Splits a continuous acquisition into passes, by acquisition number and by the direction of table movement."""

from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from ct_phase.formats.dicom.slices import (
    Slice,
    get_acquisition_sort_key,
    group_slices,
    has_repeated_positions,
    sort_groups_by_acquisition,
)

MIN_SWEEP_SLICES = 5  # a shorter run of slices may be in order by chance
MAX_OVERLAP_SLICES = 2  # the allowed overlap between consecutive acquisitions of one volume


class SliceGroups(NamedTuple):
    """Groups of slices that each cover a position once. `is_ambiguous` is true if the grouping is a guess."""

    groups: list[list[Slice]]
    is_ambiguous: bool = False


def split_continuous_acquisition(slices: list[Slice]) -> SliceGroups:
    """Split `slices`, which were acquired without a pause, into passes."""
    acquisitions = [
        _split_acquisition_into_blocks(group)
        for group in sort_groups_by_acquisition(group_slices(slices, lambda s: s.frame.acquisition_key))
    ]
    blocks = [block for acquisition in acquisitions for block in acquisition.groups]
    # With step-and-shoot scans or meaningless acquisition numbers, only the table direction separates the passes.
    if np.median([len(block) for block in blocks]) < MIN_SWEEP_SLICES:
        if _are_sweeps(sweeps := _split_into_sweeps(sorted(slices, key=get_acquisition_sort_key))):
            blocks = sweeps
        elif not has_repeated_positions(slices):
            blocks = [slices]
    return SliceGroups(_join_blocks(blocks), is_ambiguous=any(acquisition.is_ambiguous for acquisition in acquisitions))


def _split_acquisition_into_blocks(slices: list[Slice]) -> SliceGroups:
    """Split the `slices` of one acquisition number into blocks that each cover a position once."""
    ordered_slices = sorted(slices, key=get_acquisition_sort_key)
    is_order_known = len(set(map(get_acquisition_sort_key, slices))) == len(slices)
    if is_order_known and _are_sweeps(sweeps := _split_into_sweeps(ordered_slices)):
        return SliceGroups(sweeps)
    position_groups = group_slices(ordered_slices, lambda s: s.position_index)
    if sum(len(position_group) > 1 for position_group in position_groups) <= MAX_OVERLAP_SLICES < len(position_groups):
        return SliceGroups([ordered_slices])
    for key in (lambda s: s.frame.acquisition_time_s, lambda s: s.frame.file.directory, lambda s: s.frame.file):
        groups = group_slices(ordered_slices, key)
        if min(map(len, groups)) >= MIN_SWEEP_SLICES and not any(map(has_repeated_positions, groups)):
            return SliceGroups(groups)

    # Fall back to the acquisition order of the slices at each position.
    has_distinct_times = all(
        len({s.frame.acquisition_time_s for s in position_group}) == len(position_group)
        for position_group in position_groups
    )
    position_change_count = sum(a.position_index != b.position_index for a, b in pairwise(ordered_slices))
    is_ordered_by_position = is_order_known and position_change_count < len(position_groups)
    repetitions = [
        [position_group[repetition] for position_group in position_groups if repetition < len(position_group)]
        for repetition in range(max(map(len, position_groups)))
    ]
    return SliceGroups(
        repetitions, is_ambiguous=has_repeated_positions(slices) and not (has_distinct_times or is_ordered_by_position)
    )


def _split_into_sweeps(ordered_slices: list[Slice]) -> list[list[Slice]]:
    """Split `ordered_slices` into sweeps: runs in which the table moves in one direction."""
    sweeps = [ordered_slices[:1]]
    for previous, current in pairwise(ordered_slices):
        direction = previous.position_index - sweeps[-1][0].position_index
        step = current.position_index - previous.position_index
        if step == 0 or direction * step < 0:
            sweeps.append([])
        sweeps[-1].append(current)
    return sweeps


def _are_sweeps(runs: list[list[Slice]]) -> bool:
    """Return whether `runs` are long and evenly spaced, which is unlikely with shuffled instance numbers."""
    steps = [np.abs(np.diff([s.offset_mm for s in run])) for run in runs if len(run) >= MIN_SWEEP_SLICES]
    stray_count = sum(len(run) for run in runs if len(run) < MIN_SWEEP_SLICES)
    is_evenly_spaced = [np.isclose(step, np.median(step), rtol=0.2).mean() > 0.7 for step in steps]
    return bool(steps) and stray_count <= MAX_OVERLAP_SLICES and all(is_evenly_spaced)


def _join_blocks(blocks: list[list[Slice]]) -> list[list[Slice]]:
    """Add each block to a volume that it extends, or begin a new volume with it."""
    volumes: list[list[Slice]] = []
    extents: list[tuple[int, int]] = []
    for block in blocks:
        position_indices = [s.position_index for s in block]
        # Cine scans repeat one z range and then advance, so a short block extends the first volume that it can.
        candidates = range(len(volumes)) if len(block) < MIN_SWEEP_SLICES else range(len(volumes))[-1:]
        extendable_indices = (i for i in candidates if can_extend_range(position_indices, *extents[i]))
        if (index := next(extendable_indices, None)) is None:
            volumes.append(list(block))
            extents.append((min(position_indices), max(position_indices)))
        else:
            volumes[index] += block
            extents[index] = min(chain(extents[index], position_indices)), max(chain(extents[index], position_indices))
    return volumes


def can_extend_range(position_indices: list[int], min_index: int, max_index: int) -> bool:
    """Return whether `position_indices` overlap the inclusive index range little enough to continue its volume."""
    overlap_count = sum(min_index <= position_index <= max_index for position_index in position_indices)
    return overlap_count <= MAX_OVERLAP_SLICES and overlap_count < len(position_indices) / 2
