"""Contrast enhancement of each tissue over time."""

import numpy as np

from ct_phase.models.anatomy import Tissue
from ct_phase.phases import ARTERIAL, DELAYED, NON_CONTRAST, STAGES, VENOUS

STAGE_ORDER = [stage for phase_stages in STAGES.values() for stage in phase_stages]
# The range of each phase, as fractional indices into STAGE_ORDER. Human readers disagree in the gaps between ranges.
STAGE_SPANS = {ARTERIAL: (0.0, 1.2), VENOUS: (1.85, 3.0), DELAYED: (3.9, 5.0)}

# Unenhanced HU, then the enhancement at each stage. Large organs and vessels follow published means over NIH and VinDr
# scans, with the late arterial stage adjusted toward the training scans; the rest follows textbook physiology.
_TISSUE_HU = {
    Tissue.OTHER: (50, 2, 6, 10, 12, 12, 8),
    Tissue.BONE: (170, 3, 8, 15, 12, 10, 6),
    Tissue.AORTA: (42, 290, 220, 120, 88, 57, 30),
    Tissue.ARTERY: (42, 290, 220, 120, 88, 57, 30),
    Tissue.VEIN: (40, 15, 52, 85, 74, 52, 29),
    Tissue.PORTAL_VEIN: (40, 20, 98, 128, 88, 55, 28),
    Tissue.LIVER: (55, 3, 25, 56, 42, 28, 14),
    Tissue.SPLEEN: (47, 45, 100, 78, 56, 38, 21),
    Tissue.PANCREAS: (40, 35, 72, 58, 44, 31, 17),
    Tissue.CORTEX: (33, 110, 165, 160, 130, 84, 55),
    Tissue.MEDULLA: (30, 15, 48, 110, 132, 90, 68),
    Tissue.RENAL_SINUS: (5, 0, 0, 0, 0, 60, 650),
    Tissue.BLADDER: (8, 0, 0, 0, 0, 0, 220),
    Tissue.BOWEL: (32, 15, 32, 42, 34, 26, 14),
    Tissue.MUSCLE: (50, 2, 6, 10, 12, 12, 8),
    Tissue.HEPATIC_VEIN: (40, 0, 12, 126, 88, 54, 28),
}
UNENHANCED_HU = np.array([_TISSUE_HU[tissue][0] for tissue in Tissue], np.float32)
_ENHANCEMENT_HU = np.array([_TISSUE_HU[tissue][1:] for tissue in Tissue], np.float32)


def compute_enhancement_hu(phase: str, phase_progress: float = 0.5) -> np.ndarray:
    """Return the HU above unenhanced tissue, indexed by `Tissue`.

    `phase_progress` is 0 at the start of `phase` and 1 at its end.
    """
    if phase == NON_CONTRAST:
        return np.zeros(len(Tissue), np.float32)
    position = float(np.interp(phase_progress, (0, 1), STAGE_SPANS[phase]))
    index = min(int(position), len(STAGE_ORDER) - 2)
    return _ENHANCEMENT_HU[:, index] + np.float32(position - index) * (
        _ENHANCEMENT_HU[:, index + 1] - _ENHANCEMENT_HU[:, index]
    )
