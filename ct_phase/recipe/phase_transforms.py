"""Sampling of training scans: the source, the phase to simulate, and the per-tissue transform that simulates it.

Every transform scales each tissue's enhancement (HU above the unenhanced tissue) and adds an offset in HU. All classes
are transformed, so the artifacts of a transform do not predict the class.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from ct_phase.models.anatomy import Tissue
from ct_phase.phases import ARTERIAL, DELAYED, NON_CONTRAST, VENOUS
from ct_phase.recipe.slice_dataset import ENHANCED, NON_TORSO, SliceDataset, Source, SourceKind
from ct_phase.recipe.sources import SourceSampler, sample_by_weight
from ct_phase.synthetic.tissues import UNENHANCED_HU, compute_enhancement_hu

# Blood enhancement. Venous and delayed scans overlap near 70 HU, where only the kidneys distinguish them.
MIN_VENOUS_ENHANCEMENT_HU, DEFAULT_VENOUS_ENHANCEMENT_HU = 70.0, 110.0
EQUILIBRIUM_ENHANCEMENT_HU, EXCRETORY_ENHANCEMENT_HU = (30.0, 74.0), (14.0, 74.0)
LOW_DOSE_VENOUS_ENHANCEMENT_HU = (56.0, 90.0)
HIGH_DOSE_DELAYED_ENHANCEMENT_HU = (74.0, 125.0)  # a large dose, or a low voltage
AMBIGUOUS_ENHANCEMENT_HU = (110.0, 200.0)  # an aorta in this range may be arterial or venous

_PORTAL_SLICES_PROBABILITY = 0.7
_ARTERY_TISSUES = [Tissue.AORTA, Tissue.ARTERY]
_KIDNEY_TISSUES = [Tissue.CORTEX, Tissue.MEDULLA]
_RANDOM_PHASE_WEIGHTS = {NON_CONTRAST: 0.14, ARTERIAL: 0.3, VENOUS: 0.31, DELAYED: 0.25}
# The tissues that have enhanced by the end of the arterial phase, which excludes the hepatic veins.
_LATE_ARTERIAL_ENHANCEMENT_HU = {
    Tissue.PORTAL_VEIN: 65,
    Tissue.VEIN: 25,
    Tissue.LIVER: 28,
    Tissue.SPLEEN: 65,
    Tissue.PANCREAS: 30,
    Tissue.CORTEX: 45,
}


class SourceEnhancement(NamedTuple):
    """The phase and blood enhancement of a source, from which a transform is computed."""

    phase: str
    blood_enhancement_hu: float


@dataclass
class PhaseTransform:
    """A per-tissue enhancement scale and offset, indexed by `Tissue`, and the class label of the result."""

    label: str  # a phase, ENHANCED or NON_TORSO
    enhancement_scale: np.ndarray = field(default_factory=lambda: np.ones(len(Tissue)))  # per tissue
    offset_hu: np.ndarray = field(default_factory=lambda: np.zeros(len(Tissue)))

    @classmethod
    def from_dose(cls, label: str, dose: float) -> "PhaseTransform":
        """Create a transform that multiplies the enhancement of every tissue by `dose`."""
        return cls(label, enhancement_scale=np.full(len(Tissue), dose))


def simulate_dose_change(enhancement: SourceEnhancement, rng: Generator) -> PhaseTransform:
    """Simulate the source's phase at another contrast dose or tube voltage."""
    min_venous_dose = np.clip(MIN_VENOUS_ENHANCEMENT_HU / enhancement.blood_enhancement_hu, 0.6, 0.95)
    min_dose = {VENOUS: min_venous_dose, ARTERIAL: 0.7}.get(enhancement.phase, 0.8)
    return PhaseTransform.from_dose(enhancement.phase, np.exp(rng.uniform(np.log(min_dose), np.log(1.35))))


def simulate_ambiguous_aorta(enhancement: SourceEnhancement, rng: Generator) -> PhaseTransform:
    """Simulate a weak arterial or strong venous scan, whose phase only organs other than the aorta indicate."""
    return PhaseTransform.from_dose(
        enhancement.phase, np.clip(rng.uniform(*AMBIGUOUS_ENHANCEMENT_HU) / enhancement.blood_enhancement_hu, 0.45, 1.5)
    )


