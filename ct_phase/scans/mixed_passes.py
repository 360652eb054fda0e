"""Detects two passes in one array from its pixels. Converters produce such arrays from series that mix phases."""

from collections.abc import Iterator, Mapping
from itertools import chain

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ct_phase.findings import Finding, ReviewCode
from ct_phase.scans.scan import AIR_HU, Scan
from ct_phase.scans.validation import MIN_SLICES

_STACKED_FINDING = Finding(
    ReviewCode.MIXED_PASSES, "it shows the same stretch of the body twice, as if two scans were stacked"
)
_INTERLEAVED_FINDING = Finding(ReviewCode.MIXED_PASSES, "its slices alternate, as if two scans were interleaved")

_OUTLINE_HU = (-200, 30)  # separates air, fat and all other tissue, independently of the phase
_MAX_DIFFERENCE_RATIO = 0.8  # a difference is clearly smaller than another if their ratio is below this

# Stacked passes are detected in a survey: slices sampled evenly from the first to the last.
_SURVEY_SLICE_COUNT = 32
_NEAR_DISTANCE = 3  # in survey slices
_MAX_REPEATED_FRACTION = 0.2  # single passes are below 0.1, and stacked passes are above 0.3

# Interleaved passes are detected in runs of consecutive slices.
_RUN_COUNT, _RUN_SLICE_COUNT = 4, 21  # the shorter pass can overlap any part of the longer one
_PERIODS = (2, 3, 4)
# Vertebrae and discs also alternate, but do not stay synchronized with the slices for this many cycles.
_MIN_CYCLES, _MAX_CYCLES = 5, 7
_TISSUE_HU = (0, 400)
# Keyed by the percentile of a slice's soft tissue values.
_MAX_ALTERNATION_HU = {50: 3, 75: 4, 90: 12}


def select_sample_indices(scan: Scan) -> set[int]:
    """Return the indices of the slices for which `detect_mixed_passes` requires samples."""
    return (
        set(chain(_select_survey_indices(scan), *_select_run_ranges(scan))) if _is_mixed_pass_candidate(scan) else set()
    )


def detect_mixed_passes(scan: Scan, samples: Mapping[int, np.ndarray]) -> Iterator[Finding]:
    """Yield a finding if `scan` consists of two interleaved or stacked passes.

    `samples` maps a slice index to the subsampled slice in HU. Nothing is checked unless it contains every index from
    `select_sample_indices`.
    """
    if not _is_mixed_pass_candidate(scan) or not samples.keys() >= select_sample_indices(scan):
        return
    survey, *runs = (
        np.stack([samples[index] for index in indices])
        for indices in (_select_survey_indices(scan), *_select_run_ranges(scan))
    )
    if any(_has_alternating_brightness(run) or _has_alternating_outlines(run) for run in runs):
        yield _INTERLEAVED_FINDING
    elif _compute_repeated_fraction(survey) > _MAX_REPEATED_FRACTION:
        yield _STACKED_FINDING


def _is_mixed_pass_candidate(scan: Scan) -> bool:
    return scan.is_bare_array and len(scan) >= 2 * MIN_SLICES


def _select_survey_indices(scan: Scan) -> list[int]:
    return np.unique(np.linspace(0, len(scan) - 1, _SURVEY_SLICE_COUNT).round().astype(int)).tolist()


def _select_run_ranges(scan: Scan) -> list[range]:
    length = min(_RUN_SLICE_COUNT, len(scan))
    starts = np.unique(np.linspace(0, len(scan) - length, _RUN_COUNT).round().astype(int))
    return [range(start, start + length) for start in starts]


def _compute_repeated_fraction(survey: np.ndarray) -> float:
    """Return the fraction of `survey` slices that resemble a distant slice more than those at `_NEAR_DISTANCE`."""
    survey = survey[survey.max(axis=(1, 2)) > AIR_HU]  # blank slices at both ends would match each other
    if not len(survey):
        return 0.0
    differences = _compute_outline_differences(np.stack([_center_body(image) for image in survey]))
    distances = np.abs(np.subtract.outer(range(len(survey)), range(len(survey))))
    near_differences = differences.min(axis=1, where=distances == _NEAR_DISTANCE, initial=np.inf)
    far_differences = differences.min(axis=1, where=distances > _NEAR_DISTANCE, initial=np.inf)
    return float((far_differences < _MAX_DIFFERENCE_RATIO * near_differences).mean())


def _has_alternating_outlines(run: np.ndarray) -> bool:
    """Return whether slices differ more from adjacent slices than from those one period away.

    This occurs when the patient moved between two interleaved passes.
    """
    differences = _compute_outline_differences(run)
    adjacent_difference = differences.diagonal(1).mean()
    return any(differences.diagonal(period).mean() < _MAX_DIFFERENCE_RATIO * adjacent_difference for period in _PERIODS)


def _has_alternating_brightness(run: np.ndarray) -> bool:
    """Return whether soft tissue HU both rises and falls in every cycle of one of `_PERIODS`."""
    tissues = [image[(image > _TISSUE_HU[0]) & (image < _TISSUE_HU[1])] for image in _downsample_slices(run)]
    if not all(tissue.size for tissue in tissues):
        return False
    steps_hu = np.diff([np.percentile(tissue, list(_MAX_ALTERNATION_HU)) for tissue in tissues], axis=0)
    for period in (period for period in _PERIODS if len(steps_hu) >= _MIN_CYCLES * period):
        cycle_count = min(len(steps_hu) // period, _MAX_CYCLES)
        windows = sliding_window_view(steps_hu, cycle_count * period, axis=0)
        steps_by_cycle = windows.reshape(*windows.shape[:2], cycle_count, period)  # window, percentile, cycle, step
        consistent_increase_hu, consistent_decrease_hu = (
            steps_by_cycle.min(axis=2).max(axis=2),
            -steps_by_cycle.max(axis=2).min(axis=2),
        )
        if (np.minimum(consistent_increase_hu, consistent_decrease_hu) > list(_MAX_ALTERNATION_HU.values())).any():
            return True
    return False


def _compute_outline_differences(slices: np.ndarray) -> np.ndarray:
    """Return the mean absolute difference in HU between the outlines of each pair of slices: (slices, slices)."""
    outlines = _downsample_slices(np.clip(slices, *_OUTLINE_HU))
    return np.stack([np.abs(outlines - outline).mean(axis=(1, 2)) for outline in outlines])


def _center_body(image: np.ndarray) -> np.ndarray:
    """Shift the body to the center of `image`, because the table may have moved between the passes."""
    if not (body := np.argwhere(image > _OUTLINE_HU[0])).size:
        return image
    shift = (np.array(image.shape) / 2 - body.mean(axis=0)).round().astype(int)
    return np.roll(image, tuple(shift), axis=(0, 1))


def _downsample_slices(slices: np.ndarray) -> np.ndarray:
    """Downsample `slices` by averaging 2 x 2 pixels, which halves the noise."""
    cropped = slices[:, : slices.shape[1] // 2 * 2, : slices.shape[2] // 2 * 2]
    return (cropped[:, ::2, ::2] + cropped[:, 1::2, ::2] + cropped[:, ::2, 1::2] + cropped[:, 1::2, 1::2]) / 4
