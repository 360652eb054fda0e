"""The results of every reader: a `Scan`, or a `Rejection` with the reason why the input is not a usable scan."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ct_phase.errors import UnreadableError
from ct_phase.filesystem.files import File
from ct_phase.findings import ErrorCode, Finding, ReviewCode, WarningCode, get_finding_texts
from ct_phase.scans.plane_stack import Decoder, PlaneStack
from ct_phase.utils.hashing import compute_digest

AIR_HU = -1000.0


class UnusedFile(NamedTuple):
    """A file that belongs to a series but to none of its volumes."""

    file: File
    reason: str


@dataclass(frozen=True)
class Origin:
    """The identifiers and source files of a volume. Contains no patient tag."""

    id: str
    source: str
    files: tuple[File, ...] = ()  # DICOM files in slice position order; for other formats, the header file first
    study_uid: str | None = None
    series_uid: str | None = None
    series_number: int | None = None
    series_description: str | None = None
    part: int | None = None
    seconds_after_injection: float | None = None
    acquisition_time_s: float | None = None  # since midnight
    patient_key: str | None = None  # distinguishes patients; never stored
    study_qualifier: str = ""  # separates the studies of patients who share a study UID
    instance_uids: tuple[str, ...] = ()  # one per DICOM file
    unused_files: tuple[UnusedFile, ...] = ()

    def derive_part_origin(self, part: int) -> "Origin":
        """Return the origin of volume `part` of a file or series that contains several volumes."""
        return replace(self, id=f"{self.id}-{part}", part=part)

    def strip_file_contents(self) -> "Origin":
        """Return the origin without the content of in-memory files, so that a record does not retain that memory."""
        if not self.files or self.files[0].content is None:
            return self
        return replace(self, files=tuple(file._replace(content=None) for file in self.files), unused_files=())

    @property
    def study(self) -> str:
        """The study name, as computed by `compute_study_name`."""
        directory = self.source if len(self.instance_uids) > 1 else os.path.dirname(self.source)
        return compute_study_name(self.study_uid, directory, self.study_qualifier)


def compute_study_name(study_uid: str | None, directory: str, qualifier: str = "") -> str:
    """Return a digest-based study name. Without a `study_uid`, all volumes in `directory` form one study.

    `qualifier` separates the studies of patients who share a study UID.
    """
    return f"study-{compute_digest((study_uid or os.path.abspath(directory)) + qualifier)[:12]}"


class Extent(NamedTuple):
    """The geometry of a volume. The field names are record keys."""

    n_slices: int
    slice_spacing_mm: float
    coverage_mm: float


@dataclass(frozen=True)
class Rejection:
    """An input that cannot be read or is not a CT volume, and the cause."""

    origin: Origin
    cause: Finding  # has an `ErrorCode` or a `SkipCode`
    extent: Extent | None = None  # set if the geometry was read before the rejection
    findings: tuple[Finding, ...] = ()

    @property
    def status(self) -> str:
        return "error" if isinstance(self.cause.code, ErrorCode) else "skipped"

    @property
    def reason(self) -> str:
        return self.cause.text


@dataclass(frozen=True)
class Scan:
    """One volume as axial slices in HU, from the feet to the head.

    Slices are in radiological orientation: anterior at the top, the patient's right on the left.
    """

    origin: Origin
    positions_mm: np.ndarray  # ascending
    pixel_spacing_mm: tuple[float, float]  # between rows, between columns
    decode: Decoder
    instance_numbers: Sequence[int | None] | None = None
    findings: tuple[Finding, ...] = ()  # from the headers; decoding may add more
    # True if there are no per-slice positions, so that mixed passes can be detected only from the pixels.
    is_bare_array: bool = False
    stored: PlaneStack | None = None  # the planes in their stored orientation

    def __len__(self) -> int:
        return len(self.positions_mm)

    @property
    def slice_spacing_mm(self) -> float:
        """The median distance between adjacent slices, or 0 for a single slice."""
        return float(np.median(np.diff(self.positions_mm))) if len(self) > 1 else 0.0

    @property
    def coverage_mm(self) -> float:
        """The distance from the first slice to the last, plus one slice spacing."""
        return float(np.ptp(self.positions_mm)) + self.slice_spacing_mm

    @property
    def extent(self) -> Extent:
        return Extent(len(self), round(self.slice_spacing_mm, 3), round(self.coverage_mm, 1))

    @property
    def warnings(self) -> list[str]:
        return get_finding_texts(self.findings, WarningCode)

    @property
    def review_reasons(self) -> list[str]:
        return get_finding_texts(self.findings, ReviewCode)

    def copy_with_findings(self, *findings: Finding) -> "Scan":
        """Return a copy with `findings` appended and duplicates removed."""
        return replace(self, findings=tuple(dict.fromkeys((*self.findings, *findings))))

    def get_instance_number(self, index: int) -> int | None:
        """Return the DICOM InstanceNumber of the slice at `index`, or None if it is unknown."""
        return self.instance_numbers[index] if self.instance_numbers else None

    def iter_slices(self, indices: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield `(index, image)` for each slice in `indices` that can be decoded, in any order."""
        return (decoded for decoded in self.decode(indices) if not isinstance(decoded, Finding))

    def find_nonblank_range(self) -> range:
        """Return the slice indices without the end slices that contain only air. Decodes every slice."""
        indices = [index for index, hu in self.iter_slices(range(len(self))) if hu.max() > AIR_HU]
        return range(min(indices), max(indices) + 1) if indices else range(len(self))

    def read(self, indices: Sequence[int] | None = None) -> np.ndarray:
        """Return the slices at `indices` (default: all) as float32 HU of shape (slices, rows, columns).

        Raises `UnreadableError` if one of them cannot be decoded.
        """
        indices = range(len(self)) if indices is None else indices
        slices, findings = {}, []
        for decoded in self.decode(sorted(set(indices))):
            if isinstance(decoded, Finding):
                findings.append(decoded)
            else:
                slices[decoded[0]] = decoded[1]
        if len(slices) < len(set(indices)):
            raise UnreadableError("; ".join(get_finding_texts(findings, WarningCode)))
        return np.stack([slices[index] for index in indices])
