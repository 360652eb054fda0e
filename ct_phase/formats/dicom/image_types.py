"""Distinguishes CT slices from the other objects in a study."""

import math
import re

from pydicom import config
from pydicom.uid import UID

from ct_phase.formats.dicom.tags import Tags

_MODALITY_DESCRIPTIONS = {
    "MR": "an MR image",
    "PT": "a PET image",
    "SR": "a structured report",
    "SEG": "a segmentation",
    "RTSTRUCT": "a radiotherapy structure set",
    "RTDOSE": "a radiotherapy dose",
    "PR": "a presentation state",
}
# Values of ImageType, FrameType and VolumeBasedCalculationTechnique, both standard (PS3.3 C.8.2.1.1.1, C.8.16.1,
# C.8.16.2.1.3) and vendor-specific.
_IMAGE_TYPE_PATTERNS = {
    "a localizer": r"LOCALIZER|SCOUT|TOPOGRAM|(?<!REF )SURVIEW",
    "a screenshot": r"SCREEN ?SAVE|SCREENSHOT|REF SURVIEW|DOSE INFO|PROTOCOL",
    "an intensity projection (MIP)": r"MIP|MINIP|MAXIMUM|MINIMUM|MAX IP|MIN IP|VRT|PROJECTION IMAGE|PJN",
    "a rendering": r"VOLUME RENDER|SURFACE RENDER",
    "a perfusion map": r"R?CB[FV]|R?MTT|R?TTP|TMAX",
    "an iodine or other material map": r"IODINE|MAT (SPECIFIC|FRACTIONAL|MODIFIED|VALUE BASED)|EFF ATOMIC NUM"
    r"|ELECTRON DENSITY",
    "a subtraction image": r"SUBTRACTION",
}
# Many workstations state the derived image type only in SeriesDescription. "Iodine" alone may just name the contrast
# agent.
_SERIES_DESCRIPTION_PATTERNS = {
    "an iodine or other material map": r"IODINE (MAP|DENSITY|OVERLAY|NO WATER|WATER)|WATER IODINE|Z ?EFF(ECTIVE)?",
    "a perfusion map": r"PERFUSION MAP|CB[FV]|MTT",
}
_PROJECTION_WORD = re.compile(r"(?<![A-Z])((THIN|THICK)?MIPS?|MINIP)(?![A-Z])")
_SOURCE_WORD = re.compile(r"(?<![A-Z])(SOURCES?|SRC|FOR|F[UÜ]E?R|POUR|PARA|PER)(?![A-Z])")
_MAX_SOURCE_THICKNESS_MM = 3.0
_NON_HU_UNITS = re.compile(r"MG ?/? ?(ML|CM3)|UG ?/ ?CM3|Z_EFF|^EDW?$|^PCT$|^OD$")  # RescaleType, PS3.3 C.11.1.1.2


def is_dicomdir(tags: Tags) -> bool:
    """Return whether `tags` belong to a DICOMDIR, which only lists files that the directory walk finds anyway."""
    return tags.get_ascii("MediaStorageSOPClassUID") == "1.2.840.10008.1.3.10"


def find_skip_reason(tags: Tags) -> str | None:
    """Return the reason why the object is not a CT slice in HU, or None if it is one."""
    kind = _detect_non_ct_kind(tags)
    return f"{kind}, not a CT volume" if kind else None


def _detect_non_ct_kind(tags: Tags) -> str | None:
    modality = tags.get_ascii("Modality").upper()
    sop_class = _get_sop_class_name(tags)
    if modality in _MODALITY_DESCRIPTIONS:
        return _MODALITY_DESCRIPTIONS[modality]
    if sop_class and "CT Image" not in sop_class and "Secondary Capture" not in sop_class:
        return f"an object of class {sop_class}"
    if modality != "CT" and "CT Image" not in sop_class and re.fullmatch("[A-Z]{2,8}", modality):
        return f"an image of modality {modality}"
    image_type = tags.get_ascii("FrameType") or tags.get_ascii("ImageType")
    if re.search(r"\bSBI\b", image_type) or re.match(r"SBI\b", tags.get_text("SeriesDescription")):
        return "Philips' spectral base data (SBI)"
    if "Secondary Capture" in sop_class and not (
        tags.get_bytes("ImagePositionPatient") and tags.get_bytes("PixelSpacing")
    ):
        return "a screenshot (secondary capture)"
    if (tags.get_unsigned("SamplesPerPixel") or 1) > 1 or "COLOR" in tags.get_ascii("PhotometricInterpretation"):
        return "a colour (RGB) image"
    if (tags.get_unsigned("BitsAllocated") or 16) <= 8:
        return "an 8-bit picture"
    if kind := _find_matching_kind(
        _IMAGE_TYPE_PATTERNS, f"{image_type} {tags.get_ascii('VolumeBasedCalculationTechnique')}"
    ):
        return kind
    if kind := _detect_kind_from_description(tags, is_original=image_type.startswith("ORIGINAL")):
        return kind
    if image_type.startswith("DERIVED") and "PERFUSION" in image_type:
        return "a perfusion map"
    if _NON_HU_UNITS.search(tags.get_ascii("RescaleType").upper()):
        return "an iodine or other material map"
    return None


def _detect_kind_from_description(tags: Tags, is_original: bool) -> str | None:
    """Return the non-CT image kind that SeriesDescription indicates, or None.

    The description of an original series often names a projection that is to be derived from it.
    """
    description = tags.get_text("SeriesDescription").upper()
    is_thin = (tags.get_decimal("SliceThickness") or math.inf) <= _MAX_SOURCE_THICKNESS_MM
    is_source = is_original and (is_thin or _SOURCE_WORD.search(description))
    if _PROJECTION_WORD.search(description) and not is_source:
        return "an intensity projection (MIP)"
    return _find_matching_kind(_SERIES_DESCRIPTION_PATTERNS, description)


def _get_sop_class_name(tags: Tags) -> str:
    """Return the SOP class name, or "" for a private or malformed UID, which does not indicate the object type."""
    name = UID(tags.get_ascii("SOPClassUID") or tags.get_ascii("MediaStorageSOPClassUID"), config.IGNORE).name
    return name if " Storage" in name else ""


def _find_matching_kind(patterns: dict[str, str], text: str) -> str | None:
    words = re.sub(r"[^A-Z]+", " ", text.upper())
    return next((kind for kind, pattern in patterns.items() if re.search(rf"\b({pattern})\b", words)), None)