def simulate_late_arterial(enhancement: SourceEnhancement, rng: Generator) -> PhaseTransform:
    """Simulate an arterial scan seconds later: the aorta is past its peak, and the portal vein is enhancing."""
    transform = PhaseTransform(ARTERIAL)
    transform.enhancement_scale[_ARTERY_TISSUES] = min(rng.uniform(140, 260) / enhancement.blood_enhancement_hu, 1)
    transform.offset_hu[list(_LATE_ARTERIAL_ENHANCEMENT_HU)] = rng.uniform(0.2, 1) * np.array(
        list(_LATE_ARTERIAL_ENHANCEMENT_HU.values())
    )
    return transform


def simulate_arterial_from_venous(enhancement: SourceEnhancement, rng: Generator) -> PhaseTransform:
    """Simulate a venous scan seconds before its acquisition, which adds many patients to the late arterial stage."""
    transform = PhaseTransform.from_dose(ARTERIAL, rng.uniform(0.5, 0.8))
    transform.enhancement_scale[[Tissue.LIVER, Tissue.VEIN, Tissue.MEDULLA]] = rng.uniform(0.1, 0.5, 3)
    transform.enhancement_scale[Tissue.PORTAL_VEIN] = rng.uniform(0.3, 0.9)
    transform.enhancement_scale[[Tissue.CORTEX, Tissue.SPLEEN, Tissue.PANCREAS]] = rng.uniform(0.8, 1.25, 3)
    transform.enhancement_scale[_ARTERY_TISSUES] = 1
    transform.offset_hu[_ARTERY_TISSUES] = rng.uniform(50, 230)
    return transform


def _sample_borderline_dose(enhancement: SourceEnhancement, rng: Generator) -> float:
    """Return a dose factor that enhances the blood by 95-165 HU. Both sides of the boundary share this distribution."""
    return np.clip(rng.uniform(95, 165) / enhancement.blood_enhancement_hu, 0.6, 1.7)


def simulate_borderline_arterial(enhancement: SourceEnhancement, rng: Generator) -> PhaseTransform:
    """Simulate the end of the arterial phase: the portal vein is fully enhanced, the aorta only 40-80 HU denser."""
    transform = PhaseTransform.from_dose(ARTERIAL, _sample_borderline_dose(enhancement, rng))
    transform.enhancement_scale[[Tissue.LIVER, Tissue.VEIN, Tissue.MEDULLA]] *= rng.uniform(0.45, 0.85, 3)
    transform.enhancement_scale[[Tissue.CORTEX, Tissue.SPLEEN, Tissue.PANCREAS]] *= rng.uniform(0.9, 1.3, 3)
    transform.offset_hu[_ARTERY_TISSUES] = rng.uniform(45, 90)
    return transform


def simulate_borderline_venous(enhancement: SourceEnhancement, rng: Generator) -> PhaseTransform:
    """Simulate the start of the venous phase: the aorta equals the portal vein, and the liver is still enhancing."""
    transform = PhaseTransform.from_dose(VENOUS, _sample_borderline_dose(enhancement, rng))
    transform.enhancement_scale[[Tissue.LIVER, Tissue.VEIN, Tissue.MEDULLA]] *= rng.uniform(0.7, 1.0, 3)
    transform.offset_hu[_ARTERY_TISSUES] = rng.uniform(0, 22)
    return transform


def simulate_low_dose_venous(enhancement: SourceEnhancement, rng: Generator) -> PhaseTransform:
    """Simulate a venous scan at a low contrast dose.

    Blood enhancement is as low as at equilibrium, but the portal vein is denser than the aorta, and the kidneys are not
    as dense as in a delayed scan.
    """
    transform = PhaseTransform.from_dose(
        VENOUS, np.clip(rng.uniform(*LOW_DOSE_VENOUS_ENHANCEMENT_HU) / enhancement.blood_enhancement_hu, 0.3, 1)
    )
    transform.offset_hu[Tissue.PORTAL_VEIN] = rng.uniform(0, 25)
    transform.offset_hu[_KIDNEY_TISSUES] = rng.uniform(0, 15)
    return transform


def simulate_delayed_from_venous(enhancement: SourceEnhancement, rng: Generator) -> PhaseTransform:
    """Simulate a venous scan minutes later.

    Vessels are slightly denser than the liver. The kidneys are homogeneous, denser than blood, and often excreting.
    """
    is_excreting = rng.random() < 0.65
    blood_enhancement_hu = rng.uniform(*(EXCRETORY_ENHANCEMENT_HU if is_excreting else EQUILIBRIUM_ENHANCEMENT_HU))
    return _create_delayed_transform(
        enhancement, min(blood_enhancement_hu, 0.8 * enhancement.blood_enhancement_hu), is_excreting, rng
    )


