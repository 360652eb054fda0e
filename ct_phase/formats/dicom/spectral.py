"""Detects spectral images, which resemble conventional CT but alter the iodine contrast (PS3.17 JJJJ.4)."""

import re
from typing import NamedTuple

from ct_phase.findings import Finding, ReviewCode
from ct_phase.formats.dicom.tags import Tags

REFERENCE_RANGE_KEV = (55.0, 80.0)  # iodine attenuates about as it does at 90-140 kV

# Standard terms (PS3.3 C.8.2.1.1.1, C.11.1.1.2), then vendor terms.
_UNENHANCED = r"NON ?(CON|ENH)\w*|UNENH\w*|PRE ?CON\w*|NATI\w*|NC|(SIN|SEM|SENZA|SANS) \w+|BASALE?"
_MATERIAL_REMOVED = re.compile(
    rf"VNC|\b(MAT REMOVED|HU MOD|VNI|PURE CALCIUM|IODINE (REMOV|SUPPRESS)\w+"
    rf"|VIRT\w* ?({_UNENHANCED})|({_UNENHANCED}) VIRT\w+"
    r"|VUE(?! (AXIALE|CORONALE|FRONTALE|SAGITTALE|D ENSEMBLE)))\b"  # also French for "view"
)
_MONOENERGETIC = re.compile(r"\b(VMI|MONO ?E|MONO ?ENERG\w*|MONOCHROMATIC|MONO PLUS|KEV)\b")
_NUMBER = r"(\d{2,3}(?:[.,]\d+)?)"
_ENERGY_WITH_UNIT = re.compile(rf"(?<![\d.]){_NUMBER}[ _-]?KEV")
_ENERGY_AFTER_WORD = re.compile(
    rf"(?<![A-Z])(?:VMI|ME|MONO(?: ?E|\+|ENERGETIC)?(?: PLUS)?)[ _-]?{_NUMBER}"
    r"(?![\d.]|[ _-]?(?:MM|KVP?|S|SEC)(?![A-Z]))"
)


class SpectralProperties(NamedTuple):
    """The spectral reconstruction type of an image. The defaults describe conventional CT."""

    is_material_removed: bool = False
    is_monoenergetic: bool = False
    energy_kev: float | None = None

    def find_review_reason(self) -> Finding | None:
        """Return a finding if the image may not show the contrast phase of the scan, or None."""
        min_kev, max_kev = REFERENCE_RANGE_KEV
        if self.is_material_removed:
            text = "a virtual non-contrast or other material-removed image, which does not show the scan's phase"
            return Finding(ReviewCode.VIRTUAL_NON_CONTRAST, text)
        if self.energy_kev is not None and not min_kev <= self.energy_kev <= max_kev:
            text = (
                f"a monoenergetic image at {self.energy_kev:g} keV; "
                f"a phase is claimed at {min_kev:g}-{max_kev:g} keV only"
            )
            return Finding(ReviewCode.UNUSUAL_ENERGY, text)
        if self.is_monoenergetic and self.energy_kev is None:
            return Finding(ReviewCode.UNUSUAL_ENERGY, "a monoenergetic image whose energy (keV) is not given")
        return None


def get_declared_energy_kev(tags: Tags) -> float | None:
    """Return MonoenergeticEnergyEquivalent, or None if it is missing."""
    characteristics = tags.get_first_item("MultienergyCTCharacteristicsSequence")
    return (characteristics or tags).get_double("MonoenergeticEnergyEquivalent")


def parse_spectral_properties(tags: Tags) -> SpectralProperties:
    """Derive the spectral properties from the image type, RescaleType, descriptions and declared energy."""
    image_type = tags.get_ascii("FrameType") or tags.get_ascii("ImageType")
    texts = (
        image_type,
        tags.get_ascii("RescaleType"),
        tags.get_text("SeriesDescription"),
        tags.get_text("ImageComments"),
    )
    text = " | ".join(texts).upper()
    words = re.sub(r"[^A-Z|]+", " ", text)
    energy_match = _ENERGY_WITH_UNIT.search(text) or _ENERGY_AFTER_WORD.search(text)
    return SpectralProperties(
        is_material_removed=bool(_MATERIAL_REMOVED.search(words)),
        is_monoenergetic=bool(_MONOENERGETIC.search(words)),
        energy_kev=get_declared_energy_kev(tags)
        or (float(energy_match[1].replace(",", ".")) if energy_match else None),
    )
