"""Identifies a received instance, and names its file in the spool.

The name is INSTANCE_KEY-SEQUENCE.dcm. All versions of an instance have the same key, and the latest has the highest
sequence number. Files are therefore immutable, and deleting one by name cannot delete a later version.
"""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ct_phase.errors import UnreadableError
from ct_phase.formats.dicom.frames import is_real_uid
from ct_phase.formats.dicom.headers import compute_patient_key
from ct_phase.formats.dicom.tags import HeaderParser
from ct_phase.utils.hashing import compute_digest

INSTANCE_SUFFIX = ".dcm"


class InstanceIdentity(NamedTuple):
    """The keys that identify an instance and its study."""

    key: str
    study_uid: str | None  # None if it is malformed
    # Anonymizers may give several patients the same study UID. Derived from PatientID, so it is never persisted.
    study_patient_key: tuple[str, str | None]


def parse_identity(content: bytes, parser: HeaderParser) -> InstanceIdentity:
    """Return the identity of the DICOM file `content`. Raises UnreadableError, or a parser error, if it is invalid."""
    tags = parser.parse_file(io.BytesIO(content), len(content)).tags
    if not tags.get_ascii("SOPInstanceUID"):
        raise UnreadableError("it has no SOPInstanceUID")
    # Anonymizers may also repeat SOPInstanceUID, and a different slice must not be treated as a new version.
    key = compute_digest(
        *map(tags.get_ascii, ("SOPInstanceUID", "SeriesInstanceUID")),
        *map(tags.get_integer, ("InstanceNumber", "AcquisitionNumber")),
        tags.get_decimals("ImagePositionPatient", 3),
    )
    study_uid = tags.get_ascii("StudyInstanceUID")
    return InstanceIdentity(key, study_uid if is_real_uid(study_uid) else None, (study_uid, compute_patient_key(tags)))


def read_identity(path: Path) -> InstanceIdentity:
    return parse_identity(path.read_bytes(), HeaderParser())


def format_file_name(instance_key: str, sequence_number: int) -> str:
    return f"{instance_key}-{sequence_number}{INSTANCE_SUFFIX}"


def get_instance_key(file_name: str) -> str:
    return file_name.partition("-")[0]


def get_sequence_number(file_name: str) -> int:
    return int(file_name.removesuffix(INSTANCE_SUFFIX).partition("-")[2])


def find_latest_versions(file_names: Iterable[str]) -> set[str]:
    """Return the file name with the highest sequence number for each instance key in `file_names`."""
    return set({get_instance_key(name): name for name in sorted(file_names, key=get_sequence_number)}.values())
