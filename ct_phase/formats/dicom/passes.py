"""Splits the parallel slices of one series into the scanner's passes over the patient.

Phases often share a series, and one volume often spans several acquisition numbers, so no tag identifies a pass. Slices
belong to one pass unless they revisit a z range. A pass that continues after a pause is still one volume, but gets a
review reason, because the contrast phase has advanced.
"""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from ct_phase.findings import Finding, ReviewCode, WarningCode
from ct_phase.formats.dicom.frames import Frame
from ct_phase.formats.dicom.pixels import PixelReader
from ct_phase.formats.dicom.slices import (
    Slice,
    deduplicate_slices,
    get_acquisition_sort_key,
    group_slices,
    rank_slices,
    sort_groups_by_acquisition,
)
from ct_phase.formats.dicom.sweeps import (
    MAX_OVERLAP_SLICES,
    MIN_SWEEP_SLICES,
    SliceGroups,
    can_extend_range,
    split_continuous_acquisition,
)
from ct_phase.formats.dicom.times import compute_longest_pause_s
from ct_phase.scans.validation import MIN_COVERAGE_MM, MIN_SLICES

MIN_MONITORING_REPEATS = 3  # the number of scans of one level that indicates bolus monitoring
MIN_PAUSE_S = 20.0  # longer than a table move or a breath, and long enough for arterial to become venous


class Pass(NamedTuple):
    """The slices of one volume, and the findings that apply to it alone."""

    slices: list[Slice]  # sorted by position
    findings: list[Finding]


class SeriesPasses(NamedTuple):
    """The passes and the bolus monitoring slices of one series."""

    volumes: list[Pass]  # in acquisition order
    monitoring_slices: list[Slice]
    findings: list[Finding]  # common to all volumes


def split_passes(frames: list[Frame], offsets_mm: np.ndarray, reader_class: type[PixelReader]) -> SeriesPasses:
    """Group parallel `frames` into passes, without duplicates.

    `offsets_mm` holds each frame's position along the slice normal. `reader_class` decodes possible duplicates.
    """
    findings = []
    slices = deduplicate_slices(rank_slices(frames, offsets_mm), reader_class)
    if duplicate_count := len(frames) - len(slices):
        findings.append(Finding(WarningCode.DUPLICATE_SLICES, f"ignored {duplicate_count} duplicate copies of slices"))
    if _is_monitoring(slices):
        return SeriesPasses([], slices, findings)

    stack_results = [_split_stack_into_passes(stack) for stack in _group_by_stack_id(slices)]
    candidate_volumes = [volume for passes, _ in stack_results for volume in passes.groups]
    monitoring = [s for _, stack_monitoring in stack_results for s in stack_monitoring]
    if any(passes.is_ambiguous for passes, _ in stack_results):
        text = "the series revisits positions, and its tags do not say which slices belong together"
        findings.append(Finding(ReviewCode.MIXED_PASSES, text))

    long_volumes = [volume for volume in candidate_volumes if len(volume) > MAX_OVERLAP_SLICES]
    selected_volumes = long_volumes or sorted(candidate_volumes, key=len, reverse=True)[:1]
    volumes = list(map(_select_first_slice_per_position, selected_volumes))
    findings += _iter_ignored_slice_findings(list(chain(*candidate_volumes)), volumes)
    return SeriesPasses([Pass(volume, list(_iter_pause_findings(volume))) for volume in volumes], monitoring, findings)


def _split_stack_into_passes(slices: list[Slice]) -> tuple[SliceGroups, list[Slice]]:
    """Return the passes of one stack, and its bolus monitoring slices."""
    volumes: list[list[Slice]] = []
    monitoring, is_ambiguous = [], False
    for segment in _split_at_pauses(slices):
        segment_monitoring, remaining_slices = _split_off_monitoring(segment)
        monitoring += segment_monitoring
        if remaining_slices:
            passes = split_continuous_acquisition(remaining_slices)
            volumes = _merge_across_pause(volumes, passes.groups)
            is_ambiguous |= passes.is_ambiguous
    return SliceGroups(volumes, is_ambiguous), monitoring


def _is_monitoring(slices: list[Slice]) -> bool:
    """Return whether `slices` repeatedly cover a z range that is too short to classify."""
    position_count = len({s.position_index for s in slices})
    length_mm = float(np.ptp([s.offset_mm for s in slices]))
    if position_count < MIN_SLICES:
        return len(slices) >= 2 * position_count
    return length_mm < MIN_COVERAGE_MM and len(slices) >= MIN_MONITORING_REPEATS * position_count


