"""User corrections, which override the model: a CSV file with the columns `id` and `phase`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ct_phase.errors import UsageError
from ct_phase.phases import READING_ORDER, parse_phase
from ct_phase.records.matching import MatchKey, VolumeIdentity, VolumeMatcher, replace_item_key
from ct_phase.records.record import KEYS, OK, REVIEW, Record
from ct_phase.records.stamps import Stamp
from ct_phase.sources.entries import Item
from ct_phase.utils.atomic import write_atomically
from ct_phase.utils.csv_tables import (
    MAX_REPORTED_ROWS,
    Table,
    decode_text,
    escape_cell,
    format_csv_header,
    format_csv_row,
    normalize_column_name,
    read_bytes,
    reject_invalid_rows,
    unescape_cell,
)

EXCLUDE = "exclude"
# The columns after `id` and `phase` let a user recognize the row, and identify its volume after its id changes.
CORRECTION_COLUMNS = ("id", "phase", "source", "series_uid", "n_slices", "stamp")
_BYTE_ORDER_MARK = "\ufeff"
_MATCH_KEYS = (MatchKey.CONTENT, MatchKey.ID, MatchKey.SERIES, MatchKey.LOCATION)


@dataclass(eq=False)
class CorrectionRow:
    """One row of a corrections file."""

    cells: dict[str, str]  # raw cell texts, by normalized column name
    line_number: int = 0

    @property
    def correction(self) -> str | None:
        return parse_correction(self.cells["phase"])

    @property
    def identity(self) -> VolumeIdentity:
        values = {column: unescape_cell(self.cells.get(column, "").strip()) or None for column in CORRECTION_COLUMNS}
        slice_count = int(count) if (count := values["n_slices"] or "").isdecimal() else None
        return VolumeIdentity.from_row(values | {"id": (values["id"] or "").lower(), "n_slices": slice_count})

    @property
    def has_checksum(self) -> bool:
        """False for a row that was typed by a user, or written by a release up to 0.3.0."""
        return bool((stamp := self.identity.stamp) and stamp.checksum)


@dataclass(frozen=True)
class MatchedCorrections:
    """The result of matching a corrections file to the current volumes."""

    by_id: dict[str, str] = field(default_factory=dict)  # a phase or EXCLUDE, by the volume's current id
    outdated_ids: set[str] = field(default_factory=set)  # of volumes that have changed since they were corrected
    unmatched_rows: list[CorrectionRow] = field(default_factory=list)

    def apply_to_record(self, record: Record) -> Record:
        """Return `record` with its correction applied. An excluded record is returned unchanged."""
        phase = self.by_id.get(record["id"])
        if record["status"] not in (OK, REVIEW) or phase == EXCLUDE:
            return record
        if record["id"] in self.outdated_ids:
            return record.copy_with(status=REVIEW, reason="it has changed since it was reviewed")
        if phase is None:
            return record
        confirmed_record = record.copy_with(status=OK, reason=None)
        return (
            confirmed_record
            if phase == record["label"]
            else confirmed_record.copy_with(label=phase, score=None, stage=None)
        )

    def describe_unmatched_rows(self) -> str:
        """Return a message that lists the unmatched rows."""
        lines = [
            f"  row {row.line_number}: {row.correction}, id {row.identity.id} {row.identity.source or ''}".rstrip()
            for row in self.unmatched_rows[:MAX_REPORTED_ROWS]
        ]
        return "\n".join([f"{len(self.unmatched_rows):,} correction(s) match none of these volumes:", *lines])


def parse_correction(text: str) -> str | None:
    """Return the phase that `text` names, `EXCLUDE`, or None if `text` is neither."""
    return EXCLUDE if text.strip().lower() in (EXCLUDE, "excluded") else parse_phase(text)


class Corrections:
    """A snapshot of the corrections file at `path`. User-defined columns are preserved."""

    def __init__(self, path: Path, missing_ok: bool = False) -> None:
        self.path = path
        self._title_rows: list[list[str]] = []
        self._column_names = list(CORRECTION_COLUMNS)
        self._rows: list[CorrectionRow] = []
        if (path.exists() or not missing_ok) and (text := decode_text(read_bytes(path))).strip():
            self._read_table(Table.from_text(text, path, required_columns=("id", "phase")))

    def _read_table(self, table: Table) -> None:
        if set(table.columns) >= set(KEYS[:3]):
            raise UsageError(f"{self.path} is a result file; keep the corrections in a separate file")
        self._title_rows, self._column_names = table.title_rows, table.header
        problems = []
        first_rows: dict[str, CorrectionRow] = {}
        for line_number, cells in table.iter_rows():
            self._rows.append(row := CorrectionRow(dict(zip(self._columns, cells, strict=True)), line_number))
            if not row.cells["phase"].strip():
                continue
            first_row = first_rows.setdefault(volume_id := row.identity.id, row)
            if row.correction is None:
                choices = ", ".join((*READING_ORDER, EXCLUDE))
                problems.append((line_number, f"unknown phase {row.cells['phase']!r}; the choices are {choices}"))
            elif not volume_id:
                problems.append((line_number, "id is empty"))
            elif first_row.correction != row.correction:
                problems.append((line_number, f"it gives the id of row {first_row.line_number} another phase"))
        reject_invalid_rows(self.path, problems)

    @property
    def _columns(self) -> list[str]:
        return [
            normalize_column_name(name) or f"column {column_number}"
            for column_number, name in enumerate(self._column_names, 1)
        ]

    @property
    def rows_with_correction(self) -> list[CorrectionRow]:
        return [row for row in self._rows if row.cells["phase"].strip()]

    def match_volumes(self, matcher: VolumeMatcher[Record]) -> MatchedCorrections:
        """Match each row to a volume in `matcher` by content. A row is outdated once that content changes."""
        matched = MatchedCorrections()
        rows_by_id: dict[str, list[CorrectionRow]] = defaultdict(list)
        for row in self.rows_with_correction:
            if record := _find_unchanged_volume(row, matcher):
                rows_by_id[record["id"]].append(row)
            elif changed := _find_changed_volumes(row, matcher):
                matched.outdated_ids.update(record["id"] for record in changed)
            else:
                matched.unmatched_rows.append(row)
        for volume_id, rows in rows_by_id.items():
            # A row with the volume's id takes precedence over the rows of its duplicates.
            corrections = {row.correction for row in [r for r in rows if r.identity.id == volume_id] or rows}
            if len(corrections) == 1:
                matched.by_id[volume_id] = corrections.pop() or ""
                matched.outdated_ids.discard(volume_id)
            else:
                matched.outdated_ids.add(volume_id)
        return matched

    def add_checksums(self, items: Iterable[Item]) -> bool:
        """Give each row without a checksum the current id and stamp of its item. Return whether any row changed.

        The file is not saved. This migrates the ids of releases up to 0.3.0, which can be matched only through `items`.
        """
        rows_by_key = defaultdict(list)
        for row in self.rows_with_correction:
            if not row.has_checksum:
                rows_by_key[row.identity.item_key].append(row)
        has_changed = False
        for item in items if rows_by_key else ():
            for row in rows_by_key.pop(item.key, []) + rows_by_key.pop(item.legacy_key, []):
                previous, has_changed = row.identity, True
                stamp = Stamp.from_item(item, previous.stamp.record_count if previous.stamp else 0)
                source = previous.source or item.source
                self._update_row(row, id=replace_item_key(previous.id, item.key), source=source, stamp=str(stamp))
        return has_changed

    def set_correction(self, record: Record, correction: str | None, matcher: VolumeMatcher[Record]) -> None:
        """Save `correction` in the rows that `matcher` matches to `record`, or in a new row. None removes it."""
        rows = [r for r in self._rows if r.identity.id == record["id"] or _find_unchanged_volume(r, matcher) == record]
        if not rows:
            self._rows += (rows := [CorrectionRow({})])
        for row in rows:
            self._update_row(
                row, **{column: record.get(column) for column in CORRECTION_COLUMNS} | {"phase": correction}
            )
        # A row without a correction is retained only if it has user-defined cells.
        self._rows = [
            row
            for row in self._rows
            if row.cells["phase"]
            or any(text.strip() for key, text in row.cells.items() if key not in CORRECTION_COLUMNS)
        ]
        self.save_file()

    def save_file(self) -> None:
        columns = self._columns
        lines = [format_csv_row(row.cells.get(column, "") for column in columns) for row in self._rows]
        text = "".join([*map(format_csv_row, self._title_rows), format_csv_header(self._column_names), *lines])
        text = text.encode(errors="backslashreplace").decode()  # a file's name need not be valid Unicode
        # Without the BOM, Excel decodes UTF-8 with the system code page.
        write_atomically(self.path.resolve(), text if text.isascii() else _BYTE_ORDER_MARK + text)

    def _update_row(self, row: CorrectionRow, **values: object) -> None:
        self._column_names += [column for column in CORRECTION_COLUMNS if column not in self._columns]
        row.cells.update({column: "" if value is None else str(escape_cell(value)) for column, value in values.items()})


def _find_unchanged_volume(row: CorrectionRow, matcher: VolumeMatcher[Record]) -> Record | None:
    match = matcher.find_match(row.identity, (MatchKey.CONTENT, MatchKey.ID))
    is_unchanged = match and False not in (match.has_same_content, match.has_same_slice_count)
    return match.volume if match and is_unchanged else None


def _find_changed_volumes(row: CorrectionRow, matcher: VolumeMatcher[Record]) -> list[Record]:
    """Return the volumes that a `row` without an exact match may refer to. They need another review."""
    previous = row.identity
    return matcher.find_item(previous, _MATCH_KEYS) or matcher.find_candidates(previous, _MATCH_KEYS[:-1])
