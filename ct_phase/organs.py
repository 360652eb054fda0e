"""The organs that a record reports, and the body regions. To add an organ, add a row to `ORGANS`."""

from collections.abc import Mapping
from typing import NamedTuple

from ct_phase.models.anatomy import LIVER_LEVELS, Level, Tissue
from ct_phase.phases import PHASES

KIDNEY_LEVELS = (0.75, 1.95)
REGIONS = {
    "chest": (Level.LIVER_DOME, Level.LUNG_APEX),
    "abdomen": (Level.ILIAC_CREST, Level.LIVER_DOME),
    "pelvis": (Level.ISCHIUM, Level.ILIAC_CREST),
}


class MeasurementSpec(NamedTuple):
    """Parameters for measuring one anatomical structure.

    Pixel counts refer to the tissue maps, whose pixels are 4 to 5 mm wide in an adult. Levels are in `Level` units.
    """

    tissues: tuple[Tissue, ...]
    min_pixels: int
    min_confidence: float  # the median probability of the pixels that are measured
    levels: tuple[float, float] = (-0.3, 3.2)
    preferred_levels: tuple[float, float] | None = None  # used if enough of the structure lies there
    # Fraction of the candidate pixels to measure. The rest form the boundary, which blurs with adjacent tissue.
    core_fraction: float = 0.5
    max_pixels: int | None = None  # for a thin vessel, in which only this many pixels are free of adjacent tissue
    max_spread_hu: float | None = None  # blood is uniform, unlike a tumor or lipiodol


class Organ(NamedTuple):
    """An organ that records report: its measurement parameters, display settings and SNOMED code."""

    name: str  # key in a record's `organs`
    measurement: MeasurementSpec
    color: str  # in figures and in the viewer
    # Reference range by phase, for display only. docs/organs.md gives the source.
    reference_hu: Mapping[str, tuple[int, int]]
    snomed_code: tuple[str, str]  # the code value and meaning, for the structured report


def _map_phases(*ranges_hu: tuple[int, int]) -> dict[str, tuple[int, int]]:
    """Map each of `PHASES` (non-contrast, arterial, venous, delayed) to the corresponding range in `ranges_hu`."""
    return dict(zip(PHASES, ranges_hu, strict=True))


ORGANS = (
    Organ(
        "aorta",
        MeasurementSpec(
            (Tissue.AORTA,), min_pixels=8, min_confidence=0.8, levels=(0.8, 3.0), preferred_levels=LIVER_LEVELS
        ),
        color="#ef4444",
        reference_hu=_map_phases((25, 55), (125, 495), (95, 250), (50, 115)),
        snomed_code=("15825003", "Aorta"),
    ),
    Organ(
        "portal_vein",
        MeasurementSpec(
            (Tissue.PORTAL_VEIN,), min_pixels=8, min_confidence=0.9, levels=(1.15, 1.85), max_pixels=8, max_spread_hu=55
        ),
        color="#06b6d4",
        reference_hu=_map_phases((25, 55), (50, 195), (90, 270), (35, 100)),
        snomed_code=("32764006", "Portal vein"),
    ),
    Organ(
        "vena_cava",
        MeasurementSpec(
            (Tissue.VEIN,),
            min_pixels=12,
            min_confidence=0.85,
            levels=(0.9, 2.1),
            preferred_levels=LIVER_LEVELS,
            max_pixels=14,
            max_spread_hu=70,
        ),
        color="#6366f1",
        reference_hu=_map_phases((25, 50), (45, 135), (75, 155), (50, 100)),
        snomed_code=("64131007", "Inferior vena cava"),
    ),
    Organ(
        "liver",
        MeasurementSpec((Tissue.LIVER,), min_pixels=120, min_confidence=0.9, levels=(0.9, 2.25), core_fraction=0.7),
        color="#eab308",
        reference_hu=_map_phases((40, 65), (50, 105), (75, 145), (45, 95)),
        snomed_code=("10200004", "Liver"),
    ),
    Organ(
        "spleen",
        MeasurementSpec((Tissue.SPLEEN,), min_pixels=50, min_confidence=0.9, levels=(1.0, 2.2), core_fraction=0.6),
        color="#d946ef",
        reference_hu=_map_phases((35, 55), (70, 175), (100, 165), (55, 100)),
        snomed_code=("78961009", "Spleen"),
    ),
    Organ(
        "kidney",
        MeasurementSpec(
            (Tissue.CORTEX, Tissue.MEDULLA),
            min_pixels=60,
            min_confidence=0.85,
            levels=KIDNEY_LEVELS,
            core_fraction=0.75,
        ),
        color="#22c55e",
        reference_hu=_map_phases((10, 45), (40, 220), (70, 260), (40, 190)),
        snomed_code=("64033007", "Kidney"),
    ),
)
ORGANS_BY_NAME = {organ.name: organ for organ in ORGANS}

# Only the phase rules use these, so no record reports them.
RULE_STRUCTURES = {
    "cortex": MeasurementSpec((Tissue.CORTEX,), min_pixels=30, min_confidence=0.6, levels=KIDNEY_LEVELS),
    "medulla": MeasurementSpec((Tissue.MEDULLA,), min_pixels=15, min_confidence=0.55, levels=KIDNEY_LEVELS),
    "iliac_artery": MeasurementSpec((Tissue.ARTERY, Tissue.AORTA), min_pixels=5, min_confidence=0.6, levels=(0.1, 1.1)),
    "iliac_vein": MeasurementSpec((Tissue.VEIN,), min_pixels=8, min_confidence=0.7, levels=(0.1, 1.1)),
    "bladder": MeasurementSpec((Tissue.BLADDER,), min_pixels=40, min_confidence=0.8, levels=(0.0, 0.8)),
    "muscle": MeasurementSpec((Tissue.MUSCLE,), min_pixels=150, min_confidence=0.85),
}
MEASUREMENT_SPECS = {organ.name: organ.measurement for organ in ORGANS} | RULE_STRUCTURES
