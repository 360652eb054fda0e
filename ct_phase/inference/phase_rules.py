"""Checks a predicted phase against the measured organs, and derives its stage and its `evidence` text.

The thresholds are permissive: they detect confident but wrong predictions, and do not define phase boundaries.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ct_phase import phases
from ct_phase.findings import Finding, ReviewCode
from ct_phase.phases import ARTERIAL, DELAYED, NON_CONTRAST, VENOUS

HuByName = Mapping[str, int]  # see `Measurements`

MAX_NON_CONTRAST_BLOOD_HU, MAX_NON_CONTRAST_KIDNEY_HU = 68, 65
MAX_NON_CONTRAST_HEART_HU = 130  # a high percentile, which noise and calcium raise
MIN_ARTERIAL_BLOOD_HU, MIN_ARTERIAL_DIFFERENCE_HU = 120, 20  # the difference is aorta minus veins
MAX_ARTERIAL_LIVER_HU = 112
MIN_UNPAIRED_ARTERIAL_BLOOD_HU = 230  # without a vein or an organ to compare with, fainter blood may be venous
MAX_ARTERIAL_KIDNEY_TO_BLOOD_RATIO, MAX_ARTERIAL_LIVER_TO_BLOOD_RATIO = 0.7, 0.42
MIN_SPLIT_BOLUS_PORTAL_VEIN_HU, MIN_SPLIT_BOLUS_LIVER_HU, MAX_SPLIT_BOLUS_KIDNEY_TO_BLOOD_RATIO = 140, 85, 0.58
MIN_VENOUS_BLOOD_HU, MAX_VENOUS_DIFFERENCE_HU = 92, 30
DELAYED_BLOOD_RANGE_HU, MAX_DELAYED_DIFFERENCE_HU = (50, 120), 40
MIN_DELAYED_KIDNEY_HU = 70
MIN_LATE_KIDNEY_TO_BLOOD_RATIO = 1.3  # with dense urine, this ratio indicates a late scan at any dose
MIN_EXCRETORY_RENAL_PELVIS_HU, MIN_EXCRETORY_BLADDER_HU = 280, 120
MIN_LATE_ARTERIAL_PORTAL_VEIN_HU, PORTAL_TO_LIVER_DIFFERENCE_HU = 85, 20  # the difference is portal vein minus liver
MAX_CORTICOMEDULLARY_DIFFERENCE_HU = 15
# Real scans of adults have fat at -112 to -88 HU, and muscle at 22 to 64.
FAT_RANGE_HU, MUSCLE_RANGE_HU = (-116, -85), (35, 62)
MAX_FAT_TO_MUSCLE_HU = 185
MAX_CALIBRATION_CHECK_BLOOD_HU = 150  # calibration is checked only if the blood is below this value
MAX_SPREAD_HU = 70
MAX_AORTIC_SPREAD_FRACTION = 0.4  # of the aorta's HU, because a dense aorta has a blurred edge


class PhaseExplanation(NamedTuple):
    """The stage of a confirmed phase, and a description of the measurements that support it."""

    stage: str | None
    description: str


class PhaseCheck(NamedTuple):
    """The result of `check_phase`."""

    stage: str | None
    evidence: str | None
    review_reasons: list[Finding]


class _MissingOrganViolation(str):
    """A violation which states that a required organ was not found."""


def check_phase(hu: HuByName, label: str) -> PhaseCheck:
    """Check the phase `label` against the organ values in `hu`.

    A user-defined label has no rules: only the image quality is checked, and its evidence lists only the values.
    """
    review_reasons = [*_check_calibration(hu), *_check_streaks(hu)]
    if label not in _RULES:
        return PhaseCheck(None, _format_evidence(hu, None), review_reasons)
    iter_violations, explain_phase = _RULES[label]
    blood_hu = _get_blood_hu(hu)
    violation = (
        _MissingOrganViolation("no large artery was found")
        if blood_hu is None
        else next(iter_violations(hu, blood_hu), None)
    )
    if violation is None:
        stage, description = explain_phase(hu)
        return PhaseCheck(stage, _format_evidence(hu, description), review_reasons)
    if isinstance(violation, _MissingOrganViolation):
        review_reason = Finding(ReviewCode.ORGANS_NOT_FOUND, f"the organs cannot confirm {label}: {violation}")
    else:
        review_reason = Finding(ReviewCode.ORGANS_DISAGREE, f"the organs do not look {label}: {violation}")
    return PhaseCheck(None, _format_evidence(hu, violation), [*review_reasons, review_reason])


def _iter_non_contrast_violations(hu: HuByName, blood_hu: int) -> Iterator[str]:
    if blood_hu > MAX_NON_CONTRAST_BLOOD_HU:
        yield "the blood is denser than it is without contrast"
    if hu.get("kidney", 0) > MAX_NON_CONTRAST_KIDNEY_HU:
        yield "the kidneys are enhanced"
    if hu.get("heart", 0) > MAX_NON_CONTRAST_HEART_HU:
        yield "the heart holds contrast, as in a pulmonary angiogram"


def _iter_arterial_violations(hu: HuByName, blood_hu: int) -> Iterator[str]:
    if blood_hu < MIN_ARTERIAL_BLOOD_HU:
        yield "the arteries are faint"
    if (vein_hu := _get_vein_hu(hu)) is not None and blood_hu - vein_hu < MIN_ARTERIAL_DIFFERENCE_HU:
        yield "the veins have caught up with the arteries"
    if hu.get("liver", 0) > MAX_ARTERIAL_LIVER_HU:
        yield "the liver is already enhanced"
    if _is_split_bolus(hu, blood_hu):
        yield "the liver is enhancing while the aorta is far ahead of the kidneys, as after a split bolus"
    if vein_hu is None and blood_hu < MIN_UNPAIRED_ARTERIAL_BLOOD_HU and not _is_ahead_of_organs(hu, blood_hu):
        yield _MissingOrganViolation("there is contrast, but nothing in view tells arterial from venous")


def _iter_venous_violations(hu: HuByName, blood_hu: int) -> Iterator[str]:
    if not hu.keys() & {"portal_vein", "vena_cava", "liver", "iliac_vein"}:
        yield _MissingOrganViolation("neither the liver nor a large vein was found")
    if max(blood_hu, hu.get("portal_vein", 0)) < MIN_VENOUS_BLOOD_HU:
        yield "the blood is faint"
    if "kidney" in hu and hu["kidney"] <= MAX_NON_CONTRAST_KIDNEY_HU:
        yield "the kidneys are not enhanced"
    if blood_hu - hu.get("portal_vein", blood_hu) > MAX_VENOUS_DIFFERENCE_HU:
        yield "the aorta is still well ahead of the portal vein"
    if _is_late(hu, blood_hu):
        yield "the kidneys are excreting, and denser than the blood"


def _iter_delayed_violations(hu: HuByName, blood_hu: int) -> Iterator[str]:
    if "kidney" not in hu and not _is_excreting(hu):
        yield _MissingOrganViolation("neither a kidney nor dense urine was found")
    if not _is_excreting(hu) and hu["kidney"] < max(MIN_DELAYED_KIDNEY_HU, blood_hu):
        yield "the kidneys hold no more contrast than the blood"
    min_blood_hu, max_blood_hu = DELAYED_BLOOD_RANGE_HU
    if blood_hu < min_blood_hu:
        yield "the blood is not enhanced"
    portal_difference_hu = blood_hu - hu.get("portal_vein", blood_hu)
    if (blood_hu > max_blood_hu and not _is_late(hu, blood_hu)) or portal_difference_hu > MAX_DELAYED_DIFFERENCE_HU:
        yield "the arteries have not faded"


def _explain_non_contrast(hu: HuByName) -> PhaseExplanation:
    return PhaseExplanation(None, "the blood is not enhanced")


def _explain_arterial(hu: HuByName) -> PhaseExplanation:
    """Follow LI-RADS: the stage is late arterial once the portal vein is denser than the liver."""
    if not hu.keys() >= {"portal_vein", "liver"}:
        return PhaseExplanation(None, "the arteries are densely filled")
    if hu["portal_vein"] >= max(MIN_LATE_ARTERIAL_PORTAL_VEIN_HU, hu["liver"] + PORTAL_TO_LIVER_DIFFERENCE_HU):
        return PhaseExplanation(phases.LATE_ARTERIAL, "the portal vein is filling, but the aorta is still well ahead")
    return PhaseExplanation(phases.EARLY_ARTERIAL, "the arteries are filled, the portal vein not yet")


def _explain_venous(hu: HuByName) -> PhaseExplanation:
    """Report the nephrographic stage once the kidneys are homogeneous and the portal vein is close to the liver."""
    if not hu.keys() >= {"portal_vein", "liver"}:
        return PhaseExplanation(None, "the contrast has passed from the arteries into the organs")
    has_homogeneous_kidneys = (
        hu.keys() >= {"cortex", "medulla"} and hu["cortex"] - hu["medulla"] < MAX_CORTICOMEDULLARY_DIFFERENCE_HU
    )
    if has_homogeneous_kidneys and hu["portal_vein"] - hu["liver"] < 1.5 * PORTAL_TO_LIVER_DIFFERENCE_HU:
        return PhaseExplanation(phases.NEPHROGRAPHIC, "the vessels are fading, and the kidneys enhance evenly")
    return PhaseExplanation(phases.PORTAL_VENOUS, "the portal vein has caught up with the aorta")


def _explain_delayed(hu: HuByName) -> PhaseExplanation:
    if _is_excreting(hu):
        return PhaseExplanation(phases.EXCRETORY, "the blood has faded, and the urine is dense")
    return PhaseExplanation(phases.EQUILIBRIUM, "the blood has faded, and the kidneys still hold contrast")


_RULES: dict[str, tuple[Callable[[HuByName, int], Iterator[str]], Callable[[HuByName], PhaseExplanation]]] = {
    NON_CONTRAST: (_iter_non_contrast_violations, _explain_non_contrast),
    ARTERIAL: (_iter_arterial_violations, _explain_arterial),
    VENOUS: (_iter_venous_violations, _explain_venous),
    DELAYED: (_iter_delayed_violations, _explain_delayed),
}


def _get_blood_hu(hu: HuByName) -> int | None:
    return hu.get("aorta", hu.get("iliac_artery"))


def _get_vein_hu(hu: HuByName) -> int | None:
    """Return the venous HU. The vena cava is not used: the injection or the kidneys may enhance it early."""
    return hu.get("portal_vein", None if "aorta" in hu else hu.get("iliac_vein"))


def _is_ahead_of_organs(hu: HuByName, blood_hu: int) -> bool:
    """Return whether the kidneys or, without them, the liver were measured, and lag the arteries."""
    if "kidney" in hu:
        return hu["kidney"] < MAX_ARTERIAL_KIDNEY_TO_BLOOD_RATIO * blood_hu
    return "liver" in hu and hu["liver"] < MAX_ARTERIAL_LIVER_TO_BLOOD_RATIO * blood_hu


def _is_split_bolus(hu: HuByName, blood_hu: int) -> bool:
    """Return whether the aorta holds a second bolus. A single one reaches the kidneys before the liver."""
    return (
        hu.get("portal_vein", 0) >= MIN_SPLIT_BOLUS_PORTAL_VEIN_HU
        and hu.get("liver", 0) >= MIN_SPLIT_BOLUS_LIVER_HU
        and hu.get("kidney", blood_hu) < MAX_SPLIT_BOLUS_KIDNEY_TO_BLOOD_RATIO * blood_hu
    )


def _is_late(hu: HuByName, blood_hu: int) -> bool:
    """Return whether urine and kidneys indicate a late scan. Dense urine alone may be a stone or a test bolus."""
    return _is_excreting(hu) and hu.get("kidney", 0) >= MIN_LATE_KIDNEY_TO_BLOOD_RATIO * blood_hu


def _is_excreting(hu: HuByName) -> bool:
    return (
        hu.get("renal_pelvis", 0) >= MIN_EXCRETORY_RENAL_PELVIS_HU or hu.get("bladder", 0) >= MIN_EXCRETORY_BLADDER_HU
    )


def _check_calibration(hu: HuByName) -> Iterator[Finding]:
    """Yield a finding if fat and muscle together indicate miscalibrated HU.

    Either tissue alone may be atypical in a patient. An offset shifts both in the same direction, and shading increases
    their difference.
    """
    if not hu.keys() >= {"fat", "muscle"} or (_get_blood_hu(hu) or 0) >= MAX_CALIBRATION_CHECK_BLOOD_HU:
        return
    fat_hu, muscle_hu = hu["fat"], hu["muscle"]
    is_offset = (fat_hu > FAT_RANGE_HU[1] and muscle_hu > MUSCLE_RANGE_HU[1]) or (
        fat_hu < FAT_RANGE_HU[0] and muscle_hu < MUSCLE_RANGE_HU[0]
    )
    if is_offset or muscle_hu - fat_hu > MAX_FAT_TO_MUSCLE_HU:
        text = f"its HU seem to be off: fat reads {fat_hu} and muscle {muscle_hu}, where about -100 and 50 are usual"
        yield Finding(ReviewCode.MISCALIBRATED, text)


def _check_streaks(hu: HuByName) -> Iterator[Finding]:
    is_aorta_heterogeneous = hu.get("aorta_spread", 0) > max(
        MAX_SPREAD_HU, MAX_AORTIC_SPREAD_FRACTION * hu.get("aorta", 0)
    )
    if is_aorta_heterogeneous or hu.get("muscle_spread", 0) > MAX_SPREAD_HU:
        yield Finding(ReviewCode.STREAKED, "streaks or noise make its HU too uneven to rely on")


def _format_evidence(hu: HuByName, conclusion: str | None) -> str | None:
    names = ["aorta" if "aorta" in hu else "iliac_artery", "portal_vein", "liver", "kidney"]
    value_texts = [f"{name.replace('_', ' ')} {hu[name]}" for name in names if name in hu]
    if not value_texts:
        return None
    value_texts[0] = f"{value_texts[0].capitalize()} HU"
    return ", ".join(value_texts) + (f": {conclusion}." if conclusion else ".")
