"""Prints records and sort results as terminal tables."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ct_phase.records.record import OK, Record

if TYPE_CHECKING:
    from ct_phase.sorting.plan import Placement

_STATUS_STYLES = {"ok": "green", "review": "yellow", "skipped": "dim", "error": "red"}
_PIPED_OUTPUT_WIDTH = 1000


def print_records(records: Sequence[Record], tags: Sequence[str] = ()) -> None:
    """Print `records` as a table, with an additional column for each DICOM keyword in `tags`.

    Reasons and warnings are too long for a column, so they follow the table as numbered footnotes.
    """
    rows, footnotes = [], []
    for record, source in zip(records, _shorten_source_paths(records), strict=True):
        messages = [record["reason"], *record["warnings"]]
        if record.disagrees_with_header:
            messages.insert(0, f"the header says {record['header_label']}")
        status = _create_literal_text(record["status"], _STATUS_STYLES[record["status"]])
        if any(messages):
            footnotes.append("; ".join(filter(None, messages)))
            status.append(f" [{len(footnotes)}]")
        phase = record["label"] if record["status"] == OK or not record["label"] else f"{record['label']}?"
        score = None if record["score"] is None else f"{record['score']:.2f}"
        volume_cells = (
            source,
            *(record[tag] for tag in tags),
            record["series_description"],
            record["part"],
            record["n_slices"],
        )
        cells = (*volume_cells, phase, record["stage"], score)
        rows.append([*map(_create_literal_text, cells), status])
    console = _print_table(
        ("source", *tags, "description", "part", "slices", "phase", "stage", "score", "status"), rows
    )
    for footnote_number, footnote in enumerate(footnotes, 1):
        console.print(_create_literal_text(f"[{footnote_number}] {footnote}"))


def print_placements(placements: Sequence["Placement"], exclusion_reasons: Mapping[str, str]) -> None:
    """Print the output directory of each volume, or its entry in `exclusion_reasons`, which is keyed by record id."""
    sources = _shorten_source_paths([placement.record for placement in placements])
    rows = [
        [
            _create_literal_text(source),
            _create_literal_text(record["part"]),
            _create_literal_text(directory or f"excluded: {exclusion_reasons[record['id']]}"),
        ]
        for (record, directory), source in zip(placements, sources, strict=True)
    ]
    _print_table(("source", "part", "folder"), rows)


def _print_table(columns: Sequence[str], rows: list[list[Text]]) -> Console:
    console = Console()
    if not console.is_terminal:
        console.width = _PIPED_OUTPUT_WIDTH
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        is_numeric = column in ("part", "slices", "score")
        is_short = column in ("phase", "stage", "score", "status")
        table.add_column(column, justify="right" if is_numeric else "left", overflow="fold", no_wrap=is_short)
    for row in rows:
        table.add_row(*row)
    if rows:
        console.print(table)
    return console


def _shorten_source_paths(records: Sequence[Record]) -> list[str]:
    """Return the source paths of `records` relative to their common parent directory."""
    sources = [os.path.abspath(record["source"]) for record in records]
    common_directory = os.path.commonpath([os.path.dirname(source) for source in sources] or ["."])
    return [os.path.relpath(source, common_directory) for source in sources]


def _create_literal_text(value: object, style: str = "") -> Text:
    """Return `value` as literal text, so that header values are not interpreted as markup or terminal escape codes."""
    return Text("".join(char if char.isprintable() else "?" for char in ("" if value is None else str(value))), style)
