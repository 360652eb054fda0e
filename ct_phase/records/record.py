"""The record: one volume's result, with the same keys in the pipeline, in JSON Lines and in CSV."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, overload

from ct_phase.errors import UsageError
from ct_phase.filesystem.files import File
from ct_phase.phases import parse_header_label
from ct_phase.records.matching import find_scan
from ct_phase.scans.scan import Origin, Rejection, Scan

FORMAT_VERSION = 2

Status = Literal["ok", "review", "skipped", "error"]
STATUSES = OK, REVIEW, SKIPPED, ERROR = ("ok", "review", "skipped", "error")

LiverCoverage = Literal["whole", "part", "none"]

# To add a key, insert it here and declare its type below. In records stored without it, its value is null.
KEYS = (
    *("id", "model", "source", "study_uid", "series_uid", "series_number", "series_description", "part"),
    *("n_slices", "slice_spacing_mm", "coverage_mm"),
    *("status", "label", "score", "scores", "reason", "warnings", "header_label"),
    *("codes", "organs", "regions", "liver_coverage", "stage", "evidence", "seconds_after_injection"),
    # `format_version` is last and never empty, so that a truncated CSV row is detectable.
    *("acquisition_time_s", "study", "stamp", "format_version"),
)
TextKey = Literal["id", "model", "source", "study"]
OptionalTextKey = Literal[
    "study_uid", "series_uid", "series_description", "label", "reason", "header_label", "stage", "evidence", "stamp"
]
IntegerKey = Literal["series_number", "part", "n_slices"]
DecimalKey = Literal["slice_spacing_mm", "coverage_mm", "score", "seconds_after_injection", "acquisition_time_s"]
ListKey = Literal["warnings", "codes"]


class Record(dict[str, Any]):
    """A dictionary with `KEYS`. The volume's files, which may be thousands, are attributes and are not stored."""

    patient_key: str | None = None  # a digest; None for a record that was read from a result file

    if TYPE_CHECKING:

        @overload  # type: ignore[no-overload-impl]
        def __getitem__(self, key: TextKey) -> str: ...
        @overload
        def __getitem__(self, key: OptionalTextKey) -> str | None: ...
        @overload
        def __getitem__(self, key: IntegerKey) -> int | None: ...
        @overload
        def __getitem__(self, key: DecimalKey) -> float | None: ...
        @overload
        def __getitem__(self, key: ListKey) -> list[str]: ...
        @overload
        def __getitem__(self, key: Literal["status"]) -> Status: ...
        @overload
        def __getitem__(self, key: Literal["scores"]) -> dict[str, float] | None: ...
        @overload
        def __getitem__(self, key: Literal["organs"]) -> dict[str, int | None] | None: ...
        @overload
        def __getitem__(self, key: Literal["regions"]) -> list[str] | None: ...
        @overload
        def __getitem__(self, key: Literal["liver_coverage"]) -> LiverCoverage | None: ...
        @overload
        def __getitem__(self, key: Literal["format_version"]) -> int: ...
        @overload
        def __getitem__(self, key: str) -> Any: ...

    @classmethod
    def from_origin(cls, origin: Origin, result_fields: Mapping[str, object]) -> "Record":
        """Build the record of the volume at `origin`. `result_fields` supplies the keys that `origin` does not."""
        origin_fields = {
            "id": origin.id,
            "source": origin.source,
            "study_uid": origin.study_uid,
            "series_uid": origin.series_uid,
            "series_number": origin.series_number,
            "series_description": origin.series_description,
            "part": origin.part,
            "header_label": parse_header_label(origin.series_description),
            "seconds_after_injection": origin.seconds_after_injection,
            "acquisition_time_s": origin.acquisition_time_s,
            "study": origin.study,
        }
        fields = {**result_fields, **origin_fields, "format_version": FORMAT_VERSION}
        record = cls({key: fields.get(key) for key in KEYS})
        record.origin, record.patient_key = origin.strip_file_contents(), origin.patient_key
        return record

    def copy_with(self, **values: object) -> "Record":
        """Return a copy of this record, for the same volume, with `values` replaced."""
        record = copy(self)
        record.update(values)
        return record

    @cached_property
    def origin(self) -> Origin:
        """The volume's origin. For a record from a result file, the headers under `source` are read to find it."""
        from ct_phase.sources.discovery import find_scans  # lazy, so that the parent process needs no pydicom

        return find_record_volume(self, list(find_scans(self["source"]))).origin

    @property
    def files(self) -> tuple[File, ...]:
        return self.origin.files

    @property
    def sop_instance_uids(self) -> tuple[str, ...]:
        """The SOPInstanceUID of each of `files`, as stored in the header. Empty for formats other than DICOM."""
        return self.origin.instance_uids

    @property
    def disagrees_with_header(self) -> bool:
        """Whether `header_label` and `label` are both set and differ, regardless of the status."""
        return self["label"] is not None and self["header_label"] not in (None, self["label"])


def find_record_volume(record: Record, scans: Sequence[Scan | Rejection]) -> Scan | Rejection:
    """Return the volume of `record` among the `scans` under its source, or raise UsageError."""
    if (volume := find_scan(record, scans)) is None:
        raise UsageError(f"{record['source']} no longer holds the volume {record['id']}; run predict again")
    return volume
