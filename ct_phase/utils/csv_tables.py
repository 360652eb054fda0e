"""Reads and writes CSV. Reading accepts common separators and encodings, any header case, empty rows and title rows."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ct_phase.errors import UsageError

MAX_REPORTED_ROWS = 10
_MAX_TITLE_ROWS = 20
_SEPARATORS = ",;\t|"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "'")
# A quoted cell ends with a quote that precedes a separator or a line end. Any other quote inside it is doubled.
_QUOTED_CELL_PATTERN = r' *"(?:[^"]|"")*+"[ ]*(?=[{separator}\r\n]|\Z)'


class MissingColumnsError(UsageError):
    """No line of a CSV file is a header with the required columns."""


class Row(NamedTuple):
    """One data row of a CSV file."""

    line_number: int
    cells: dict[str, str]  # keyed by the result of `normalize_column_name`


@dataclass(frozen=True)
class Table:
    """The text of a CSV file, with its detected separator and header."""

    path: Path
    text: str
    separator: str
    title_rows: list[list[str]]  # the rows above the header
    header: list[str]  # not normalized
    preamble_line_count: int  # number of lines before the first data row

    @classmethod
    def from_text(cls, text: str, path: Path, required_columns: Sequence[str]) -> "Table":
        """Parse `text`, using the first line that names all `required_columns` as the header.

        `path` is used in error messages. Raises `MissingColumnsError` if there is no such line.
        """
        leading_lines = list(islice(io.StringIO(text, newline=None), _MAX_TITLE_ROWS + 1))
        for separator in _SEPARATORS:
            with suppress(csv.Error):  # a cell exceeds csv.field_size_limit()
                if table := cls._parse_with_separator(separator, leading_lines, text, path, required_columns):
                    return table
        raise MissingColumnsError(f"{path} needs a header with the columns {', '.join(required_columns)}")

    @classmethod
    def _parse_with_separator(
        cls, separator: str, leading_lines: list[str], text: str, path: Path, required_columns: Sequence[str]
    ) -> "Table | None":
        """Return the table if `separator` splits one of `leading_lines` into a matching header, otherwise None."""
        title_rows: list[list[str]] = []
        reader, title_line_count = csv.reader(leading_lines, delimiter=separator, skipinitialspace=True), 0
        for cells in reader:
            columns = [normalize_column_name(cell) for cell in cells]
            if set(required_columns) <= set(columns):
                if repeated := sorted({name for name in columns if name and columns.count(name) > 1}):
                    raise UsageError(f"{path} has more than one column named {repeated[0]}")
                table = cls(path, text, separator, title_rows, header=cells, preamble_line_count=reader.line_num)
                table._check_quotes(
                    leading_lines[title_line_count : reader.line_num], cells, line_number=title_line_count + 1
                )
                return table
            title_rows.append(cells)
            title_line_count = reader.line_num
        return None

    @property
    def columns(self) -> list[str]:
        """The normalized column names."""
        return [normalize_column_name(name) for name in self.header]

    def iter_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield `(line_number, cells)` for each non-empty data row, with one unmodified cell per column.

        `line_number` is the 1-based line on which the row begins. Repeated header rows are skipped. Raises `UsageError`
        for an unclosed quote, or for a row with more cells than the header.
        """
        columns, preamble_line_count = self.columns, self.preamble_line_count
        row_lines: list[str] = []  # the physical lines of the current row

        def iter_lines() -> Iterator[str]:
            for text in islice(io.StringIO(self.text, newline=None), preamble_line_count, None):
                row_lines.append(text)
                yield text

        line_number = preamble_line_count + 1
        try:
            for cells in csv.reader(iter_lines(), delimiter=self.separator, skipinitialspace=True):
                self._check_quotes(row_lines, cells, line_number)
                if any(cell.strip() for cell in cells[len(columns) :]):
                    raise UsageError(
                        f"{self.path}, row {line_number}: the row has more cells than the header; is a quote missing?"
                    )
                is_repeated_header = (
                    cells
                    and normalize_column_name(cells[0]) == columns[0]
                    and [*map(normalize_column_name, cells)] == columns
                )
                if any(cell.strip() for cell in cells) and not is_repeated_header:
                    yield line_number, (cells + [""] * len(columns))[: len(columns)]
                line_number += len(row_lines)
                row_lines.clear()
        except csv.Error:  # a cell exceeds csv.field_size_limit()
            raise self._create_unclosed_quote_error(line_number) from None

    def _check_quotes(self, lines: list[str], cells: list[str], line_number: int) -> None:
        """Raise `UsageError` if the row in `lines` has an unclosed quote.

        `csv.reader` would parse everything after that quote, including later rows, as one cell.
        """
        if len(lines) == 1 and lines[0].count('"') % 2 == 0:
            return
        row, separator = "".join(lines), re.escape(self.separator)
        cell_pattern = rf'(?:{_QUOTED_CELL_PATTERN.format(separator=separator)}|(?! *")[^{separator}\n]*+)'
        if not re.fullmatch(rf"{cell_pattern}(?:{separator}{cell_pattern})*+\n?", row):
            raise self._create_unclosed_quote_error(line_number)
        # An unrelated later quote, as in 5", can close the cell. The enclosed lines then have as many separators as
        # complete rows.
        complete_rows = [text for text in lines if text.count(self.separator) >= len(cells) - 1]
        if len(cells) > 2 and len(complete_rows) > 1:
            raise self._create_unclosed_quote_error(line_number)

    def _create_unclosed_quote_error(self, line_number: int) -> UsageError:
        return UsageError(f'{self.path}, row {line_number}: a quote (") opens a cell and does not close it')