def simulate_high_dose_delayed(enhancement: SourceEnhancement, rng: Generator) -> PhaseTransform:
    """Simulate a delayed scan with blood as dense as in many venous scans.

    Only the kidneys, which are even denser and excreting, indicate the phase.
    """
    return _create_delayed_transform(
        enhancement, rng.uniform(*HIGH_DOSE_DELAYED_ENHANCEMENT_HU), is_excreting=True, rng=rng
    )


def _create_delayed_transform(
    enhancement: SourceEnhancement, blood_enhancement_hu: float, is_excreting: bool, rng: Generator
) -> PhaseTransform:
    transform = PhaseTransform.from_dose(DELAYED, blood_enhancement_hu / enhancement.blood_enhancement_hu)
    transform.enhancement_scale[[Tissue.LIVER, Tissue.OTHER, Tissue.MUSCLE]] *= rng.uniform(0.9, 1.3)
    transform.enhancement_scale[Tissue.PORTAL_VEIN] *= rng.uniform(0.75, 1.0)
    transform.enhancement_scale[Tissue.BOWEL] = rng.uniform(min(transform.enhancement_scale[Tissue.BOWEL], 1), 1)
    transform.enhancement_scale[_KIDNEY_TISSUES] = rng.uniform(0.1, 0.25)
    _set_delayed_kidney_offsets(transform, blood_enhancement_hu, is_excreting, rng)
    return transform


def simulate_non_contrast(enhancement: SourceEnhancement, rng: Generator) -> PhaseTransform:
    """Remove the source's enhancement, which adds many patients to the non-contrast class."""
    return PhaseTransform.from_dose(
        NON_CONTRAST, rng.uniform(0, 0.05) if enhancement.phase in (ARTERIAL, VENOUS, ENHANCED) else 1.0
    )


def simulate_random_phase(enhancement: SourceEnhancement, rng: Generator) -> PhaseTransform:
    """Simulate a random phase on any torso, so that neither the patient nor the body region predicts the phase."""
    transform = simulate_non_contrast(enhancement, rng)
    transform.label = sample_by_weight(rng, _RANDOM_PHASE_WEIGHTS)
    enhancement_hu = compute_enhancement_hu(transform.label, phase_progress=rng.random()) * rng.lognormal(
        0, 0.1, len(Tissue)
    )
    enhancement_hu[[Tissue.RENAL_SINUS, Tissue.BLADDER]] = 0
    blood_enhancement_hu = max(enhancement_hu[Tissue.AORTA], 1)
    dose_ranges = {
        ARTERIAL: (0.5, 1.5),
        VENOUS: (max(MIN_VENOUS_ENHANCEMENT_HU / blood_enhancement_hu, 0.65), 1.6),
        DELAYED: (0.7, 1.2),
    }
    transform.offset_hu = enhancement_hu * rng.uniform(*dose_ranges.get(transform.label, (0, 0)))
    if transform.label == DELAYED:
        _set_delayed_kidney_offsets(
            transform, transform.offset_hu[Tissue.AORTA], is_excreting=rng.random() < 0.65, rng=rng
        )
    return transform


def simulate_non_torso_dose(enhancement: SourceEnhancement, rng: Generator) -> PhaseTransform:
    """Scale the enhancement of a non-torso source by a random dose."""
    return PhaseTransform.from_dose(NON_TORSO, rng.uniform(0.6, 1.5))


def _set_delayed_kidney_offsets(
    transform: PhaseTransform, blood_enhancement_hu: float, is_excreting: bool, rng: Generator
) -> None:
    # While blood enhancement is still near the venous range, real kidneys are 40-90 HU denser than blood.
    above_blood_hu = rng.uniform(40, 90) if blood_enhancement_hu > 55 else rng.uniform(5, 80)
    retained_enhancement_hu = (
        transform.enhancement_scale[Tissue.CORTEX] * 110 if transform.enhancement_scale[Tissue.CORTEX] < 1 else 0
    )
    transform.offset_hu[_KIDNEY_TISSUES] = max(
        blood_enhancement_hu + above_blood_hu + 10 - retained_enhancement_hu, 0
    ) * np.array([1, rng.uniform(1, 1.25)])
    if is_excreting:
        transform.offset_hu[Tissue.RENAL_SINUS] = rng.uniform(180, 900)
        transform.offset_hu[Tissue.BLADDER] = rng.choice([0, rng.uniform(100, 600)])


