"""The state of the review page: results, their corrections, and the queue of volumes that need review."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from enum import StrEnum, auto
from functools import cached_property
from itertools import islice
from pathlib import Path

from ct_phase.apps.volumes import (
    Json,
    describe_header_mismatch,
    describe_volume,
    format_phase_label,
    format_volume_name,
)
from ct_phase.errors import UsageError
from ct_phase.phases import sort_phase_labels
from ct_phase.records.matching import VolumeMatcher, get_item_key
from ct_phase.records.record import KEYS, OK, REVIEW, STATUSES, Record
from ct_phase.records.timing import compute_time_offsets_s, find_out_of_order_ids
from ct_phase.results.correction_migration import migrate_corrections
from ct_phase.results.corrections import EXCLUDE, Corrections, parse_correction
from ct_phase.results.reader import read_results

logger = logging.getLogger(__name__)

ROWS_PER_PAGE = 100
MAX_VOLUMES_PER_DIRECTORY = 8  # a directory with more volume files than this is a collection, not a single study

_SEARCHED_KEYS = ("id", "source", "study", "study_uid", "series_uid", "series_description", "status", "label", "stage")


class RowFilter(StrEnum):
    """The subset of rows that the page lists. The values are those of the `shown` query parameter."""

    QUEUE = auto()
    DECIDED = auto()
    ALL = auto()


class ReviewSession:
    """The records of a result file and their corrections. Each change is saved to `corrections_path` immediately."""

    def __init__(self, results_path: Path, corrections_path: Path) -> None:
        self.results_path, self._corrections_path = results_path, corrections_path
        studies = defaultdict(list)
        for record in read_results(results_path):
            studies[record["study"]].append(record)
        groups = [group for study in studies.values() for group in _split_display_groups(study)]
        self._records = [record for group in groups for record in group]
        self._groups_by_id = {record["id"]: group for group in groups for record in group}
        self._records_by_id = {record["id"]: record for record in self._records}
        corrections_file = Corrections(corrections_path, missing_ok=True)
        # Also save a new file, so that an unwritable path fails at startup and not at the first correction.
        if migrate_corrections(corrections_file, self._records) or not corrections_path.exists():
            corrections_file.save_file()
        self._matcher = VolumeMatcher(self._records)
        self._corrections = corrections_file.match_volumes(self._matcher)
        if self._corrections.unmatched_rows:
            logger.warning("%s", self._corrections.describe_unmatched_rows())
        self._out_of_order_ids = {volume_id for group in groups for volume_id in self._find_out_of_order_ids(group)}

    def get_record(self, volume_id: str) -> Record:
        """Return the record with `volume_id`. Raises UsageError if there is none."""
        if volume_id not in self._records_by_id:
            raise UsageError(f"volume id {volume_id!r} is not in {self.results_path.name}")
        return self._records_by_id[volume_id]

    def get_summary_counts(self) -> Json:
        """Return the result file's name, the record counts by status and by accepted phase, and the progress."""
        statuses: Counter[str] = Counter(record["status"] for record in self._records)
        phases = Counter(record["label"] or "" for record in self._records if record["status"] == OK)
        return {
            "name": self.results_path.name,
            "statuses": {status: statuses[status] for status in STATUSES if statuses[status]},
            "phases": {phase: phases[phase] for phase in sort_phase_labels(set(phases))},
            **self.get_progress(),
        }

    def get_progress(self) -> Json:
        """Return the counts of queued and of corrected volumes."""
        return {"queue": sum(map(self._is_queued, self._records)), "decided": len(self._corrections.by_id)}

    def list_rows(self, row_filter: RowFilter, query: str, after_index: int = -1) -> list[Json]:
        """Return up to `ROWS_PER_PAGE` rows after `after_index` that match `row_filter` and every word of `query`."""
        matches_filter = {
            RowFilter.QUEUE: self._is_queued,
            RowFilter.DECIDED: lambda record: record["id"] in self._corrections.by_id,
            RowFilter.ALL: lambda record: True,
        }[row_filter]
        search_terms = query.casefold().split()
        matches = (
            self._build_row(record) | {"number": index}
            for index, record in islice(enumerate(self._records), after_index + 1, None)
            if matches_filter(record) and all(term in self._search_texts[index] for term in search_terms)
        )
        return list(islice(matches, ROWS_PER_PAGE))

    def describe_study(self, volume_id: str) -> list[Json]:
        """Return the viewer's description of each volume that is displayed with `volume_id`, in series order."""
        group = self._groups_by_id[self.get_record(volume_id)["id"]]
        volumes = [describe_volume(record) | self._build_row(record) for record in group]
        for volume, offset_s in zip(volumes, compute_time_offsets_s(group), strict=True):
            volume["details"] += [f"scanned {offset_s:.0f} s after the first"] if offset_s else []
        return volumes

    def set_correction(self, volume_id: str, text: str | None) -> None:
        """Save `text` (a phase or `exclude`) as the correction of `volume_id`; None removes the correction.

        The file is read again first, because a user may have edited it. Raises UsageError if the correction is invalid.
        """
        record, correction = self.get_record(volume_id), text and parse_correction(text)
        if text and not correction:
            raise UsageError(f"correction {text!r} is not a phase or {EXCLUDE!r}")
        if correction not in (None, EXCLUDE) and record["status"] not in (OK, REVIEW):
            raise UsageError(f"a volume with status {record['status']} cannot have a phase; it can only be excluded")
        (corrections_file := Corrections(self._corrections_path, missing_ok=True)).set_correction(
            record, correction, self._matcher
        )
        self._corrections = corrections_file.match_volumes(self._matcher)
        group = self._groups_by_id[volume_id]
        self._out_of_order_ids -= {other["id"] for other in group}
        self._out_of_order_ids |= self._find_out_of_order_ids(group)

    def _build_row(self, record: Record) -> Json:
        return {
            "id": record["id"],
            "name": format_volume_name(record),
            "phase": format_phase_label(record),
            "status": record["status"],
            "concerns": list(self._iter_review_reasons(record)),
            "decision": self._corrections.by_id.get(record["id"]),
        }

    def _iter_review_reasons(self, record: Record) -> Iterator[str]:
        if record["id"] in self._corrections.outdated_ids:
            yield "it has changed since it was reviewed"
        yield from filter(None, (record["reason"], describe_header_mismatch(record)))
        if record["id"] in self._out_of_order_ids:
            yield "its phase contradicts the order in which the study was scanned"

    def _is_queued(self, record: Record) -> bool:
        volume_id, status, corrections = record["id"], record["status"], self._corrections
        is_suspect = (
            record.disagrees_with_header or volume_id in self._out_of_order_ids or volume_id in corrections.outdated_ids
        )
        return volume_id not in corrections.by_id and (status == REVIEW or (status == OK and is_suspect))

    def _find_out_of_order_ids(self, group: list[Record]) -> set[str]:
        if len(group) < 2 or not group[0]["study_uid"]:
            return set()
        included = [record for record in group if self._corrections.by_id.get(record["id"]) != EXCLUDE]
        return find_out_of_order_ids(
            [record for record in map(self._corrections.apply_to_record, included) if record["status"] == OK]
        )

    @cached_property
    def _search_texts(self) -> list[str]:
        """The searchable text of each record. It includes user-defined columns and tags, which the page never shows."""
        built_in_keys = set(KEYS)

        def build_search_text(record: Record) -> str:
            values = [*(record[key] for key in (*_SEARCHED_KEYS, *record.keys() - built_in_keys)), *record["codes"]]
            return " ".join(map(str, filter(None, values))).casefold()

        return list(map(build_search_text, self._records))


def _split_display_groups(study: list[Record]) -> list[list[Record]]:
    """Split the records of `study` into the groups of volumes that are displayed side by side."""
    if not study[0]["study_uid"] and len(study) > MAX_VOLUMES_PER_DIRECTORY:
        by_item = defaultdict(list)
        for record in study:
            by_item[get_item_key(record["id"])].append(record)
        return list(by_item.values())
    return [sorted(study, key=lambda record: (record["series_number"] or 0, record["part"] or 0))]
