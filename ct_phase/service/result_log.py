"""The service's result file, which may be truncated, rotated or saved by a spreadsheet at any time."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from ct_phase.errors import UsageError
from ct_phase.records.record import Record
from ct_phase.results.reader import ResultReader, detect_result_format
from ct_phase.results.serializers import ResultRow, create_serializer
from ct_phase.results.writer import ResultWriter
from ct_phase.runtimes.runtime import ModelInfo
from ct_phase.service.telemetry import log_warning
from ct_phase.utils.csv_tables import decode_text, read_bytes

# Release 0.3.0 appended such rows without checking that the file still had its header and its format.
_APPENDED_ROWS = re.compile(rb'(?:"[0-9a-f]{16}[-\w]*","[^"\n]+@[0-9a-f]+",[^\n]*\n)++\Z')


class ResultLog:
    """An append-only result file that is repaired if an external edit makes it unusable.

    The constructor raises UsageError if `path` contains another model's results, or is not a result file.
    """

    def __init__(self, path: Path, model: ModelInfo) -> None:
        self.path, self._model = path, model
        self._writer = ResultWriter(path, None, model)
        try:
            self._writer.read_rows()
        except UsageError:
            if not self._has_rows_of_model():
                raise
            self._repair_file()
        self._writer.create_file()

    def append_records(self, records: Sequence[Record]) -> None:
        """Append `records`, repairing the file first if it is unusable."""
        try:
            self._writer.append_records(records)
        except UsageError:  # an external edit to the file must not stop routing
            self._repair_file()
            self._writer.append_records(records)

    def _has_rows_of_model(self) -> bool:
        content, identity = read_bytes(self.path), self._model.identity
        return identity.encode() in content or identity in (text := decode_text(content)) or not text.strip()

    def _repair_file(self) -> None:
        """Rename the unusable file to a timestamped backup, and create a new file with the recoverable rows."""
        rows = self._recover_rows()
        backup_path = self.path.with_suffix(f".{datetime.now(UTC):%Y%m%dT%H%M%S%f}{self.path.suffix}")
        self.path.resolve().rename(backup_path)
        self._writer = ResultWriter(self.path, None, self._model)
        self._writer.rewrite_rows(rows)
        log_warning("repaired", results=self.path, backup=backup_path, recovered_rows=len(rows))

    def _recover_rows(self) -> list[ResultRow]:
        content = read_bytes(self.path)
        if detect_result_format(self.path) != "csv" or not (appended_match := _APPENDED_ROWS.search(content)):
            return []
        header = create_serializer("csv", self._model.labels).header.encode()
        parts = [content[: appended_match.start()], header + appended_match[0]]
        try:
            rows = [
                row for part in parts if decode_text(part).strip() for row in ResultReader(self.path, part).iter_rows()
            ]
        except UsageError:
            return []
        return [row for row in rows if row.record["model"] == self._model.identity]