class TissueVariation(NamedTuple):
    """A condition that shifts a tissue's density by a value in the range `hu`, in any phase."""

    tissue: Tissue
    probability: float
    hu: tuple[float, float]


TISSUE_VARIATIONS = {
    "fat or iron in the liver": TissueVariation(Tissue.LIVER, probability=0.22, hu=(-35, 12)),
    "a very fatty liver": TissueVariation(Tissue.LIVER, probability=0.03, hu=(-70, -30)),
    "oral contrast": TissueVariation(Tissue.BOWEL, probability=0.25, hu=(60, 450)),
    "wasted muscle": TissueVariation(Tissue.MUSCLE, probability=0.25, hu=(-25, 6)),
    "stones, or urine from a test bolus": TissueVariation(Tissue.RENAL_SINUS, probability=0.03, hu=(100, 500)),
}


class SamplingRule(NamedTuple):
    """A transform factory, a filter for the sources that it applies to, and its relative sampling weight."""

    create_transform: Callable[[SourceEnhancement, Generator], PhaseTransform]
    source_filter: Callable[[Source], bool]
    weight: float
    annotated_slices_only: bool = False


def _match_real_scans(*phases: str) -> Callable[[Source], bool]:
    return lambda source: source.kind in (SourceKind.VOLUME, SourceKind.SINGLE_SLICES) and source.phase in phases


def _match_label_maps(kind: SourceKind, is_real: bool = True) -> Callable[[Source], bool]:
    return lambda source: source.kind is kind and source.has_label_map and bool(source.patient) == is_real


def _match_vessel_points(*phases: str) -> Callable[[Source], bool]:
    return lambda source: source.has_vessel_points and source.phase in phases


def _match_non_torso(is_real: bool) -> Callable[[Source], bool]:
    return lambda source: source.kind is SourceKind.NON_TORSO and bool(source.patient) == is_real


# For the first stage, when the real scans have no pseudo-labels yet.
LABEL_MAP_RULES = (
    SamplingRule(simulate_random_phase, _match_label_maps(SourceKind.VOLUME), weight=0.42),
    SamplingRule(simulate_random_phase, _match_label_maps(SourceKind.BODY), weight=0.45),
    SamplingRule(simulate_random_phase, _match_label_maps(SourceKind.BODY, is_real=False), weight=0.1),
    SamplingRule(
        simulate_dose_change, _match_vessel_points(ARTERIAL, VENOUS, DELAYED), weight=0.2, annotated_slices_only=True
    ),
)
VESSEL_POINT_RULES = (
    SamplingRule(
        simulate_dose_change, _match_vessel_points(ARTERIAL, VENOUS, DELAYED), weight=0.16, annotated_slices_only=True
    ),
    SamplingRule(simulate_arterial_from_venous, _match_vessel_points(VENOUS), weight=0.04, annotated_slices_only=True),
    SamplingRule(simulate_delayed_from_venous, _match_vessel_points(VENOUS), weight=0.04, annotated_slices_only=True),
    SamplingRule(
        simulate_random_phase, _match_vessel_points(ARTERIAL, VENOUS), weight=0.04, annotated_slices_only=True
    ),
    SamplingRule(
        simulate_non_contrast, _match_vessel_points(ARTERIAL, VENOUS), weight=0.04, annotated_slices_only=True
    ),
)
FULL_SCAN_RULES = (
    SamplingRule(simulate_dose_change, _match_real_scans(NON_CONTRAST), weight=0.11),
    SamplingRule(simulate_dose_change, _match_real_scans(ARTERIAL), weight=0.1),
    SamplingRule(simulate_dose_change, _match_real_scans(VENOUS), weight=0.16),
    SamplingRule(simulate_dose_change, _match_real_scans(DELAYED), weight=0.015),
    SamplingRule(simulate_dose_change, _match_real_scans(ENHANCED), weight=0.015),
    SamplingRule(simulate_ambiguous_aorta, _match_real_scans(ARTERIAL), weight=0.03),
    SamplingRule(simulate_ambiguous_aorta, _match_real_scans(VENOUS), weight=0.035),
    SamplingRule(simulate_late_arterial, _match_real_scans(ARTERIAL), weight=0.055),
    SamplingRule(simulate_arterial_from_venous, _match_real_scans(VENOUS), weight=0.03),
    SamplingRule(simulate_delayed_from_venous, _match_real_scans(VENOUS), weight=0.1),
    SamplingRule(simulate_high_dose_delayed, _match_real_scans(VENOUS), weight=0.02),
    SamplingRule(simulate_non_contrast, _match_real_scans(VENOUS, ARTERIAL), weight=0.05),
    SamplingRule(simulate_random_phase, _match_real_scans(NON_CONTRAST), weight=0.05),
    SamplingRule(simulate_random_phase, _match_real_scans(ARTERIAL, VENOUS, ENHANCED), weight=0.06),
    SamplingRule(simulate_random_phase, _match_label_maps(SourceKind.VOLUME), weight=0.05),
    SamplingRule(simulate_random_phase, _match_label_maps(SourceKind.BODY), weight=0.07),
    SamplingRule(simulate_random_phase, _match_label_maps(SourceKind.BODY, is_real=False), weight=0.03),
    SamplingRule(simulate_non_torso_dose, _match_non_torso(is_real=True), weight=0.04),
    SamplingRule(simulate_non_torso_dose, _match_non_torso(is_real=False), weight=0.03),
)
# The heads learn the decision boundaries between phases, so borderline cases are oversampled for them.
HEAD_RULES = (
    *FULL_SCAN_RULES,
    SamplingRule(simulate_borderline_arterial, _match_real_scans(VENOUS), weight=0.14),
    SamplingRule(simulate_borderline_venous, _match_real_scans(VENOUS), weight=0.06),
    SamplingRule(simulate_low_dose_venous, _match_real_scans(VENOUS), weight=0.16),
)


