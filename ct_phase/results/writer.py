"""Writes the result file of a run, so that an interruption never leaves a partial row."""

import codecs
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ct_phase.errors import UsageError
from ct_phase.models.fingerprint import is_same_model
from ct_phase.records.record import Record
from ct_phase.results.reader import ResultReader, detect_result_format
from ct_phase.results.serializers import CsvSerializer, ResultRow, create_serializer
from ct_phase.runtimes.runtime import ModelInfo
from ct_phase.utils.atomic import replace_atomically
from ct_phase.utils.csv_tables import escape_cell, read_bytes

logger = logging.getLogger(__name__)


class ResultWriter:
    """Writes a result file that is new or contains results of `model`. Any other file is rejected, unmodified."""

    def __init__(self, path: Path, format: str | None, model: ModelInfo, tags: Sequence[str] = ()) -> None:
        """Detect the `format` from `path` if it is None. A CSV file gains a column for each of `tags`."""
        if (format := format or detect_result_format(path)) is None:
            raise UsageError(f"the output file name must end in .csv or .jsonl; got {path}")
        self.path, self._format, self._model = path, format, model
        self._serializer = self._default_serializer = create_serializer(
            format, model.labels, tags if format == "csv" else ()
        )
        # The file's version when it was last known to be in the serializer's format.
        self._appendable_version: tuple[int, ...] | None = None

    def read_rows(self) -> list[ResultRow]:
        """Read the file's current rows. Raises UsageError if it is malformed or contains another model's results."""
        version, self._appendable_version = self._get_version(), None
        if not (data := self._read_content()):
            return []
        try:
            reader = ResultReader(self.path, data, self._format)
            rows = list(reader.iter_rows())
        except UsageError as error:
            raise UsageError(f"{error}. It was left as it is; repair it, or choose another output file") from None
        for record, _ in rows:
            if not is_same_model(record["model"], self._model.identity):
                raise UsageError(
                    f"{self.path} was left as it is: it holds the results of {record['model']}, "
                    f"and this model is {self._model.identity}. Choose another output file"
                )
        if isinstance(reader.serializer, CsvSerializer) and isinstance(self._default_serializer, CsvSerializer):
            self._serializer = reader.serializer.copy_with_columns(self._default_serializer.column_names)
        if reader.is_appendable and self._serializer.header == reader.serializer.header:
            self._appendable_version = version
        return rows

    def create_file(self) -> None:
        """Write the header if the file is missing or empty."""
        if not self._read_content():
            self.rewrite_rows([])

    def append_records(self, records: Sequence[Record]) -> None:
        """Append `records`, after rewriting the file if it is not in the serializer's format."""
        if not records:
            return
        if self._get_version() != self._appendable_version:  # another program may have written to it since
            rows = self.read_rows()
            if self._appendable_version is None:  # the file is empty, in another format, or truncated
                self.rewrite_rows(rows)
        _append_or_roll_back(self.path, "".join(map(self._serializer.serialize_row, records)))
        self._appendable_version = self._get_version()

    def rewrite_rows(self, rows: Sequence[ResultRow]) -> None:
        """Replace the file atomically with the header and `rows`."""
        with replace_atomically(self.path.resolve()) as temporary_path, temporary_path.open("wb") as file:
            file.write(_encode_text(self._serializer.header))
            file.writelines(_encode_text(self._serializer.serialize_row(*row)) for row in rows)
        self._appendable_version = self._get_version()

    def escape_user_cell(self, text: str) -> str:
        """Escape `text` for a row's `user_columns`, which the serializer writes unchanged."""
        return str(escape_cell(text)) if isinstance(self._serializer, CsvSerializer) else text

    def save_removed_rows(self, rows: Sequence[ResultRow]) -> None:
        """Append `rows` to the `*.removed.*` file, because their user columns cannot be recomputed."""
        if rows:
            removed_path = self.path.with_suffix(f".removed{self.path.suffix}")
            has_header = removed_path.exists() and read_bytes(removed_path).startswith(
                _encode_text(self._serializer.header)
            )
            header = "" if has_header else self._serializer.header
            _append_or_roll_back(removed_path, header + "".join(self._serializer.serialize_row(*row) for row in rows))
            logger.warning("%s row(s) with user columns are outdated, and were moved to %s", len(rows), removed_path)

    def _get_version(self) -> tuple[int, ...]:
        with suppress(FileNotFoundError):
            file_stat = self.path.stat()
            return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns
        return ()

    def _read_content(self) -> bytes:
        """Return the file's bytes; empty if the file is missing, is blank, or contains only a partial header."""
        data = read_bytes(self.path) if self.path.exists() else b""
        header = _encode_text(self._default_serializer.header)
        is_blank = not data.removeprefix(codecs.BOM_UTF8).strip()
        return b"" if is_blank or (len(data) < len(header) and header.startswith(data)) else data


def _append_or_roll_back(path: Path, text: str) -> None:
    """Append all of `text` to `path`, or restore the file's size and re-raise."""
    data = _encode_text(text)
    with path.open("ab", buffering=0) as file:
        original_size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except BaseException:
            with suppress(OSError):
                file.truncate(original_size)
            raise


def _encode_text(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a file's name need not be valid Unicode
