"""Validates a readable volume before inference. Training omits these checks, so it can use isolated, clipped slices."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from ct_phase.findings import Finding, ReviewCode, SkipCode
from ct_phase.scans.scan import AIR_HU, Scan

MIN_SLICES = 5
MIN_COVERAGE_MM = 30.0
MIN_FIELD_OF_VIEW_MM = 80.0  # a newborn's trunk is wider
MAX_FIELD_OF_VIEW_MM = 1100.0
MAX_MINIMUM_HU = -20  # a body in HU has lower values: fat, even if no air is visible

BOLUS_MONITORING = Finding(
    SkipCode.BOLUS_MONITORING, "one level scanned again and again, as for bolus tracking, not a CT volume"
)

_FAT_TO_ENHANCED_ORGANS_HU = (-150, 250)
_BODY_HU = -300
_MUSCLE_HU = (15, 85)
# The histogram of a body has a fat peak and a muscle peak. A subtraction image has one peak, between the two.
_FAT_PEAK_HU, _BELOW_WATER_HU = (-130, -70), (-40, 0)
_MUSCLE_PEAK_HU, _WATER_HU = (35, 55), (-10, 10)
_BONE_HU = 150
_MAX_MASK_LABEL_COUNT = 128
_MIN_NEIGHBOR_CORRELATION = 0.15


def check_min_slice_count(scan: Scan) -> Finding | None:
    """Return a skip reason if `scan` has fewer than `MIN_SLICES` slices, otherwise None."""
    if len(scan) < MIN_SLICES:
        return Finding(
            SkipCode.TOO_FEW_SLICES, f"too few slices to judge: {len(scan)}, and the minimum is {MIN_SLICES}"
        )
    return None


def check_physical_size(scan: Scan, shape: tuple[int, ...]) -> Iterator[Finding]:
    """Yield review reasons if the coverage is too short or the field of view is implausible for a torso.

    `shape` is the (rows, columns) of one slice.
    """
    if scan.coverage_mm < MIN_COVERAGE_MM:
        text = f"it covers only {scan.coverage_mm:.0f} mm, and a sure answer needs {MIN_COVERAGE_MM:.0f} mm"
        yield Finding(ReviewCode.SHORT_COVERAGE, text)
    height_mm, width_mm = np.multiply(shape, scan.pixel_spacing_mm)
    if min(height_mm, width_mm) < MIN_FIELD_OF_VIEW_MM or max(height_mm, width_mm) > MAX_FIELD_OF_VIEW_MM:
        text = f"its field of view of {width_mm:.0f} x {height_mm:.0f} mm does not fit a torso"
        yield Finding(ReviewCode.ODD_FIELD_OF_VIEW, text)


def subsample_slice(hu: np.ndarray) -> np.ndarray:
    """Return a strided copy of the slice `hu` for validation, with at least 64 pixels per side if it has as many."""
    stride = max(min(hu.shape) // 64, 1)
    return hu[::stride, ::stride].copy()


def check_hounsfield_values(values: np.ndarray) -> Finding | None:
    """Return a skip reason if `values`, a 1D sample of a volume's voxels, is not CT in HU, otherwise None."""
    reason = _describe_non_hu_values(values)
    return Finding(SkipCode.NOT_HU, reason) if reason else None


def _describe_non_hu_values(values: np.ndarray) -> str | None:
    low, high = values.min(), values.max()
    if not np.isfinite(high):
        return "not in HU: it holds infinite values"
    if low == high or high < -500:
        return "a blank volume: it holds no tissue"
    if low >= 0 and high <= 255 and (values == values.round()).all():
        # A mask is constant within each organ, whereas noise makes adjacent samples differ in an image.
        is_foreground = (values[1:] > low) & (values[:-1] > low)
        is_piecewise_constant = is_foreground.any() and (np.diff(values)[is_foreground] == 0).mean() > 0.5
        if len(unique_values := np.unique(values)) <= 16 or (
            is_piecewise_constant and len(unique_values) <= _MAX_MASK_LABEL_COUNT
        ):
            return f"a label mask with {len(unique_values)} values, not a CT volume"
    if low > MAX_MINIMUM_HU:
        scale = "scaled to 0-1" if high <= 1.01 else "scaled to 0-255" if 50 < high <= 256 else "not negative"
        cause = scale if low >= 0 else "normalised"
        return f"not in HU: its values, from {low:.4g} to {high:.4g}, are {cause}, whereas air is {AIR_HU:.0f}"
    if low > -500 and (values == low).mean() > 0.05:
        return f"not in HU: its values are clipped to a window, from {low:.4g} to {high:.4g}"
    if np.corrcoef(values[1:], values[:-1])[0, 1] < _MIN_NEIGHBOR_CORRELATION:
        return "noise, not a CT volume: neighbouring voxels are unrelated"
    body = values[values > _BODY_HU]
    if body.size and (
        _compute_fraction_in_range(body, _FAT_TO_ENHANCED_ORGANS_HU) < 0.3
        or _compute_fraction_in_range(body, _MUSCLE_HU) < 0.02
    ):
        return "not a body in HU: almost none of it has the density of soft tissue"
    return None


def check_tissue_distribution(values: np.ndarray) -> Iterator[Finding]:
    """Yield review reasons if the voxel sample `values` (HU) contains no bone or resembles a subtraction image."""
    # Every axial slice of a torso contains the spine, unlike a water phantom or a cropped organ.
    if (values > _BONE_HU).mean() <= 0.001:
        yield Finding(ReviewCode.NO_BONE, "it shows no bone, so it is not a whole torso")
    body = values[values > _BODY_HU]
    valleys_and_peaks = ((_BELOW_WATER_HU, _FAT_PEAK_HU), (_WATER_HU, _MUSCLE_PEAK_HU))
    if body.size and all(
        _compute_fraction_in_range(body, valley) > _compute_fraction_in_range(body, peak)
        for valley, peak in valleys_and_peaks
    ):
        yield Finding(
            ReviewCode.SUBTRACTION, "more of it is near 0 HU than is fat or muscle, as in a subtraction image"
        )


def check_distinct_slices(samples: Iterable[np.ndarray]) -> Iterator[Finding]:
    """Yield a finding if most `samples`, one for each slice, are copies of one or two. Blank slices do not count."""
    counts = Counter(sample.tobytes() for sample in samples if sample.min() < sample.max())
    if sum(count for _, count in counts.most_common(2) if count > 2) > counts.total() / 2:
        yield Finding(
            ReviewCode.IDENTICAL_SLICES, "most of its slices have identical pixels, as if one had been repeated"
        )


def _compute_fraction_in_range(values: np.ndarray, bounds: tuple[int, int]) -> float:
    return float(((values >= bounds[0]) & (values <= bounds[1])).mean())
