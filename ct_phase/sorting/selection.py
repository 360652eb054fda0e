"""Selects the volumes to write, and gives the exclusion reason for each of the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ct_phase.records.ordering import best_volumes, find_missing_anatomy
from ct_phase.records.record import OK, REVIEW, Record
from ct_phase.results.corrections import EXCLUDE, MatchedCorrections


@dataclass(frozen=True)
class SelectionCriteria:
    """The conditions that a volume must meet to be written."""

    phases: Sequence[str]  # if not empty, only each study's best volume of each phase is selected
    required_anatomy: Sequence[str]
    corrections: MatchedCorrections

    def get_exclusion_reason(self, record: Record) -> str | None:
        """Return why `record` is excluded regardless of the other volumes of its study; None if it is eligible."""
        if record["status"] not in (OK, REVIEW):
            return record["reason"]
        if self.corrections.by_id.get(record["id"]) == EXCLUDE:
            return "excluded in review"
        if self.phases and record["status"] == REVIEW:
            return f"it needs review: {record['reason']}"
        if self.phases and record["label"] not in self.phases:
            return f"it is {record['label']}"
        if missing := find_missing_anatomy(record, self.required_anatomy):
            if record["liver_coverage"] is None:
                return "what it covers was not measured"
            return f"it does not cover the {' or the '.join(missing).replace('liver', 'whole liver')}"
        return None

    def find_excluded_volumes(self, records: Sequence[Record], unconvertible: Mapping[str, str]) -> dict[str, str]:
        """Return the exclusion reasons of `records`, by id. `unconvertible` has the conversion failures, by id."""
        reasons = {
            record["id"]: reason
            for record in records
            if (reason := self.get_exclusion_reason(record) or unconvertible.get(record["id"]))
        }
        if self.phases:
            eligible = [record for record in records if record["id"] not in reasons]
            best_ids = {record["id"] for phase in self.phases for record in best_volumes(eligible, phase)}
            reasons |= {
                record["id"]: f"its study has a better {record['label']} volume"
                for record in eligible
                if record["id"] not in best_ids
            }
        return reasons
