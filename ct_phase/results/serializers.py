"""Converts records to and from lines of CSV or JSON Lines."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, get_args

from ct_phase.organs import ORGANS_BY_NAME
from ct_phase.phases import parse_phase
from ct_phase.records.migrations import migrate_record
from ct_phase.records.record import KEYS, DecimalKey, IntegerKey, ListKey, Record
from ct_phase.utils.csv_tables import (
    escape_cell,
    format_csv_header,
    format_csv_row,
    normalize_column_name,
    parse_numeric_cell,
    unescape_cell,
)

SCORE_PREFIX = "score_"
ORGAN_COLUMNS = {f"hu_{organ}": organ for organ in ORGANS_BY_NAME}
LIST_SEPARATOR = " | "
_LIST_KEYS = (*get_args(ListKey), "regions")
_CELL_CACHE_SIZE = 4096  # most cell values repeat across rows

UserColumns = dict[str, Any]  # user-defined values of a row, by column or key


class ResultRow(NamedTuple):
    """One row of a result file."""

    record: Record
    user_columns: UserColumns


class Serializer(Protocol):
    """Encodes records as the lines of a result file."""

    @property
    def header(self) -> str:
        """The text that precedes the first row."""

    def serialize_row(self, record: Record, user_columns: UserColumns | None = None) -> str: ...


class JsonLinesSerializer:
    """Encodes each record as one JSON object, with `KEYS` followed by the DICOM keywords in `tags`."""

    header = ""

    def __init__(self, tags: Sequence[str] = ()) -> None:
        self._keys = (*KEYS, *tags)

    def serialize_row(self, record: Record, user_columns: UserColumns | None = None) -> str:
        return json.dumps({key: record.get(key) for key in self._keys} | (user_columns or {})) + "\n"

    def parse_row(self, text: str) -> ResultRow:
        stored = migrate_record(json.loads(text))
        user_columns = {key: value for key, value in stored.items() if key not in KEYS}
        return ResultRow(Record({key: stored[key] for key in KEYS}), user_columns)


class CsvSerializer:
    """Encodes each record as one CSV row.

    `names` are the columns, including user-defined ones, in the file's spelling and order. `preamble` is the text that
    precedes the header row.
    """

    def __init__(self, names: Sequence[str], preamble: str = "") -> None:
        self.column_names, self.preamble = list(names), preamble
        self.header = preamble + format_csv_header(names)
        # An unnamed column may still contain user-defined cells.
        self._columns = [
            _get_column_key(name) or f"column {column_number}" for column_number, name in enumerate(names, 1)
        ]
        self._labels = {column: label for column in self._columns if (label := self._get_score_label(column))}
        self._parsers = [_PARSERS.get(column) for column in self._columns]
        self.tag_columns = [column for column in self._columns if column[0].isupper()]

    @classmethod
    def from_labels(cls, labels: Sequence[str]) -> "CsvSerializer":
        """Create the serializer of a new file, with one score column for each of `labels`."""
        expanded_columns = {"scores": [SCORE_PREFIX + label for label in labels], "organs": list(ORGAN_COLUMNS)}
        return cls([name for key in KEYS for name in expanded_columns.get(key, [key])])

    def copy_with_columns(self, names: Iterable[str]) -> "CsvSerializer":
        """Return a copy that also has the columns in `names`."""
        existing_columns = set(map(normalize_column_name, self.column_names))
        missing = [name for name in names if normalize_column_name(name) not in existing_columns]
        # Organ columns must stay adjacent, which distinguishes them from a user column of the same name.
        organ_indices = [
            index for index, name in enumerate(self.column_names) if normalize_column_name(name) in ORGAN_COLUMNS
        ]
        new_organ_columns = [name for name in missing if name in ORGAN_COLUMNS] if organ_indices else []
        insert_index = max(organ_indices, default=0) + 1
        other_columns = [name for name in missing if name not in new_organ_columns]
        return CsvSerializer(
            [*self.column_names[:insert_index], *new_organ_columns, *self.column_names[insert_index:], *other_columns],
            self.preamble,
        )

    def serialize_row(self, record: Record, user_columns: UserColumns | None = None) -> str:
        cells = {key: record[key] for key in KEYS if key in _PARSERS}
        cells |= {key: LIST_SEPARATOR.join(record[key] or []) for key in _LIST_KEYS}
        cells |= {column: (record["organs"] or {}).get(organ) for column, organ in ORGAN_COLUMNS.items()}
        cells |= {
            normalize_column_name(SCORE_PREFIX + label): score for label, score in (record["scores"] or {}).items()
        }
        cells |= {tag: record[tag] for tag in self.tag_columns if tag in record}
        # User-defined cells are written back unchanged, without escaping.
        output_cells = (user_columns or {}) | {column: escape_cell(cell) for column, cell in cells.items()}
        return format_csv_row(output_cells.get(column) for column in self._columns)

    def parse_row(self, cells: Sequence[str]) -> ResultRow:
        """Parse `cells`, one per column. Raises ValueError if they are not a valid record."""
        stored: dict[str, Any] = {}
        scores, user_columns = {}, {}
        for name, column, parser, cell in zip(self.column_names, self._columns, self._parsers, cells, strict=True):
            try:
                if parser:
                    stored[column] = parser(cell) if cell else None
                elif column in self._labels and cell.strip():
                    scores[self._labels[column]] = parse_numeric_cell(cell)
                elif cell:
                    user_columns[column] = cell
            except (ValueError, OverflowError):
                raise ValueError(f"column {name} is not a number") from None
        organs = {organ: stored.pop(column, None) for column, organ in ORGAN_COLUMNS.items()}
        # An empty organ cell means either "not found" or "not measured"; `liver_coverage` distinguishes the two.
        is_measured = stored.get("liver_coverage") is not None
        stored["organs"], stored["regions"] = (organs, stored.get("regions") or []) if is_measured else (None, None)
        stored["scores"] = scores or None
        return ResultRow(migrate_record(stored), user_columns)

    def _get_score_label(self, column: str) -> str | None:
        """Return the label whose score is in `column`, or None.

        Score columns lie between `score` and `reason`; a `score_` column elsewhere may be user-defined.
        """
        if not column.startswith(SCORE_PREFIX):
            return None
        label = column.removeprefix(SCORE_PREFIX)
        index = self._columns.index(column)
        is_among_scores = "score" in self._columns[:index] and "reason" in self._columns[index:]
        if (phase := parse_phase(label)) and normalize_column_name(phase) == label:
            return phase
        return self.column_names[index].strip()[len(SCORE_PREFIX) :] if is_among_scores else None


def create_serializer(format: str, labels: Sequence[str], tags: Sequence[str] = ()) -> Serializer:
    """Create the serializer of a new file in `format` ("csv" or "jsonl"). `tags` are DICOM keywords."""
    return CsvSerializer.from_labels(labels).copy_with_columns(tags) if format == "csv" else JsonLinesSerializer(tags)


def _get_column_key(name: str) -> str:
    """Return the record key for the column `name`. A DICOM keyword keeps its spelling, as in JSON Lines."""
    key = normalize_column_name(name)
    if key in KEYS or not name[:1].isupper():
        return key
    from ct_phase.sources.requested_tags import is_keyword  # lazy, because it imports pydicom

    return name if is_keyword(name) else key


@lru_cache(_CELL_CACHE_SIZE)
def _parse_text(cell: str) -> str | None:
    return unescape_cell(cell.strip()) or None


@lru_cache(_CELL_CACHE_SIZE)
def _parse_integer(cell: str) -> int | None:
    return None if cell.isspace() else int(parse_numeric_cell(cell))


def _parse_decimal(cell: str) -> float | None:
    return None if cell.isspace() else parse_numeric_cell(cell)


def _parse_list(cell: str) -> list[str]:
    return [] if cell.isspace() else unescape_cell(cell.strip()).split(LIST_SEPARATOR)


# Parsers of non-empty cells, by column.
_PARSERS: dict[str, Callable[[str], object]] = {
    **{key: _parse_text for key in KEYS if key not in ("scores", "organs")},
    "source": unescape_cell,  # a path may end in a space
    **dict.fromkeys((*get_args(IntegerKey), "format_version", *ORGAN_COLUMNS), _parse_integer),
    **dict.fromkeys(get_args(DecimalKey), _parse_decimal),
    **dict.fromkeys(_LIST_KEYS, _parse_list),
}
