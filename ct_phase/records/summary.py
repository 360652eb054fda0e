"""The counts that are reported at the end of a run."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from ct_phase.records.record import ERROR, OK, REVIEW, STATUSES, Record


@dataclass
class Summary:
    """Record counts of one run. `str()` formats them for the terminal."""

    statuses: Counter[str] = field(default_factory=Counter)
    phases: Counter[str] = field(default_factory=Counter)  # of the records that are `ok`
    header_claims: int = 0  # labeled records whose header names a phase
    header_disagreements: int = 0
    disagreements_in_review: int = 0
    volumes: int = 0
    passed_over: int = 0  # ignored files, which are neither a scan nor an error
    unlisted_count: int = 0  # rows of series that a server has neither listed nor reported as deleted

    @classmethod
    def from_records(cls, records: Iterable[Record], ignored_file_count: int = 0) -> "Summary":
        """Count `records`. `ignored_file_count` is the number of files that are neither a scan nor an error."""
        summary = cls(passed_over=ignored_file_count)
        for record in records:
            summary.add_record(record)
        return summary

    def add_record(self, record: Record) -> None:
        self.statuses[record["status"]] += 1
        self.volumes += record["n_slices"] is not None
        if label := record["label"]:
            self.phases.update([label] if record["status"] == OK else [])
            self.header_claims += record["header_label"] is not None
            self.header_disagreements += record.disagrees_with_header
            self.disagreements_in_review += record.disagrees_with_header and record["status"] == REVIEW

    @property
    def failed(self) -> bool:
        """Whether the run had an error, found no volume, or got an incomplete listing from a server."""
        return self.statuses[ERROR] > 0 or self.volumes == 0 or self.unlisted_count > 0

    def __str__(self) -> str:
        lines = []
        if self.statuses:
            lines.append(
                "Status: "
                + ", ".join(f"{self.statuses[status]:,} {status}" for status in STATUSES if self.statuses[status])
            )
        if self.phases:
            lines.append("Phases: " + ", ".join(f"{count:,} {phase}" for phase, count in self.phases.items()))
        if self.header_claims:
            review_suffix = f" ({self.disagreements_in_review:,} in review)" if self.disagreements_in_review else ""
            counts = f"{self.header_disagreements:,} of {self.header_claims:,}"
            lines.append(f"Headers: {counts} that name a phase disagree{review_suffix}")
        if self.passed_over:
            lines.append(f"Passed over: {self.passed_over:,} other file(s), which are not scans")
        if self.unlisted_count:
            lines.append(
                f"Incomplete: the server did not list the series of {self.unlisted_count:,} previous row(s), "
                "and did not report them as deleted. The rows were kept"
            )
        if self.volumes == 0:
            lines.append("No CT volume was found.")
        return "\n".join(lines)
