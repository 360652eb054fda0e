"""Builds a DICOM structured report (Comprehensive SR) from the records of a study."""

import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pydicom
from highdicom import sr
from pydicom import Dataset, uid
from pydicom.datadict import dictionary_VR
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from ct_phase.formats.dicom.generated_uids import generate_uid
from ct_phase.organs import ORGANS_BY_NAME
from ct_phase.records.record import OK, Record
from ct_phase.service.study_state import Volume
from ct_phase.version import VERSION

CODING_SCHEME_DESIGNATOR = "99CTPHASE"  # private; the standard has no template for a contrast phase
SERIES_NUMBER = 9901

_CONTAINS, _MODIFIES = sr.RelationshipTypeValues.CONTAINS, sr.RelationshipTypeValues.HAS_CONCEPT_MOD
_HOUNSFIELD_UNIT = Code("[hnsf'U]", "UCUM", "Hounsfield unit")
# A report requires these attributes, even if they are empty. Anonymizers may remove them.
_REQUIRED_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("StudyID", "StudyDate", "StudyTime", "AccessionNumber", "ReferringPhysicianName"),
)
_TEXT_KEYWORDS = (
    *("PatientID", "PatientName", "IssuerOfPatientID"),
    *("StudyID", "StudyDescription", "AccessionNumber", "ReferringPhysicianName"),
)
# Scanners write "U" for an unknown sex, and anonymizers write arbitrary dates. Either would make the report invalid.
_DATE_PATTERN = r"[12]\d{3}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_VALUE_PATTERNS = {
    "PatientSex": "[MFO]",
    "PatientBirthDate": _DATE_PATTERN,
    "StudyDate": _DATE_PATTERN,
    "StudyTime": r"\d{2,6}(\.\d+)?",
}


def build_report(study: str, volumes: Sequence[Volume], image_path: Path, model: str) -> bytes | None:
    """Return the SR file for the `volumes` of the study with the key `study`; None if none has valid UIDs.

    The patient's and the study's attributes are copied from the instance at `image_path`.
    """
    volumes = [volume for volume in volumes if volume.record["study_uid"] and volume.record["series_uid"]]
    if not volumes:
        return None
    header = _read_study_header(image_path)
    references = [[_create_image_reference(volume.record, *uids) for uids in volume.references] for volume in volumes]
    root = _create_container("Contrast phases", relationship=None)
    root.ContentSequence = [
        sr.TextContentItem(codes.DCM.AlgorithmName, "ct-phase (not a medical device)", _MODIFIES),
        sr.TextContentItem(codes.DCM.AlgorithmVersion, _to_ascii(f"{VERSION}, {model}"), _MODIFIES),
        *(_create_volume_item(volume.record, images) for volume, images in zip(volumes, references, strict=True)),
    ]
    first_image, *other_images = {image.SOPInstanceUID: image for images in references for image in images}.values()
    header.update(first_image)
    report = sr.ComprehensiveSR(
        evidence=[header, *other_images],
        content=root,
        series_instance_uid=generate_uid("reports", study),
        series_number=SERIES_NUMBER,
        sop_instance_uid=generate_uid("report", [(volume.record, sorted(volume.files)) for volume in volumes]),
        instance_number=1,
        manufacturer="ct-phase",
        software_versions=VERSION,
        series_description="Contrast phases",
        is_complete=True,
    )
    scheme = Dataset()
    scheme.CodingSchemeDesignator, scheme.CodingSchemeName = CODING_SCHEME_DESIGNATOR, "ct-phase"
    report.CodingSchemeIdentificationSequence = [scheme]
    _copy_text_attributes(image_path, report)
    report.save_as(content := io.BytesIO(), enforce_file_format=True)
    return content.getvalue()


