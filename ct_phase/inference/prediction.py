"""Runs the model on a scan: a few slices first, and more only if the phase or the liver's extent is uncertain."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from ct_phase.inference.measurement import Measurements, measure_organs
from ct_phase.inference.phase_rules import PhaseCheck, check_phase
from ct_phase.inference.preparation import PreparedScan
from ct_phase.phases import NON_CONTRAST
from ct_phase.runtimes.runtime import Runtime
from ct_phase.scans.validation import MIN_SLICES

NON_TORSO_THRESHOLD = 0.3  # below 0.5: an unnecessary review costs less than an accepted phase for a head

_MIN_FIRST_PASS_CONFIDENCE = 0.97
_PORTA_LEVELS = (1.25, 1.75)  # where the portal vein and the kidneys' hila lie
_TORSO_ORGANS = {"muscle", "liver", "spleen", "kidney"}  # no vessels: any round object can resemble one
_MAX_ADDITIONAL_SLICES = 10
_MIN_WHOLE_BODY_COVERAGE_MM, _TRUNK_LEVELS = 900.0, (-0.2, 3.2)


class NonFiniteOutputError(ValueError):
    """The model's output contains NaN or infinity."""


@dataclass(frozen=True)
class ScanPrediction:
    """The model's scores and measurements for one scan."""

    scan: PreparedScan  # with the slices of the final inference pass
    scores: dict[str, float]
    is_non_torso: bool
    measurements: Measurements | None  # None for a non-torso scan, or if the model has no tissue maps

    @property
    def label(self) -> str:
        return max(self.scores, key=self.scores.__getitem__)

    @property
    def phase_check(self) -> PhaseCheck:
        return check_phase(self.measurements.hu, self.label) if self.measurements else PhaseCheck(None, None, [])


def predict_scan(scan: PreparedScan, runtime: Runtime) -> ScanPrediction:
    """Classify `scan` in one or two inference passes. Raises NonFiniteOutputError for NaN or infinite outputs."""
    first_pass = _run_inference_pass(scan, runtime)
    additional_indices = _select_additional_slices(first_pass) | _select_liver_end_slices(first_pass)
    trunk_scan = _crop_to_trunk(first_pass)
    return (
        _run_inference_pass(trunk_scan.copy_with_additional_slices(additional_indices), runtime)
        if additional_indices or trunk_scan is not scan
        else first_pass
    )


def _run_inference_pass(scan: PreparedScan, runtime: Runtime) -> ScanPrediction:
    outputs = runtime(scan.compute_pixel_values())
    non_torso_probability = 0.0 if outputs.foreign_probability is None else float(outputs.foreign_probability)
    if not np.isfinite([*outputs.logits, non_torso_probability]).all():
        raise NonFiniteOutputError
    exp_logits = np.exp(outputs.logits.astype(np.float64) - outputs.logits.max())
    scores = {
        label: round(float(exp_logit / exp_logits.sum()), 6)
        for label, exp_logit in zip(runtime.info.labels, exp_logits, strict=True)
    }
    is_non_torso = non_torso_probability >= NON_TORSO_THRESHOLD
    if is_non_torso or outputs.tissue_maps is None or outputs.levels is None:
        return ScanPrediction(scan, scores, is_non_torso, measurements=None)
    hu = np.stack([image.hu for image in scan.images])
    measurements = measure_organs(hu, scan.positions_mm, outputs.tissue_maps, outputs.levels)
    if measurements.body_location.regions or measurements.hu.keys() & _TORSO_ORGANS:
        return ScanPrediction(scan, scores, is_non_torso=False, measurements=measurements)
    return ScanPrediction(scan, scores, is_non_torso=True, measurements=None)


def _crop_to_trunk(first_pass: ScanPrediction) -> PreparedScan:
    """Return the scan without head and leg slices, which dominate a whole-body scan but do not show the phase."""
    scan = first_pass.scan
    if first_pass.measurements is None or scan.extent.coverage_mm < _MIN_WHOLE_BODY_COVERAGE_MM:
        return scan
    trunk_images = list(compress(scan.images, first_pass.measurements.body_location.get_level_mask(*_TRUNK_LEVELS)))
    return replace(scan, images=trunk_images) if MIN_SLICES <= len(trunk_images) < len(scan.images) else scan


def _select_additional_slices(first_pass: ScanPrediction) -> set[int]:
    """Return the indices of the slices to add if the phase or the stage is uncertain.

    These are at the porta hepatis. If that is not covered and the phase is uncertain, they span the entire scan.
    """
    positions_mm, measurements = first_pass.scan.additional_positions_mm, first_pass.measurements
    min_level, max_level = _PORTA_LEVELS
    porta_indices = [
        index
        for index, position_mm in positions_mm.items()
        if measurements and min_level < measurements.body_location.interpolate_level(position_mm) < max_level
    ]
    if (
        first_pass.is_non_torso
        or first_pass.scores[first_pass.label] < _MIN_FIRST_PASS_CONFIDENCE
        or first_pass.phase_check.review_reasons
    ):
        return _sample_evenly(porta_indices or list(positions_mm))
    is_stage_missing = first_pass.label != NON_CONTRAST and first_pass.phase_check.stage is None
    return _sample_evenly(porta_indices) if is_stage_missing else set()


def _select_liver_end_slices(first_pass: ScanPrediction) -> set[int]:
    """Return the indices of the slices next to ambiguous end slices.

    A small area in an end slice is the liver's tip or dome only if the adjacent slice also contains liver.
    """
    if not (first_pass.measurements and first_pass.scan.additional_positions_mm):
        return set()
    additional_indices = sorted(first_pass.scan.additional_positions_mm)
    return {additional_indices[end] for end in first_pass.measurements.body_location.find_ambiguous_liver_ends()}


def _sample_evenly(indices: list[int]) -> set[int]:
    """Return at most `_MAX_ADDITIONAL_SLICES` evenly spaced entries of `indices`."""
    count = min(len(indices), _MAX_ADDITIONAL_SLICES)
    return {indices[round(offset)] for offset in np.linspace(0, len(indices) - 1, count)}
