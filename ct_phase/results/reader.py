"""Reads a result file of any release, including one that a spreadsheet saved or that a killed process truncated."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from ct_phase.errors import UsageError
from ct_phase.filesystem.walking import PathLike
from ct_phase.records.migrations import FORMAT_1_KEYS
from ct_phase.records.record import KEYS, Record
from ct_phase.results.serializers import ORGAN_COLUMNS, CsvSerializer, JsonLinesSerializer, ResultRow
from ct_phase.utils.csv_tables import (
    MissingColumnsError,
    Table,
    decode_text,
    format_csv_row,
    normalize_column_name,
    read_bytes,
)

_REQUIRED_COLUMNS = [key for key in FORMAT_1_KEYS if key != "scores"]
_FORMAT_2_ORGAN_COLUMNS = {"hu_aorta", "hu_portal_vein", "hu_vena_cava", "hu_liver", "hu_spleen", "hu_kidney"}
_BOM = codecs.BOM_UTF8.decode()
_JSON_LINE_PREFIX = b'{"id": "'


def read_results(path: PathLike) -> list[Record]:
    """Return the records of a .csv or .jsonl file that `predict` wrote. User-defined columns are additional keys."""
    reader = ResultReader(Path(path), read_bytes(Path(path)))
    empty_tags = dict.fromkeys(reader.serializer.tag_columns) if isinstance(reader.serializer, CsvSerializer) else {}
    records_by_id: dict[str, Record] = {}
    # An interrupted rerun leaves a volume's outdated row before its current row.
    for record, user_columns in reader.iter_rows():
        previous = records_by_id.get(record["id"], empty_tags)
        record.update({key: previous[key] for key in previous if key not in record}, **user_columns)
        records_by_id[record["id"]] = record
    return list(records_by_id.values())


def detect_result_format(path: Path) -> str | None:
    """Return "csv" or "jsonl" according to the suffix of `path`, or None for any other suffix."""
    return {".csv": "csv", ".jsonl": "jsonl"}.get(path.suffix.lower())


class ResultReader:
    """Parses `data`, the content of the result file at `path`. A truncated last row is ignored."""

    def __init__(self, path: Path, data: bytes, format: str | None = None) -> None:
        self.path = path
        self.serializer: CsvSerializer | JsonLinesSerializer = JsonLinesSerializer()
        self._table: Table | None = None
        is_json = (format or detect_result_format(path) or ("jsonl" if data.startswith(b"{") else "csv")) == "jsonl"
        # Remove a truncated last line before decoding: a partial UTF-8 character would make the file be detected as
        # Windows-1252.
        last_line = data[max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 :]
        is_truncated = _is_truncated_json(last_line) if is_json else _is_truncated_csv(last_line, data)
        complete_data = data.removesuffix(last_line) if is_truncated else data
        self._text = decode_text(complete_data)
        bom = ""
        if not is_json:
            self._table = self._find_table()
            # Without the BOM, Excel decodes the rewritten UTF-8 file with the system code page.
            bom = "" if self._text.encode() == complete_data else _BOM
            self.serializer = CsvSerializer(
                _rename_conflicting_columns(self._table),
                preamble=bom + "".join(map(format_csv_row, self._table.title_rows)),
            )
        is_utf8 = (bom + self._text).encode() == data
        self.is_appendable = is_utf8 and data.startswith(self.serializer.header.encode()) and data.endswith(b"\n")

    def iter_rows(self) -> Iterator[ResultRow]:
        """Yield the rows in file order. Raises UsageError for a row that is not a record."""
        line_number = 0
        try:
            if isinstance(self.serializer, CsvSerializer) and self._table:
                for line_number, cells in self._table.iter_rows():  # noqa: B007
                    yield self.serializer.parse_row(cells)
            elif isinstance(self.serializer, JsonLinesSerializer):
                for line_number, text in enumerate(io.StringIO(self._text, newline=None), 1):  # noqa: B007
                    if text.strip():
                        yield self.serializer.parse_row(text)
        except UsageError:
            raise
        except (ValueError, TypeError) as error:
            cause = "it is not JSON" if isinstance(error, json.JSONDecodeError) else error
            raise UsageError(f"{self.path}, row {line_number} is not a ct-phase record: {cause}") from None

    def _find_table(self) -> Table:
        try:
            return Table.from_text(self._text, self.path, _REQUIRED_COLUMNS)
        except MissingColumnsError as error:
            raise MissingColumnsError(f"{error}, as predict writes them") from None


def _rename_conflicting_columns(table: Table) -> list[str]:
    """Return the header, with a prefix on user columns that are named like a key or an organ of a later release."""
    reserved_names = {*KEYS, *ORGAN_COLUMNS} - set(FORMAT_1_KEYS)
    if "format_version" in table.columns:
        reserved_names = ORGAN_COLUMNS.keys() - _find_organ_columns(table.columns)
    return [f"my {name}" if normalize_column_name(name) in reserved_names else name for name in table.header]


def _find_organ_columns(columns: list[str]) -> set[str]:
    """Return the organ columns that ct-phase wrote. They are adjacent, and include the six that format 2 requires."""
    runs = (set(run) for is_organ, run in groupby(columns, key=ORGAN_COLUMNS.__contains__) if is_organ)
    return set(_FORMAT_2_ORGAN_COLUMNS).union(*(run for run in runs if run & _FORMAT_2_ORGAN_COLUMNS))


def _is_truncated_json(last_line: bytes) -> bool:
    """Return whether `last_line` is an incomplete prefix of a line that `JsonLinesSerializer` writes."""
    prefix, item_key = last_line[: len(_JSON_LINE_PREFIX)], last_line[len(_JSON_LINE_PREFIX) :][:16]
    if not (last_line and _JSON_LINE_PREFIX.startswith(prefix) and re.fullmatch(rb"[0-9a-f]*", item_key)):
        return False
    try:
        json.loads(last_line)
    except ValueError:
        return True
    return False


def _is_truncated_csv(last_line: bytes, data: bytes) -> bool:
    """Return whether `last_line` starts like a row of `CsvSerializer`, but is incomplete for the header in `data`."""
    header = re.search(rb"(?m)^.*\bid,.*$", data)
    if not (header and re.match(rb'"([0-9a-f]{0,16}$|[0-9a-f]{16}|"|$)', last_line)):
        return False
    names, cells = (next(csv.reader([line.decode(errors="replace")])) for line in (header[0], last_line))
    is_version_missing = names[-1].strip() == "format_version" and not cells[-1]
    return len(cells) < len(names) or is_version_missing or last_line.count(b'"') % 2 == 1
