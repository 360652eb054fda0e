"""Writes `volumes.csv`, with one row per written volume, and `studies.csv`, with one row per study."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ct_phase.errors import UsageError
from ct_phase.phases import ARTERIAL, DELAYED, NON_CONTRAST, VENOUS, sort_phase_labels
from ct_phase.records.record import OK, REVIEW, Record
from ct_phase.records.timing import compute_phase_interval_s
from ct_phase.results.serializers import LIST_SEPARATOR, ORGAN_COLUMNS
from ct_phase.sorting.plan import Placement, PlannedFile
from ct_phase.sorting.selection import SelectionCriteria
from ct_phase.utils.atomic import replace_atomically
from ct_phase.utils.csv_tables import (
    MissingColumnsError,
    Table,
    decode_text,
    escape_cell,
    format_csv_header,
    format_csv_row,
    normalize_column_name,
    read_bytes,
)

VOLUMES_FILE, STUDIES_FILE = "volumes.csv", "studies.csv"

_INTERVALS = {
    f"{normalize_column_name(first)}_to_{second}_s": (first, second)
    for first, second in ((NON_CONTRAST, ARTERIAL), (ARTERIAL, VENOUS), (VENOUS, DELAYED), (ARTERIAL, DELAYED))
}
_COLUMNS = {
    VOLUMES_FILE: (
        *("path", "study", "id", "phase", "stage", "status", "decided_by", "score", "regions", "liver_coverage"),
        *(*ORGAN_COLUMNS, "seconds_after_injection", "n_slices", "slice_spacing_mm", "coverage_mm"),
        *("study_uid", "series_uid", "series_number", "part", "source", "model"),
    ),
    STUDIES_FILE: (
        *("study", "placed", "why_nothing", "volumes", "to_review", "phases", *_INTERVALS),
        *("study_uid", "source"),
    ),
}

TableRow = Mapping[str, object]


def reject_unrecognized_tables(output_directory: Path, tags: Sequence[str]) -> None:
    """Raise UsageError if a table in `output_directory` was not written by `sort`, or has user-defined columns.

    Each run overwrites the tables, so user data in them would be lost. Columns in `tags` are accepted.
    """
    for name, columns in _COLUMNS.items():
        if (path := output_directory / name).exists():
            # Organ columns are optional, because a release may add organs.
            required_columns = [column for column in columns if column not in ORGAN_COLUMNS]
            try:
                table = Table.from_text(decode_text(read_bytes(path)), path, required_columns)
            except MissingColumnsError:
                raise UsageError(f"{path} was not written by ct-phase sort; choose another output directory") from None
            known_columns = {"", *columns, *map(normalize_column_name, tags)}
            if user_columns := [name for name in table.header if normalize_column_name(name) not in known_columns]:
                raise UsageError(
                    f"{path} would lose its column {user_columns[0]}; name it in --tags, or move the file away"
                )


@dataclass(frozen=True)
class SummaryTableWriter:
    """Writes `volumes.csv` and `studies.csv` for `placements`, with a column for each of `tags`."""

    placements: Sequence[Placement]
    exclusion_reasons: Mapping[str, str]
    criteria: SelectionCriteria
    tags: Sequence[str]

    def write_tables(self, files: Iterable[PlannedFile], output_directory: Path) -> None:
        # The `path` of a single-file volume is that file; the `path` of a DICOM series is its directory.
        targets: dict[str, set[str]] = defaultdict(set)
        for planned in files:
            if planned.target_path:
                targets[planned.placement.record["id"]].add(planned.target_path)
        studies: dict[str, list[Placement]] = defaultdict(list)
        for placement in self.placements:
            studies[placement.record["study"]].append(placement)
        volumes = (
            self._build_volume_row(placement, targets[placement.record["id"]])
            for placement in self.placements
            if placement.folder
        )
        self._write_table(output_directory, VOLUMES_FILE, volumes)
        self._write_table(output_directory, STUDIES_FILE, map(self._build_study_row, studies.values()))

    def _build_volume_row(self, placement: Placement, targets: set[str]) -> TableRow:
        record = placement.record
        return {
            **record,
            **{column: (record["organs"] or {}).get(organ) for column, organ in ORGAN_COLUMNS.items()},
            "path": next(iter(targets)) if len(targets) == 1 else placement.folder,
            "phase": record["label"] if record["status"] == OK else None,
            "decided_by": "correction" if record["id"] in self.criteria.corrections.by_id else "model",
            "regions": LIST_SEPARATOR.join(record["regions"] or []),
        }

    def _build_study_row(self, placements: list[Placement]) -> TableRow:
        records = [placement.record for placement in placements]
        volumes = [record for record in records if record["status"] in (OK, REVIEW)]
        ok_records = [record for record in volumes if record["status"] == OK]
        written_count = sum(placement.folder is not None for placement in placements)
        # Without a study UID, volumes are grouped by directory and may belong to several patients.
        timed_records = ok_records if records[0]["study_uid"] else []
        return {
            **records[0],
            **{
                tag: LIST_SEPARATOR.join(dict.fromkeys(record[tag] for record in records if record[tag]))
                for tag in self.tags
            },
            **{column: compute_phase_interval_s(timed_records, *phases) for column, phases in _INTERVALS.items()},
            "placed": written_count,
            "why_nothing": None if written_count else self._describe_empty_study(records, volumes),
            "volumes": len(volumes),
            "to_review": sum(
                record["status"] == REVIEW and record["id"] not in self.criteria.corrections.by_id for record in volumes
            ),
            "phases": LIST_SEPARATOR.join(sort_phase_labels({record["label"] or "" for record in ok_records})),
        }

    def _describe_empty_study(self, records: list[Record], volumes: list[Record]) -> str:
        """Return why no volume of a study was written, using the volumes that best match the criteria."""
        phases = self.criteria.phases
        candidates = [record for record in volumes if not phases or record["label"] in phases]
        candidates = candidates or [record for record in records if record["status"] in (REVIEW, "error")]
        if volumes and not candidates:
            return f"it has no {' or '.join(phases)} volume"
        return "; ".join(
            f"{_get_display_name(record)}: {self.exclusion_reasons[record['id']]}" for record in candidates or records
        )

    def _write_table(self, output_directory: Path, name: str, rows: Iterable[TableRow]) -> None:
        first_column, *other_columns = _COLUMNS[name]
        columns = (first_column, *self.tags, *other_columns)
        with (
            replace_atomically(output_directory / name) as temporary_path,
            temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            file.write(format_csv_header(columns))
            file.writelines(format_csv_row(escape_cell(row[column]) for column in columns) for row in rows)


def _get_display_name(record: Record) -> str:
    return f"volume {record['id']}" if record["series_number"] is None else f"series {record['series_number']}"