def _read_study_header(image_path: Path) -> Dataset:
    """Read only the attributes that assign the report to the study; others could copy the scanner's invalid values."""
    header = pydicom.dcmread(image_path, specific_tags=[*_REQUIRED_KEYWORDS, "IssuerOfPatientID", "StudyDescription"])
    for keyword in _REQUIRED_KEYWORDS:
        header.setdefault(keyword, "")
    for keyword, pattern in _VALUE_PATTERNS.items():
        if not re.fullmatch(pattern, str(header[keyword].value)):
            header[keyword].value = ""
    return header


def _copy_text_attributes(image_path: Path, report: Dataset) -> None:
    """Copy text attributes as bytes with their character set: decoding corrupts a name if that set is misdeclared."""
    image = pydicom.dcmread(image_path, specific_tags=["SpecificCharacterSet", *_TEXT_KEYWORDS])
    report.pop("SpecificCharacterSet", None)
    if image.get("SpecificCharacterSet"):
        report.SpecificCharacterSet = image.SpecificCharacterSet
    for keyword in _TEXT_KEYWORDS:
        if keyword in image and (value := image.get_item(keyword).value):
            report.add_new(keyword, dictionary_VR(keyword), value)


def _to_ascii(text: str) -> str:
    """Replace non-ASCII characters, so that generated `text` is valid in the character set of any image."""
    return text.encode("ascii", "replace").decode()


def _create_image_reference(record: Record, sop_class_uid: str, sop_instance_uid: str) -> Dataset:
    image = Dataset()
    image.StudyInstanceUID, image.SeriesInstanceUID = record["study_uid"], record["series_uid"]
    image.SOPClassUID, image.SOPInstanceUID = sop_class_uid or uid.CTImageStorage, sop_instance_uid
    return image


def _create_volume_item(record: Record, images: Sequence[Dataset]) -> sr.ContainerContentItem:
    volume = _create_container("Volume", _CONTAINS)
    volume.ContentSequence = [
        sr.UIDRefContentItem(codes.DCM.SeriesInstanceUID, record["series_uid"], _CONTAINS),
        *_iter_result_items(record),
        *(_create_density_item(organ, hu) for organ, hu in (record["organs"] or {}).items() if hu is not None),
        *(
            sr.ImageContentItem(
                codes.DCM.SourceOfMeasurement, image.SOPClassUID, image.SOPInstanceUID, relationship_type=_CONTAINS
            )
            for image in images
        ),
    ]
    return volume


def _iter_result_items(record: Record) -> Iterator[sr.ContentItem]:
    """Yield the result items of `record`. Phase and stage require the status `ok`, as readers may miss the status."""
    is_accepted = record["status"] == OK
    coded_values = {
        "Status": record["status"],
        "Phase": is_accepted and record["label"],
        "Stage": is_accepted and record["stage"],
    }
    for name, value in coded_values.items():
        if isinstance(value, str):
            yield sr.CodeContentItem(_create_private_code(name), _create_private_code(value), _CONTAINS)
    for name, text in {"Reason": record["reason"], "Evidence": record["evidence"]}.items():
        if text:
            yield sr.TextContentItem(_create_private_code(name), _to_ascii(text), _CONTAINS)


def _create_density_item(organ: str, hu: int) -> sr.NumContentItem:
    code_value, code_meaning = ORGANS_BY_NAME[organ].snomed_code
    item = sr.NumContentItem(codes.DCM.AttenuationCoefficient, hu, _HOUNSFIELD_UNIT, relationship_type=_CONTAINS)
    item.ContentSequence = [
        sr.CodeContentItem(codes.SCT.FindingSite, Code(code_value, "SCT", code_meaning), _MODIFIES),
        sr.CodeContentItem(codes.DCM.Derivation, codes.SCT.Median, _MODIFIES),
    ]
    return item


def _create_container(name: str, relationship: sr.RelationshipTypeValues | None) -> sr.ContainerContentItem:
    return sr.ContainerContentItem(
        _create_private_code(name), is_content_continuous=False, relationship_type=relationship
    )


def _create_private_code(meaning: str) -> Code:
    return Code(meaning.upper().replace(" ", "-"), CODING_SCHEME_DESIGNATOR, meaning)
