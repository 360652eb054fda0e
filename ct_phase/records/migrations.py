"""Migrates a record stored by any release to the current format."""

import os
import re
from collections.abc import Mapping
from typing import Any

from ct_phase.errors import UsageError
from ct_phase.filesystem.walking import is_container_path
from ct_phase.findings import ErrorCode, FindingCode, ReviewCode, SkipCode, WarningCode
from ct_phase.organs import ORGANS_BY_NAME
from ct_phase.records.record import ERROR, FORMAT_VERSION, KEYS, REVIEW, SKIPPED, STATUSES, Record
from ct_phase.scans.scan import compute_study_name

FORMAT_1_KEYS = KEYS[: KEYS.index("codes")]  # every release writes these keys
_REQUIRED_KEYS, _EMPTY_RECORD = set(FORMAT_1_KEYS), dict.fromkeys(KEYS)

# Format 1 has no codes. These patterns match the messages that it stored, so they must never change. The first match
# applies.
_FORMAT_1_ERRORS: dict[FindingCode, str] = {
    ErrorCode.CRASHED: "the decoder crashed",
    ErrorCode.TIMED_OUT: "took more than",
    ErrorCode.MODEL_FAILED: "the model's output",
    ErrorCode.OVER_LIMIT: "the limit of|more memory",
    ErrorCode.DAMAGED: "too few|truncated|is empty|impossible size|positions for",
    ErrorCode.UNSUPPORTED: "is not DICOM|encrypted|an archive|neither a file|an input is",
    ErrorCode.BAD_GEOMETRY: "spacing|position|perpendicular",
    ErrorCode.UNREACHABLE: "",
}
_FORMAT_1_SKIP_REASONS: dict[FindingCode, str] = {
    SkipCode.TOO_FEW_SLICES: "^too few slices",
    SkipCode.NOT_HU: "in HU|^a blank|^a label mask|^noise",
    SkipCode.NOT_CT: "",
}
_FORMAT_1_REVIEW_REASONS: dict[FindingCode, str] = {
    ReviewCode.UNKNOWN_ANATOMY: "^anatomy",
    ReviewCode.SHORT_COVERAGE: "^it covers only",
    ReviewCode.ODD_FIELD_OF_VIEW: "^its field of view",
    ReviewCode.NO_BONE: "^it shows no bone",
    ReviewCode.STEEP_TILT: "^slices are tilted",
    ReviewCode.GUESSED_GEOMETRY: "^PixelSpacing|^the slices have no positions",
    ReviewCode.MIXED_PASSES: "^the series revisits",
    ReviewCode.UNSURE: "",
}
_FORMAT_1_WARNINGS: dict[FindingCode, str] = {
    WarningCode.RESLICED: "^resliced to axial",
    WarningCode.UNEVEN_SPACING: "^gaps or uneven",
    WarningCode.TILTED: "^slices are tilted",
    WarningCode.NO_ORIENTATION: "^ImageOrientationPatient|^the file gives no orientation",
    WarningCode.PLACED_BY_LOCATION: "placed by SliceLocation$",
    WarningCode.UNPLACED_SLICES: "without ImagePositionPatient$",
    WarningCode.DUPLICATE_SLICES: "duplicate copies of slices$",
    WarningCode.REPEATED_POSITIONS: "at repeated positions$",
    WarningCode.DAMAGED_SLICES: "",
}


def migrate_record(stored: Mapping[str, Any]) -> Record:
    """Return `stored` as a record with all current keys, plus any user-defined keys.

    Raises ValueError if `stored` is not a record, and UsageError if a newer release wrote it.
    """
    if isinstance(stored, Record):
        return stored
    if not isinstance(stored, Mapping) or not stored.keys() >= _REQUIRED_KEYS:
        raise ValueError(f"expected an object with the keys {', '.join(FORMAT_1_KEYS)}")
    if missing_keys := [key for key in ("id", "model", "source") if not isinstance(stored[key], str)]:
        raise ValueError(f"{missing_keys[0]} is missing or is not a string")
    if stored["status"] not in STATUSES:
        raise ValueError(f"status must be one of {', '.join(STATUSES)}; got {stored['status']!r}")
    record = Record(_EMPTY_RECORD, **stored)
    record["warnings"], record["codes"] = record["warnings"] or [], record["codes"] or []
    if record["organs"] and record["organs"].keys() != ORGANS_BY_NAME.keys():  # a later release has more organs
        record["organs"] = dict.fromkeys(ORGANS_BY_NAME) | record["organs"]
    record["format_version"] = record["format_version"] or 1
    if record["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"these results have format_version {record['format_version']}, from a newer ct-phase; "
            f"this release reads up to {FORMAT_VERSION}, so upgrade to read them"
        )
    if record["format_version"] == 1:
        record["codes"] = record["codes"] or _infer_format_1_codes(record)
        record["study"] = record["study"] or _infer_format_1_study(record)
    return record


def _infer_format_1_codes(record: Record) -> list[str]:
    def find_code(text: str, patterns: dict[FindingCode, str]) -> str:
        return next(code.value for code, pattern in patterns.items() if re.search(pattern, text))

    reason, status = record["reason"] or "", record["status"]
    codes = [find_code(text, _FORMAT_1_REVIEW_REASONS) for text in reason.split("; ")] if status == REVIEW else []
    if status in (ERROR, SKIPPED):
        codes = [find_code(reason, _FORMAT_1_ERRORS if status == ERROR else _FORMAT_1_SKIP_REASONS)]
    return codes + [find_code(text, _FORMAT_1_WARNINGS) for text in record["warnings"]]


def _infer_format_1_study(record: Record) -> str:
    source = record["source"]
    is_container = not record["study_uid"] and is_container_path(source)
    return compute_study_name(record["study_uid"], source if is_container else os.path.dirname(source))