def read_bytes(path: Path) -> bytes:
    """Return the content of `path`. Raises `UsageError` if the file cannot be read."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None


def decode_text(data: bytes) -> str:
    """Decode `data` according to its BOM, otherwise as UTF-8, otherwise as Windows-1252 (Excel's default)."""
    from bs4 import UnicodeDammit  # slow to import, and not needed by a run that only prints results

    return (data and UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup) or ""


def read_rows(path: Path, required_columns: Sequence[str]) -> list[Row]:
    """Return the non-empty rows below the first line of `path` that names all `required_columns`.

    Cells are stripped of surrounding whitespace and NUL characters. Raises `UsageError` if there are no rows.
    """
    table = Table.from_text(decode_text(read_bytes(path)), path, required_columns)
    columns = table.columns
    rows = [
        Row(line_number, {column: cell.replace("\0", "").strip() for column, cell in zip(columns, cells, strict=True)})
        for line_number, cells in table.iter_rows()
    ]
    if not rows:
        raise UsageError(f"{path} has no data rows below its header")
    return rows


def reject_invalid_rows(path: Path, problems: list[tuple[int, str]]) -> None:
    """Raise one `UsageError` that lists the `(line_number, message)` pairs in `problems`, unless there are none."""
    if problems:
        lines = [f"  row {line_number}: {problem}" for line_number, problem in problems[:MAX_REPORTED_ROWS]]
        if len(problems) > MAX_REPORTED_ROWS:
            lines.append(f"  and {len(problems) - MAX_REPORTED_ROWS} more")
        raise UsageError("\n".join([f"{path} cannot be used:", *lines]))


def normalize_column_name(name: str) -> str:
    """Return `name` in snake case, so that `Series UID`, `series-uid` and `series_uid` are the same column."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def normalize_patient_id(patient_id: str) -> str:
    """Normalize case and Unicode form, so that two spellings of one patient cannot be on both sides of a split."""
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", patient_id).casefold())


def parse_numeric_cell(text: str) -> float:
    """Parse `text` as a float. A comma is a decimal separator, because ct-phase writes no thousands separators."""
    return float(text.replace(",", "."))


def escape_cell(cell: object) -> object:
    """Return a string `cell` as one line, prefixed with an apostrophe if a spreadsheet would run it as a formula.

    Values of other types are returned unchanged.
    """
    if not isinstance(cell, str):
        return cell
    text = " ".join(cell.replace("\0", "").splitlines())
    return "'" + text if text.startswith(_FORMULA_PREFIXES) or text.lstrip().startswith(_FORMULA_PREFIXES) else text


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `escape_cell` adds."""
    return cell.removeprefix("'")


def format_csv_row(cells: Iterable[object]) -> str:
    """Return `cells` as one CSV line.

    All strings are quoted, because a spreadsheet that splits on semicolons would otherwise split them.
    """
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerow(cells)
    return line.getvalue()


def format_csv_header(names: Iterable[str]) -> str:
    """Return `names` as one CSV line, quoted only where necessary."""
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(names)
    return line.getvalue()
