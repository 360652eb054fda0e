"""Findings: the errors, skip reasons, review reasons and warnings of a volume. They determine a record's status.

Each code is the lower-case name of its enum member. Programs depend on the codes, so never rename a member.
docs/records.md lists them.
"""

from collections.abc import Iterable
from enum import StrEnum, auto
from typing import NamedTuple


class ErrorCode(StrEnum):
    """Why a volume cannot be read. Sets the status `error`."""

    UNREACHABLE = auto()
    DAMAGED = auto()
    UNSUPPORTED = auto()
    OVER_LIMIT = auto()
    BAD_GEOMETRY = auto()
    CRASHED = auto()
    TIMED_OUT = auto()
    MODEL_FAILED = auto()
    INCOMPLETE_LISTING = auto()
    INTERNAL_ERROR = auto()


class SkipCode(StrEnum):
    """Why an input is not a CT volume in HU. Sets the status `skipped`."""

    NOT_CT = auto()
    NOT_HU = auto()
    TOO_FEW_SLICES = auto()
    BOLUS_MONITORING = auto()


class ReviewCode(StrEnum):
    """Why a prediction is not accepted. Sets the status `review`."""

    UNSURE = auto()
    UNKNOWN_ANATOMY = auto()
    SHORT_COVERAGE = auto()
    ODD_FIELD_OF_VIEW = auto()
    NO_BONE = auto()
    STEEP_TILT = auto()
    GUESSED_GEOMETRY = auto()
    MIXED_PASSES = auto()
    SPANS_PAUSE = auto()
    VIRTUAL_NON_CONTRAST = auto()
    UNUSUAL_ENERGY = auto()
    AXES_MISFIT = auto()
    ZERO_FILLED = auto()
    SUBTRACTION = auto()
    ORGANS_DISAGREE = auto()
    ORGANS_NOT_FOUND = auto()
    MISCALIBRATED = auto()
    STREAKED = auto()
    IDENTICAL_SLICES = auto()


class WarningCode(StrEnum):
    """A recoverable problem. Does not change the status."""

    RESLICED = auto()
    UNEVEN_SPACING = auto()
    TILTED = auto()
    NO_ORIENTATION = auto()
    PLACED_BY_LOCATION = auto()
    DAMAGED_SLICES = auto()
    UNPLACED_SLICES = auto()
    DUPLICATE_SLICES = auto()
    REPEATED_POSITIONS = auto()
    STRAY_SLICES = auto()
    UID_PER_SLICE = auto()
    REGISTRATION_FILL = auto()


FindingCode = ErrorCode | SkipCode | ReviewCode | WarningCode


class Finding(NamedTuple):
    """One problem of a volume: a stable code and a description."""

    code: FindingCode
    text: str  # human-readable and may change between releases; quotes no patient tag


def get_finding_texts(findings: Iterable[Finding], code_type: type[FindingCode]) -> list[str]:
    """Return the texts of the `findings` whose code is a member of the enum `code_type`."""
    return [finding.text for finding in findings if isinstance(finding.code, code_type)]
