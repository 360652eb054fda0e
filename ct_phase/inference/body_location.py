"""Locates a scan in the body: the level of each slice, the covered regions, and the liver coverage."""

from dataclasses import dataclass

import numpy as np

from ct_phase.models.anatomy import ADULT_MM_PER_LEVEL, Tissue
from ct_phase.organs import REGIONS
from ct_phase.records.record import LiverCoverage
from ct_phase.scans.scan import AIR_HU

MIN_REGION_FRACTION = 0.5  # of a region's length

_LEVEL_ERROR = 0.1  # typical error of one slice's predicted level
# Variation between patients, in levels per mm. It matters only for a scan too short to estimate its slope.
_SLOPE_DEVIATION = 0.35 / ADULT_MM_PER_LEVEL
_INLIER_TOLERANCE_LEVELS = 0.8
_MAX_MM_PER_LEVEL = 280.0  # an extremely tall patient
# Body proportions vary, so each slice's predicted level is blended with the fitted line.
_RESIDUAL_WEIGHT = 0.5
# Required of the spinal and hip muscles, and of the viscera. Heads and legs lack one or both.
_MIN_TRUNK_PIXELS = 12
_VISCERA = [Tissue.AORTA, Tissue.LIVER, Tissue.BOWEL, Tissue.BLADDER]
_MIN_LIVER_PIXELS = 12  # about 3 square centimeters in an adult
_MIN_CONFIDENT_LIVER_PIXELS = 100
_TISSUE_PROBABILITY_THRESHOLD = 0.8
_POSSIBLE_LIVER_LEVELS = (0.85, 2.3)
_MIN_EDGE_CONTACT_PIXELS = 8
# A level alone may be wrong for anatomy that the model does not know, so a region also needs some of these tissues.
_REGION_TISSUES = {
    "chest": [Tissue.AORTA, Tissue.ARTERY],
    "abdomen": [Tissue.LIVER, Tissue.SPLEEN, Tissue.CORTEX, Tissue.MEDULLA],
    "pelvis": [Tissue.BLADDER, Tissue.BOWEL],
}
_MIN_REGION_PIXELS = 40


@dataclass(frozen=True)
class BodyLocation:
    """The body level and the liver area of each slice that the model evaluated."""

    positions_mm: np.ndarray  # ascending
    levels: np.ndarray
    liver_pixel_counts: np.ndarray
    is_liver_cropped: bool  # by the edge of the field of view
    seen_regions: frozenset[str]  # those whose organs were found

    @classmethod
    def from_model_outputs(
        cls, hu: np.ndarray, positions_mm: np.ndarray, predicted_levels: np.ndarray, tissue_maps: np.ndarray
    ) -> "BodyLocation":
        """Smooth `predicted_levels` (slices,), and find the liver in `tissue_maps`, at half the resolution of `hu`."""
        pixel_counts = (tissue_maps > _TISSUE_PROBABILITY_THRESHOLD).sum((2, 3))
        is_trunk = (pixel_counts[:, Tissue.MUSCLE] >= _MIN_TRUNK_PIXELS) & (
            pixel_counts[:, _VISCERA].sum(1) >= _MIN_TRUNK_PIXELS
        )
        levels = _smooth_levels(
            positions_mm,
            predicted_levels,
            is_trunk,
            has_liver=pixel_counts[:, Tissue.LIVER] >= _MIN_CONFIDENT_LIVER_PIXELS,
        )
        min_level, max_level = _POSSIBLE_LIVER_LEVELS
        liver_mask = (tissue_maps[:, Tissue.LIVER] > _TISSUE_PROBABILITY_THRESHOLD) & (
            (levels > min_level) & (levels < max_level)
        )[:, None, None]
        # The liver's tip and dome overlap its largest cross-section in plane; the tip of a large spleen does not.
        largest_liver_mask = liver_mask[liver_mask.sum((1, 2)).argmax()]
        liver_pixel_counts = (liver_mask & largest_liver_mask).sum((1, 2))
        is_liver_slice = liver_pixel_counts >= _MIN_CONFIDENT_LIVER_PIXELS
        return cls(
            positions_mm,
            levels,
            liver_pixel_counts,
            _is_at_field_edge(tissue_maps[is_liver_slice, Tissue.LIVER] > 0.5, hu[is_liver_slice]),
            seen_regions=frozenset(
                name
                for name, tissues in _REGION_TISSUES.items()
                if pixel_counts[:, tissues].sum() >= _MIN_REGION_PIXELS
            ),
        )

    def interpolate_level(self, position_mm: float) -> float:
        return float(np.interp(position_mm, self.positions_mm, self.levels))

    def get_level_mask(self, min_level: float, max_level: float) -> np.ndarray:
        """Return a boolean mask of the slices whose level is strictly between `min_level` and `max_level`."""
        return (self.levels > min_level) & (self.levels < max_level)

    @property
    def regions(self) -> list[str]:
        return [
            name
            for name, fraction in compute_region_coverage(self.levels.min(), self.levels.max()).items()
            if fraction >= MIN_REGION_FRACTION and name in self.seen_regions
        ]

    @property
    def liver_coverage(self) -> LiverCoverage:
        liver_slice_mask = self._find_liver_slices()
        if not liver_slice_mask.any():
            return "none"
        if liver_slice_mask[0] or liver_slice_mask[-1] or self.is_liver_cropped:
            return "part"
        if "abdomen" in self.regions:  # a complete liver spans most of it
            return "whole"
        return "part" if self.regions else "none"

    def find_ambiguous_liver_ends(self) -> list[int]:
        """Return the indices (0, -1) of the end slices with a liver area so small that it may be another organ."""
        return [
            end for end in (0, -1) if _MIN_LIVER_PIXELS <= self.liver_pixel_counts[end] < _MIN_CONFIDENT_LIVER_PIXELS
        ]

    def _find_liver_slices(self) -> np.ndarray:
        """Return a mask of the contiguous liver slices around the slice with the largest liver area."""
        shows_liver = self.liver_pixel_counts >= _MIN_LIVER_PIXELS
        if self.liver_pixel_counts.max() < _MIN_CONFIDENT_LIVER_PIXELS and not (shows_liver[0] or shows_liver[-1]):
            return np.zeros_like(shows_liver)  # a fully covered liver would have a large cross-section
        run_ids = np.cumsum(~shows_liver)
        return shows_liver & (run_ids == run_ids[self.liver_pixel_counts.argmax()])


