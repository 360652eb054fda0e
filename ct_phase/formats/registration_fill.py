"""Converts to air the 0 HU that registration tools write outside the source image.

An incomplete copy also contains zeros. It is told apart by where they start, and is left to `ZeroFillCheck`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ct_phase.findings import Finding, WarningCode
from ct_phase.formats.borders import get_sides, select_border_runs
from ct_phase.formats.zero_fill import ZERO_FILLED, ZeroFillCheck
from ct_phase.scans.scan import AIR_HU

REGISTRATION_FILL = Finding(
    WarningCode.REGISTRATION_FILL,
    "its edges or end slices are filled with 0 HU, as after a registration; the fill was taken to be air",
)

_FILL_TOLERANCE_HU = 0.5  # rescaled integers may not represent 0 exactly
_MIN_RUN_PIXELS = 16  # tissue at the border is not 0 HU in this many consecutive pixels
_SURVEY_PLANE_COUNT = 9
_MAX_AIR_HU, _MIN_AIR_FRACTION = -800, 0.05  # masks, subtractions and images that are not in HU have less air
_MAX_UNCONFIRMED_END_FRACTION = 0.15  # of the planes, if zeros at one end are the only sign of resampling
_TAIL_TOLERANCE = 1 / 8  # fraction of a plane; a deformable registration makes the fill uneven
_CORNER_TOLERANCE = 1 / 50  # fraction of a plane
_EDGE_TOLERANCE_PIXELS = 2


class StoredPlane(NamedTuple):
    """One decoded plane. Both arrays have the shape (rows, columns)."""

    plane_index: int
    stored_values: np.ndarray
    hu: np.ndarray


class _PlaneSummary(NamedTuple):
    has_fill: bool
    source_pixel_count: int  # the pixels that are not fill
    air_pixel_count: int
    tail_fraction: float  # as returned by `_measure_tail_fraction`
    ends_mid_row: bool


@dataclass(frozen=True)
class _Survey:
    source_range: range  # the plane indices between the completely filled end planes
    tail_fractions: dict[int, float]  # by plane index; includes both ends of `source_range`
    is_truncated: bool

    def is_fill_plausible(self, plane: StoredPlane) -> bool:
        """Return whether the zeros in `plane` continue those of the surveyed planes on either side."""
        index = plane.plane_index
        if index not in self.source_range[1:-1]:
            return True
        if _is_fill_value(plane.hu).all():
            return False
        # The source image is convex, so a plane has no longer tail than both a preceding and a following plane.
        previous_index = max(other for other in self.tail_fractions if other < index)
        next_index = min(other for other in self.tail_fractions if other > index)
        max_tail_fraction = max(self.tail_fractions[previous_index], self.tail_fractions[next_index])
        return _measure_tail_fraction(plane.stored_values) <= max_tail_fraction + _TAIL_TOLERANCE


class FillFilter:
    """Converts the registration fill of one volume to air, and reports any other zero-filled region.

    `read_planes` takes ascending indices. It is called only after a plane with 0 HU along its border was seen.
    `is_in_file_order` states that the planes are stored by ascending index, so that plane 0 is written first.
    """

    def __init__(
        self,
        read_planes: Callable[[Sequence[int]], Iterable[StoredPlane | Finding]],
        plane_count: int,
        is_axial: bool,
        is_in_file_order: bool,
    ) -> None:
        self._read_planes, self._plane_count = read_planes, plane_count
        self._is_axial, self._is_in_file_order = is_axial, is_in_file_order

    def filter_planes(self, planes: Iterable[StoredPlane | Finding]) -> Iterator[tuple[int, np.ndarray] | Finding]:
        """Yield `(index, hu)` for each plane in `planes`, and its findings. The findings about zeros come last."""
        zero_fill_check = ZeroFillCheck(self._is_axial)
        findings: dict[Finding, None] = {}
        for plane in planes:
            if isinstance(plane, Finding):
                yield plane
                continue
            index, stored_values, hu = plane
            if _has_fill_on_border(hu) and (survey := self._survey):
                if not survey.is_truncated and survey.is_fill_plausible(plane):
                    findings[REGISTRATION_FILL] = None
                    yield index, np.where(select_border_runs(_is_fill_value(hu)), np.float32(AIR_HU), hu)
                    continue
                findings[ZERO_FILLED] = None
            zero_fill_check.inspect_plane(stored_values, hu)
            yield index, hu
        yield from findings | dict.fromkeys(zero_fill_check.iter_findings())

    @cached_property
    def _survey(self) -> _Survey | None:
        """The extent of the fill, or None if the volume has too little air to be CT in HU."""
        indices = np.unique(np.linspace(0, self._plane_count - 1, _SURVEY_PLANE_COUNT).round().astype(int)).tolist()
        summaries = self._summarize_planes(indices)
        source_pixel_count = sum(summary.source_pixel_count for summary in summaries.values())
        if sum(summary.air_pixel_count for summary in summaries.values()) <= _MIN_AIR_FRACTION * source_pixel_count:
            return None
        first, last = _find_source_ends(summaries)
        previous_index = max((index for index in summaries if index < first), default=first)
        next_index = min((index for index in summaries if index > last), default=last)
        # The planes next to each end are included for `_is_truncated`.
        end_indices = {*range(previous_index + 1, first + 2), *range(last - 1, next_index)}
        summaries |= self._summarize_planes(sorted(end_indices.intersection(range(self._plane_count))))
        first, last = _find_source_ends(summaries)
        return _Survey(
            source_range=range(first, last + 1),
            tail_fractions={index: summary.tail_fraction for index, summary in summaries.items()},
            is_truncated=self._is_truncated(summaries, first, last),
        )

    def _summarize_planes(self, indices: Sequence[int]) -> dict[int, _PlaneSummary]:
        planes = (plane for plane in self._read_planes(indices) if isinstance(plane, StoredPlane))
        return {plane.plane_index: _summarize_plane(plane) for plane in planes}

    def _is_truncated(self, summaries: dict[int, _PlaneSummary], first: int, last: int) -> bool:
        """Return whether an incomplete copy explains the zeros beyond the source planes `first` to `last`."""
        middle = summaries[min(summaries, key=lambda index: abs(2 * index - first - last))]
        # Each end has its source plane, and its outermost plane.
        ends = [(last, max(summaries))] + ([] if self._is_in_file_order else [(first, min(summaries))])
        is_resampled = (first > min(summaries) and last < max(summaries)) or any(
            summary.has_fill for index, summary in summaries.items() if first < index < last
        )
        for source_index, outer_index in ends:
            end = summaries[source_index]
            inner = summaries.get(source_index - 1 if source_index == last else source_index + 1, middle)
            # At a corner of a rotated image the last row is short too, but adjacent planes end at about the same row.
            is_corner = is_resampled and end.tail_fraction <= inner.tail_fraction + _CORNER_TOLERANCE
            if end.ends_mid_row and not (middle.ends_mid_row or is_corner):
                return True
            if not is_resampled and summaries[outer_index].tail_fraction == 1:
                # A translation along the plane axis alone fills whole planes, and seldom many.
                blank_plane_count = abs(outer_index - source_index)
                if end.has_fill or blank_plane_count > _MAX_UNCONFIRMED_END_FRACTION * self._plane_count:
                    return True
        return False


def _is_fill_value(hu: np.ndarray) -> np.ndarray:
    return (hu > -_FILL_TOLERANCE_HU) & (hu < _FILL_TOLERANCE_HU)


def _has_fill_on_border(hu: np.ndarray) -> bool:
    """Return whether the border of `hu` has `_MIN_RUN_PIXELS` consecutive pixels of 0 HU."""
    if hu.dtype.kind in "ub":  # cannot represent air
        return False
    return b"\1" * _MIN_RUN_PIXELS in _is_fill_value(np.concatenate(get_sides(hu))).tobytes()


def _find_source_ends(summaries: dict[int, _PlaneSummary]) -> tuple[int, int]:
    """Return the indices of the first and the last plane in `summaries` that is not completely filled."""
    indices = [index for index, summary in summaries.items() if summary.source_pixel_count]
    return min(indices), max(indices)


def _summarize_plane(plane: StoredPlane) -> _PlaneSummary:
    return _PlaneSummary(
        has_fill=_has_fill_on_border(plane.hu),
        source_pixel_count=int(np.count_nonzero(~_is_fill_value(plane.hu))),
        air_pixel_count=int(np.count_nonzero(plane.hu < _MAX_AIR_HU)),
        tail_fraction=_measure_tail_fraction(plane.stored_values),
        ends_mid_row=bool(_is_fill_value(plane.hu[-1, -1])) and _has_short_last_row(plane.stored_values),
    )


def _measure_tail_fraction(stored_values: np.ndarray) -> float:
    """Return the fraction of the rows of `stored_values` that follow its last nonzero row."""
    is_nonzero_row = stored_values.any(axis=1)
    return float(is_nonzero_row[::-1].argmax() / len(is_nonzero_row)) if is_nonzero_row.any() else 1.0


def _has_short_last_row(stored_values: np.ndarray) -> bool:
    """Return whether the last nonzero row is shorter than two equally long rows before it.

    A copy stops at an arbitrary byte, whereas the edge of a resampled image has a constant slope.
    """
    last_rows = stored_values[np.flatnonzero(stored_values.any(axis=1))[-3:]]
    if len(last_rows) < 3:
        return bool(len(last_rows))
    first_length, second_length, last_length = (np.flatnonzero(row)[-1] for row in last_rows)
    return bool(abs(first_length - second_length) <= _EDGE_TOLERANCE_PIXELS < (second_length - last_length) / 2)
