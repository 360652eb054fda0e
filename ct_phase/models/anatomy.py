"""Output classes of the organ encoder: the tissue of each pixel, and the body level of each slice."""

from enum import IntEnum


class Tissue(IntEnum):
    """A tissue class. The values are the channel indices of a model's tissue maps, so they must never change."""

    OTHER = 0
    BONE = 1
    AORTA = 2
    ARTERY = 3  # includes the heart chambers
    VEIN = 4  # in the abdomen, the vena cava
    PORTAL_VEIN = 5  # includes the splenic vein
    LIVER = 6
    SPLEEN = 7
    PANCREAS = 8  # includes the myocardium, which enhances similarly
    CORTEX = 9
    MEDULLA = 10
    RENAL_SINUS = 11  # contains the calyces, into which the kidney excretes contrast
    BLADDER = 12
    BOWEL = 13
    MUSCLE = 14  # of the back and the hips
    HEPATIC_VEIN = 15  # labeled only in the phantom, so a model segments it as liver


MAPPED_TISSUE_COUNT = len(Tissue) - 1


class Level(IntEnum):
    """A craniocaudal position that is independent of patient size. It is linear in mm between these landmarks."""

    ISCHIUM = 0
    ILIAC_CREST = 1
    LIVER_DOME = 2
    LUNG_APEX = 3


ADULT_MM_PER_LEVEL = 200.0
LIVER_LEVELS = (1.25, 2.0)  # where long vessels are measured: from below the porta hepatis to the liver dome
