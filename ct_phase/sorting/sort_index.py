"""The `index.csv` that `sort` writes: one row per file, with its volume's result and its path in the output."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ct_phase.errors import UsageError
from ct_phase.sorting.plan import PlannedFile
from ct_phase.utils.atomic import replace_atomically
from ct_phase.utils.csv_tables import (
    MissingColumnsError,
    Table,
    decode_text,
    escape_cell,
    format_csv_header,
    format_csv_row,
    read_bytes,
    unescape_cell,
)

INDEX_FILE = "index.csv"
_RECORD_COLUMNS = ("id", "model", "study_uid", "series_uid", "series_number", "part", "status", "label", "score")
INDEX_COLUMNS = (*_RECORD_COLUMNS, "header_label", "reason", "folder", "source_file", "sorted_file")


class PreviousFile(NamedTuple):
    """A file that a previous run wrote, as listed in its index."""

    id: str
    series_uid: str
    volume_directory: str
    source_path: str
    target_path: str


def read_index(output_directory: Path) -> list[PreviousFile]:
    """Return the files that a previous run wrote to `output_directory`.

    Raises UsageError if the index was not written by `sort`, or has user-defined columns.
    """
    if not (path := output_directory / INDEX_FILE).exists():
        return []
    try:
        table = Table.from_text(decode_text(read_bytes(path)), path, INDEX_COLUMNS)
    except MissingColumnsError:
        raise UsageError(f"{path} was not written by ct-phase sort; choose another output directory") from None
    if user_columns := [column for column in table.columns if column and column not in INDEX_COLUMNS]:
        raise UsageError(
            f"{path} would lose your column {user_columns[0]}; keep user-defined columns in a copy of the file"
        )
    rows = (dict(zip(table.columns, map(unescape_cell, cells), strict=True)) for _, cells in table.iter_rows())
    return [
        PreviousFile(row["id"], row["series_uid"], row["folder"], row["source_file"], row["sorted_file"])
        for row in rows
        if row["sorted_file"]
    ]


def write_index(plan: Iterable[PlannedFile], output_directory: Path) -> None:
    with (
        replace_atomically(output_directory / INDEX_FILE) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        file.write(format_csv_header(INDEX_COLUMNS))
        file.writelines(
            format_csv_row(escape_cell(cells[column]) for column in INDEX_COLUMNS)
            for cells in map(_build_index_row, plan)
        )


def _build_index_row(planned: PlannedFile) -> dict[str, object]:
    record, directory = planned.placement
    cells = record | {"folder": directory, "source_file": str(planned.file), "sorted_file": planned.target_path}
    if planned.exclusion_reason:  # the volume's result does not apply to a file that is not part of it
        empty_cells = dict.fromkeys(("part", "label", "score", "folder"))
        return (
            cells | empty_cells | {"status": "skipped", "reason": f"left out of its series: {planned.exclusion_reason}"}
        )
    return cells
