"""Evaluation of a fold model's organ densities, regions and liver coverage against annotations and phantoms."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ct_phase.data.manifests import LabeledScan
from ct_phase.inference.body_location import MIN_REGION_FRACTION, compute_region_coverage
from ct_phase.models.anatomy import LIVER_LEVELS, Tissue
from ct_phase.organs import ORGANS
from ct_phase.phases import PHASES
from ct_phase.recipe.corpus import Corpus
from ct_phase.recipe.landmarks import Landmarks
from ct_phase.recipe.shifts import Volume
from ct_phase.recipe.vessel_points import CORE_RADIUS_MM, VESSELS
from ct_phase.records.record import Record
from ct_phase.synthetic import phantom

TOLERANCE_HU = 15
SEGMENTS_PER_SCAN, MIN_SEGMENT_MM = 6, 50.0
# The uncertainty of the landmarks. A case that is closer than this to a decision boundary has no ground truth.
LANDMARK_ERROR_MM, LANDMARK_ERROR_LEVELS = 10.0, 0.1

_PHANTOM_SIZE, _PHANTOM_STEP_MM = 256, 7.5

ClassifyFunction = Callable[[Any], list[Record]]


class OrganResult(NamedTuple):
    """The reference and the measured density of one organ in one volume."""

    reference: str  # "label maps", "marks" or "phantoms"
    organ: str
    true_hu: float
    measured_hu: int | None


class ExtentResult(NamedTuple):
    """Whether one coverage field of one record matches the landmarks."""

    coverage_kind: str  # "whole scans" or "stretches"
    record_key: str  # "regions" or "liver_coverage"
    is_correct: bool


def evaluate_organs(corpus: Corpus, scans: Sequence[LabeledScan], classify: ClassifyFunction) -> Iterator[OrganResult]:
    """Yield a result for each organ with a reference density in `scans` and in one phantom per phase."""
    for reference, volume, expected_hu in _iter_reference_volumes(corpus, scans):
        (record,) = classify(volume._asdict())
        yield from (
            OrganResult(reference, name, hu, (record["organs"] or {}).get(name)) for name, hu in expected_hu.items()
        )


def _iter_reference_volumes(
    corpus: Corpus, scans: Sequence[LabeledScan]
) -> Iterator[tuple[str, Volume, dict[str, float]]]:
    """Yield the reference kind, the volume and the median HU by organ name."""
    for scan in scans:
        if label_map := corpus.read_label_map(scan):
            volume = Volume.from_scan(scan.open_scan())
            yield "label maps", volume, _compute_median_hu(volume.array, label_map.compute_tissues())
        elif vessel_points := corpus.get_vessel_points(scan):
            volume = Volume.from_scan(scan.open_scan())
            core_tissues = np.zeros(volume.array.shape, np.uint8)
            for point in vessel_points:
                core_mask = point.compute_distances_mm(core_tissues.shape[1:], volume.spacing[1:]) <= CORE_RADIUS_MM
                core_tissues[point.slice][core_mask] = VESSELS[point.vessel]
            yield "marks", volume, _compute_median_hu(volume.array, core_tissues)
    heights_mm = np.arange(phantom.BOTTOM_MM, phantom.TOP_MM, _PHANTOM_STEP_MM)
    pixel_mm = phantom.FIELD_OF_VIEW_MM / _PHANTOM_SIZE
    for phase_index, phase in enumerate(PHASES):
        # The seeds vary with the fold's size, and are below those of the training phantoms.
        body = phantom.Phantom(seed=len(scans) + phase_index)
        volume = Volume(body.render_volume(phase, heights_mm, _PHANTOM_SIZE), (_PHANTOM_STEP_MM, pixel_mm, pixel_mm))
        yield (
            "phantoms",
            volume,
            _compute_median_hu(volume.array, np.stack([body.render_slice(z, _PHANTOM_SIZE)[1] for z in heights_mm])),
        )


def _compute_median_hu(hu: np.ndarray, tissues: np.ndarray) -> dict[str, float]:
    """Return the median HU by organ name. If the liver is labeled, long vessels are measured only in its slices."""
    is_liver_slice = (tissues == Tissue.LIVER).any((1, 2), keepdims=True)
    masks = {organ.name: np.isin(tissues, organ.measurement.tissues) for organ in ORGANS}
    if is_liver_slice.any():
        masks |= {
            organ.name: masks[organ.name] & is_liver_slice
            for organ in ORGANS
            if organ.measurement.preferred_levels == LIVER_LEVELS
        }
    return {organ: float(np.median(hu[mask])) for organ, mask in masks.items() if mask.any()}


def evaluate_extents(
    corpus: Corpus, scans: Sequence[LabeledScan], classify: ClassifyFunction
) -> Iterator[ExtentResult]:
    """Yield results for `regions` and `liver_coverage` on each scan with landmarks and on random z ranges of it."""
    rng = np.random.default_rng(0)
    for scan in scans:
        if (landmarks := corpus.get_landmarks(scan)) == Landmarks():
            continue
        volume = Volume.from_scan(scan.open_scan())
        for kind, start, stop in _sample_z_ranges(volume, rng):
            (record,) = classify(volume.replace_array(volume.array[start:stop])._asdict())
            z_range_mm = np.array([start, stop - 1]) * volume.spacing[0]
            expected_values = {
                "regions": _compute_expected_regions(landmarks, z_range_mm),
                "liver_coverage": _compute_expected_liver_coverage(landmarks, z_range_mm),
            }
            yield from (
                ExtentResult(kind, key, record[key] == expected)
                for key, expected in expected_values.items()
                if expected is not None
            )


def _sample_z_ranges(volume: Volume, rng: np.random.Generator) -> Iterator[tuple[str, int, int]]:
    """Yield `(coverage_kind, start, stop)` slice ranges: the complete scan, then random segments."""
    slice_count, min_slice_count = len(volume.array), max(round(MIN_SEGMENT_MM / volume.spacing[0]), 5)
    yield "whole scans", 0, slice_count
    for _ in range(SEGMENTS_PER_SCAN if slice_count > 2 * min_slice_count else 0):
        length = int(rng.integers(min_slice_count, slice_count))
        start = int(rng.integers(slice_count - length + 1))
        yield "stretches", start, start + length


def _compute_expected_regions(landmarks: Landmarks, z_range_mm: np.ndarray) -> list[str] | None:
    """Return the regions that `z_range_mm` covers, or None if the landmark error makes them ambiguous."""
    region_coverage = compute_region_coverage(*landmarks.interpolate_levels(z_range_mm))
    if any(abs(fraction - MIN_REGION_FRACTION) < LANDMARK_ERROR_LEVELS for fraction in region_coverage.values()):
        return None
    return [name for name, fraction in region_coverage.items() if fraction >= MIN_REGION_FRACTION]


def _compute_expected_liver_coverage(landmarks: Landmarks, z_range_mm: np.ndarray) -> str | None:
    """Return "whole", "part" or "none", or None if the landmark error makes the coverage ambiguous."""
    liver_distances_mm = landmarks.compute_liver_distance_mm(z_range_mm)
    if (np.abs(liver_distances_mm) < LANDMARK_ERROR_MM).any():
        return None
    if (liver_distances_mm < 0).any():
        return "part"
    return "whole" if (landmarks.compute_liver_distance_mm(np.arange(*z_range_mm)) < 0).any() else "none"


def summarize_organs(results: Sequence[OrganResult]) -> dict[str, dict[str, dict[str, float | None]]]:
    """Return error statistics by reference kind and organ. An unmeasured organ counts as outside `TOLERANCE_HU`."""
    groups: dict[str, dict[str, list[OrganResult]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        groups[result.reference][result.organ].append(result)
    return {name: {organ: _summarize_errors(group) for organ, group in groups[name].items()} for name in sorted(groups)}


def _summarize_errors(results: Sequence[OrganResult]) -> dict[str, float | None]:
    errors = [abs(result.measured_hu - result.true_hu) for result in results if result.measured_hu is not None]
    return {
        "scans": len(results),
        "measured": len(errors),
        "within": sum(error <= TOLERANCE_HU for error in errors),
        "median_error": round(float(np.median(errors)), 1) if errors else None,
    }


def summarize_extents(results: Sequence[ExtentResult]) -> dict[str, dict[str, dict[str, int]]]:
    """Count all cases and correct cases by record key and coverage kind."""
    summary: dict[str, dict[str, dict[str, int]]] = defaultdict(dict)
    for result in results:
        counts = summary[result.record_key].setdefault(result.coverage_kind, {"cases": 0, "right": 0})
        counts["cases"] += 1
        counts["right"] += result.is_correct
    return dict(summary)
