"""Measures each organ as the median HU of the pixels where the model's tissue maps are most confident."""

from dataclasses import dataclass

import numpy as np

from ct_phase.inference.body_location import BodyLocation
from ct_phase.models.anatomy import Tissue
from ct_phase.organs import KIDNEY_LEVELS, MEASUREMENT_SPECS, MeasurementSpec

_MIN_PROBABILITY = 0.5
_FAT_SEARCH_HU, _FAT_STEP_HU, _MIN_FAT_FRACTION = (-170, -30), 4, 0.02
_MIN_URINE_PIXELS = 3
_HEART_LEVELS, _MIN_HEART_PIXELS, _HEART_PERCENTILE = (2.0, 2.9), 200, 85


@dataclass(frozen=True)
class Measurements:
    """The HU values and the body location that were measured in one scan."""

    # Keys: the MEASUREMENT_SPECS that were found; also fat, heart, renal_pelvis, aorta_spread, muscle_spread.
    hu: dict[str, int]
    masks: dict[str, np.ndarray]  # (slices, height, width) mask of each of the MEASUREMENT_SPECS that was found
    body_location: BodyLocation


def measure_organs(
    hu: np.ndarray, positions_mm: np.ndarray, tissue_maps: np.ndarray, levels: np.ndarray
) -> Measurements:
    """Measure the organs in `hu` (slices, height, width).

    `tissue_maps` has the shape (slices, tissues, height / 2, width / 2). `positions_mm` and the predicted `levels` have
    one value per slice.
    """
    body_location = BodyLocation.from_model_outputs(hu, positions_mm, levels, tissue_maps)
    masks = {name: _find_organ_mask(spec, tissue_maps, body_location) for name, spec in MEASUREMENT_SPECS.items()}
    valid_masks = {
        name: mask
        for name, mask in masks.items()
        if mask is not None and _is_homogeneous(MEASUREMENT_SPECS[name], mask, hu)
    }
    values: dict[str, float | None] = {
        name: float(np.median(_get_masked_hu(mask, hu))) for name, mask in valid_masks.items()
    }
    values["fat"] = _measure_fat_hu(hu)
    values["heart"] = _measure_heart_hu(hu, tissue_maps, body_location)
    values |= {
        f"{name}_spread": _compute_spread_hu(valid_masks[name], hu)
        for name in ("aorta", "muscle")
        if name in valid_masks
    }
    if "kidney" in valid_masks:
        values["renal_pelvis"] = _measure_urine_hu(hu, tissue_maps, body_location)
    return Measurements(
        {name: round(value) for name, value in values.items() if value is not None}, valid_masks, body_location
    )


def _find_organ_mask(spec: MeasurementSpec, tissue_maps: np.ndarray, body_location: BodyLocation) -> np.ndarray | None:
    """Return the mask of the most confident pixels for `spec`, or None if they are too few or too uncertain."""
    tissue_probabilities = tissue_maps[:, spec.tissues].sum(1)
    for levels in filter(None, (spec.preferred_levels, spec.levels)):
        probabilities = tissue_probabilities * body_location.get_level_mask(*levels)[:, None, None]
        candidate_probabilities = np.sort(probabilities[probabilities > _MIN_PROBABILITY])
        if len(candidate_probabilities) >= spec.min_pixels:
            top_probabilities = candidate_probabilities[
                -min(
                    round(spec.core_fraction * len(candidate_probabilities)),
                    spec.max_pixels or len(candidate_probabilities),
                ) :
            ]
            if top_probabilities[len(top_probabilities) // 2] >= spec.min_confidence:
                return probabilities >= top_probabilities[0]
    return None


def _is_homogeneous(spec: MeasurementSpec, mask: np.ndarray, hu: np.ndarray) -> bool:
    return spec.max_spread_hu is None or _compute_spread_hu(mask, hu) <= spec.max_spread_hu


def _compute_spread_hu(mask: np.ndarray, hu: np.ndarray) -> float:
    """Return the interquartile range of `hu` within `mask`."""
    return float(np.ptp(np.percentile(_get_masked_hu(mask, hu), [25, 75])))


def _get_masked_hu(mask: np.ndarray, hu: np.ndarray) -> np.ndarray:
    """Return the values of `hu` within the half-resolution `mask`: four image pixels per mask pixel."""
    slices, rows, columns = np.nonzero(mask)
    return hu.reshape(len(hu), mask.shape[1], 2, mask.shape[2], 2)[slices, rows, :, columns].ravel()


def _measure_fat_hu(hu: np.ndarray) -> float | None:
    """Return the histogram peak below water, or None if there is too little fat. It is independent of the maps."""
    min_hu, max_hu = _FAT_SEARCH_HU
    sample = hu[:, ::2, ::2]
    bins = ((sample[(sample >= min_hu) & (sample < max_hu)] - min_hu) / _FAT_STEP_HU).astype(int)
    if len(bins) <= _MIN_FAT_FRACTION * np.count_nonzero(sample >= min_hu):
        return None
    counts = np.convolve(np.bincount(bins, minlength=5), [1, 2, 3, 2, 1], mode="same")
    return min_hu + _FAT_STEP_HU * (int(counts.argmax()) + 0.5)


def _measure_heart_hu(hu: np.ndarray, tissue_maps: np.ndarray, body_location: BodyLocation) -> float | None:
    """Return the HU of the denser side of the heart. The maps do not separate its sides or the pulmonary artery."""
    is_heart_level = body_location.get_level_mask(*_HEART_LEVELS)
    values = _get_masked_hu(tissue_maps[is_heart_level, Tissue.ARTERY] > _MIN_PROBABILITY, hu[is_heart_level])
    return float(np.percentile(values, _HEART_PERCENTILE)) if len(values) >= _MIN_HEART_PIXELS else None


def _measure_urine_hu(hu: np.ndarray, tissue_maps: np.ndarray, body_location: BodyLocation) -> float | None:
    """Return the HU of the densest few renal sinus pixels. Calyces are small, so the median would measure fat."""
    sinus_mask = (tissue_maps[:, Tissue.RENAL_SINUS] > 0.35) & body_location.get_level_mask(*KIDNEY_LEVELS)[
        :, None, None
    ]
    values = np.sort(_get_masked_hu(sinus_mask, hu))
    return float(values[-_MIN_URINE_PIXELS]) if len(values) else None