def _split_off_monitoring(slices: list[Slice]) -> tuple[list[Slice], list[Slice]]:
    """Return the leading bolus monitoring slices, and the remaining slices.

    The scan follows the monitoring within seconds, sometimes in the same series.
    """
    if _is_monitoring(slices):
        return slices, []
    ordered_slices, seen_positions, end_index = sorted(slices, key=get_acquisition_sort_key), set(), 0
    for count, s in enumerate(ordered_slices, 1):
        if s.position_index in seen_positions:
            end_index = count
        elif end_index:
            break
        seen_positions.add(s.position_index)
    leading_slices, remaining_slices = ordered_slices[:end_index], ordered_slices[end_index:]
    # A cine scan also repeats its first positions, but it repeats all the others too.
    if (
        leading_slices
        and remaining_slices
        and _is_monitoring(leading_slices)
        and _compute_slices_per_position(leading_slices)
        >= max(MIN_MONITORING_REPEATS, 2 * _compute_slices_per_position(remaining_slices))
    ):
        return leading_slices, remaining_slices
    return [], slices


def _compute_slices_per_position(slices: list[Slice]) -> float:
    return len(slices) / len({s.position_index for s in slices})


def _group_by_stack_id(slices: list[Slice]) -> list[list[Slice]]:
    """Group `slices` by StackID (PS3.3 C.7.6.16.2.2.4), unless the scanner assigns a new id every few slices."""
    stacks = sort_groups_by_acquisition(group_slices(slices, lambda s: s.frame.stack_id))
    return stacks if _are_mostly_long(stacks, MIN_SWEEP_SLICES) else [slices]


def _split_at_pauses(slices: list[Slice]) -> list[list[Slice]]:
    """Split `slices` at pauses of at least `MIN_PAUSE_S`, unless a time is missing or the segments are too short."""
    if any(s.frame.acquisition_time_s is None for s in slices):
        return [slices]
    ordered_slices = sorted(slices, key=get_acquisition_sort_key)
    segments = [ordered_slices[:1]]
    for previous, current in pairwise(ordered_slices):
        if get_acquisition_sort_key(current)[0] - get_acquisition_sort_key(previous)[0] >= MIN_PAUSE_S:
            segments.append([])
        segments[-1].append(current)
    return segments if _are_mostly_long(segments, MAX_OVERLAP_SLICES + 1) else [slices]


def _merge_across_pause(previous_passes: list[list[Slice]], next_passes: list[list[Slice]]) -> list[list[Slice]]:
    """Concatenate both lists of passes, and merge the two at the pause if one continues where the other stopped."""
    if previous_passes and min(len(previous_passes[-1]), len(next_passes[0])) > MAX_OVERLAP_SLICES:
        previous_positions, next_positions = (
            [s.position_index for s in volume] for volume in (previous_passes[-1], next_passes[0])
        )
        if can_extend_range(next_positions, min(previous_positions), max(previous_positions)) and can_extend_range(
            previous_positions, min(next_positions), max(next_positions)
        ):
            return [*previous_passes[:-1], previous_passes[-1] + next_passes[0], *next_passes[1:]]
    return previous_passes + next_passes


def _iter_pause_findings(volume: list[Slice]) -> Iterator[Finding]:
    if (pause_s := compute_longest_pause_s([s.frame for s in volume])) >= MIN_PAUSE_S:
        text = f"it was scanned in parts with a pause of {pause_s:.0f} s, so they may be in different phases"
        yield Finding(ReviewCode.SPANS_PAUSE, text)


def _iter_ignored_slice_findings(slices: list[Slice], volumes: list[list[Slice]]) -> Iterator[Finding]:
    extents = [(volume[0].position_index, volume[-1].position_index) for volume in volumes]
    stray_count = sum(not any(low <= s.position_index <= high for low, high in extents) for s in slices)
    if repeated_count := len(slices) - sum(map(len, volumes)) - stray_count:
        yield Finding(WarningCode.REPEATED_POSITIONS, f"ignored {repeated_count} slices at repeated positions")
    if stray_count:
        yield Finding(WarningCode.STRAY_SLICES, f"ignored {stray_count} slices that were scanned apart from the rest")


def _are_mostly_long(groups: list[list[Slice]], min_slice_count: int) -> bool:
    return sum(len(group) for group in groups if len(group) >= min_slice_count) > sum(map(len, groups)) / 2


def _select_first_slice_per_position(volume: list[Slice]) -> list[Slice]:
    return sorted(
        (position_slices[0] for position_slices in group_slices(volume, lambda s: s.position_index)),
        key=lambda s: s.position_index,
    )