class TransformSample(NamedTuple):
    """A sampled source, its candidate slices and the transform to apply to them."""

    source_index: int
    slice_indices: np.ndarray  # candidates, as indices into the dataset
    transform: PhaseTransform


class TransformSampler:
    """A sampler of sources and transforms according to `rules`. Call `map_tissues` on `dataset` first."""

    def __init__(self, dataset: SliceDataset, rules: Sequence[SamplingRule]) -> None:
        self.dataset = dataset
        self._source_samplers = {rule: SourceSampler(dataset, rule.source_filter) for rule in rules}
        self._rule_weights: Mapping[SamplingRule, float] = {
            rule: rule.weight for rule in rules if self._source_samplers[rule]
        }
        self._source_enhancements = [
            SourceEnhancement(source.phase, self._measure_blood_enhancement_hu(index))
            for index, source in enumerate(dataset.sources)
        ]

    def draw_sample(self, rng: Generator) -> TransformSample:
        """Draw a rule, a matching source and a transform, then add random per-tissue variation to the transform."""
        rule = sample_by_weight(rng, self._rule_weights)
        source_index = self._source_samplers[rule].draw_source_index(rng)
        transform = rule.create_transform(self._source_enhancements[source_index], rng)
        transform.enhancement_scale = transform.enhancement_scale * rng.lognormal(0, 0.07, len(Tissue))
        transform.offset_hu = transform.offset_hu + rng.normal(0, 3, len(Tissue))
        # Bone density ranges from that of an infant or an elderly woman to that at a low tube voltage.
        transform.enhancement_scale[Tissue.BONE] = rng.uniform(0.55, 1.25)
        for variation in TISSUE_VARIATIONS.values():
            if rng.random() < variation.probability:
                transform.offset_hu[variation.tissue] += rng.uniform(*variation.hu)
        return TransformSample(
            source_index,
            self._sample_annotated_slices(source_index, rng)
            if rule.annotated_slices_only
            else self.dataset.get_slice_indices(source_index),
            transform,
        )

    def _sample_annotated_slices(self, source_index: int, rng: Generator) -> np.ndarray:
        portal_indices = self.dataset.find_labeled_slices(source_index, Tissue.PORTAL_VEIN)
        aortic_indices = self.dataset.find_labeled_slices(source_index, Tissue.AORTA)
        return (
            portal_indices
            if not len(aortic_indices) or (len(portal_indices) and rng.random() < _PORTAL_SLICES_PROBABILITY)
            else aortic_indices
        )

    def _measure_blood_enhancement_hu(self, source_index: int) -> float:
        slice_indices = self.dataset.get_slice_indices(source_index)
        aorta_hu = self.dataset.decode_hu(slice_indices)[self.dataset.tissues[slice_indices] == Tissue.AORTA]
        if len(aorta_hu) < 15:
            return DEFAULT_VENOUS_ENHANCEMENT_HU
        return float(max(float(np.percentile(aorta_hu, 65)) - UNENHANCED_HU[Tissue.AORTA], MIN_VENOUS_ENHANCEMENT_HU))