def compute_region_coverage(min_level: float, max_level: float) -> dict[str, float]:
    """Return each region's overlap with the range from `min_level` to `max_level`, in levels; negative if disjoint."""
    return {name: min(end, max_level) - max(start, min_level) for name, (start, end) in REGIONS.items()}


def _is_at_field_edge(mask: np.ndarray, hu: np.ndarray) -> bool:
    """Return whether the half-resolution `mask` borders on the padding around the field of view of `hu`."""
    contact_count, air_mask = 0, hu <= AIR_HU + 1
    for quarter_turns in range(4):
        turned_mask, is_air = (np.rot90(array, quarter_turns, (1, 2)) for array in (mask, air_mask))
        padding_widths = is_air[:, ::2].argmin(2)  # of each row, in image pixels
        mask_starts = 2 * turned_mask.argmax(2)
        contact_count += int(
            np.count_nonzero(turned_mask.any(2) & (padding_widths > 0) & (mask_starts <= padding_widths + 2))
        )
    return contact_count >= _MIN_EDGE_CONTACT_PIXELS


def _smooth_levels(
    positions_mm: np.ndarray, predicted_levels: np.ndarray, is_trunk: np.ndarray, has_liver: np.ndarray
) -> np.ndarray:
    """Fit an outlier-resistant line to `predicted_levels`, then shift it slightly toward each trunk slice's value."""
    base_weights = np.where(is_trunk, 1.0, 0.01)
    # Start from the slices that agree with each other and with the liver, because least squares is sensitive to
    # outliers.
    offsets = predicted_levels - positions_mm / ADULT_MM_PER_LEVEL
    is_consistent = np.abs(offsets[:, None] - offsets) < _INLIER_TOLERANCE_LEVELS
    weights = base_weights * np.where(
        is_consistent[(is_consistent @ (base_weights * (1 + 3 * has_liver))).argmax()], 1.0, 0.01
    )
    for _ in range(6):
        fitted_levels = _fit_line(positions_mm, predicted_levels, weights)
        weights = base_weights / (1 + ((predicted_levels - fitted_levels) / (2 * _LEVEL_ERROR)) ** 2)
    return fitted_levels + _RESIDUAL_WEIGHT * is_trunk * np.clip(
        predicted_levels - fitted_levels, -_LEVEL_ERROR, _LEVEL_ERROR
    )


def _fit_line(positions_mm: np.ndarray, levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the levels of a weighted least-squares line, with an adult's slope as the prior.

    The slope may be negative, because a file may be ordered from the head to the feet.
    """
    offsets_mm = positions_mm - np.average(positions_mm, weights=weights)
    mean_level = np.average(levels, weights=weights)
    covariance, prior_weight = (weights * offsets_mm) @ (levels - mean_level), (_LEVEL_ERROR / _SLOPE_DEVIATION) ** 2
    prior_covariance = prior_weight / ADULT_MM_PER_LEVEL
    direction = -1 if covariance < -prior_covariance else 1
    slope = (covariance + direction * prior_covariance) / (weights @ offsets_mm**2 + prior_weight)
    return mean_level + offsets_mm * direction * max(direction * slope, 1 / _MAX_MM_PER_LEVEL)
