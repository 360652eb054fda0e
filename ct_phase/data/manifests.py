"""Manifests: tables that give the path, patient and phase of each scan."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ct_phase.errors import UsageError
from ct_phase.filesystem.walking import is_existing_path
from ct_phase.phases import READING_ORDER, parse_phase
from ct_phase.scans.scan import Scan
from ct_phase.sources.discovery import find_scans
from ct_phase.sources.entries import Item
from ct_phase.sources.registry import open_item
from ct_phase.utils.csv_tables import Row, normalize_patient_id, read_rows, reject_invalid_rows
from ct_phase.utils.hashing import compute_digest

UNLABELED = "unlabelled"  # the `phase` of a scan without a label


@dataclass(frozen=True)
class LabeledScan:
    """A reference to one volume, with its patient and phase."""

    path: Path
    patient: str
    phase: str
    series_uid: str | None = None
    part: int | None = None
    cells: dict[str, str] = field(default_factory=dict, compare=False)  # all cells of the manifest row
    item: Item | None = field(default=None, compare=False)  # avoids rereading all headers under `path`

    @property
    def id(self) -> str:
        """A digest that identifies the scan. It is the same for every model, so that predictions can be paired."""
        return compute_digest(self.item.key if self.item else os.path.realpath(self.path), self.series_uid, self.part)

    def matches_volume(self, series_uid: str | None, part: int | None) -> bool:
        """Return whether this scan selects the volume with `series_uid` and `part`. An unset field matches all."""
        # A NIfTI volume has no UID, so its `series_uid` column only records provenance.
        return (series_uid is None or self.series_uid in (None, series_uid)) and self.part in (None, part)

    def build_metadata(self, scan: Scan) -> dict[str, Any]:
        """Return the columns that embedding tables and predictions files store for the opened `scan`."""
        geometry = {"slice_spacing_mm": scan.slice_spacing_mm, "pixel_spacing_mm": float(scan.pixel_spacing_mm[0])}
        source = os.path.abspath(self.path).encode(errors="backslashreplace").decode()
        location = {"source": source, "series_uid": scan.origin.series_uid or "", "part": scan.origin.part or 1}
        return (
            {"id": self.id, "patient": self.patient, "phase": self.phase, "n_slices": len(scan)} | geometry | location
        )

    def open_scan(self) -> Scan:
        """Open the selected volume. Raises `UsageError` unless exactly one volume matches."""
        candidates = open_item(self.item) if self.item else list(find_scans(self.path))
        scans = [
            s for s in candidates if isinstance(s, Scan) and self.matches_volume(s.origin.series_uid, s.origin.part)
        ]
        if len(scans) > 1:
            raise UsageError(
                f"{self.path} contains {len(scans)} volumes; select one with the columns series_uid and part"
            )
        if not scans:
            reasons = [rejection.reason for rejection in candidates if not isinstance(rejection, Scan)]
            raise UsageError(f"{self.path} contains no matching CT volume" + "".join(f": {r}" for r in reasons[:1]))
        return scans[0]


def read_manifest(path: Path, also_accept: tuple[str, ...] = (), check_files: bool = True) -> list[LabeledScan]:
    """Return the scans of the manifest at `path`, or raise one `UsageError` that lists the invalid rows.

    `also_accept` lists additional valid values of the `phase` column. `check_files` verifies that each path exists.
    """
    patient_spellings: dict[str, str] = {}

    def parse_row(cells: dict[str, str]) -> LabeledScan:
        source = resolve_row_path(cells, path.parent, check_files)
        part_match = re.fullmatch(r"(\d*)([.,]0*)?", cells.get("part", ""))
        if part_match is None:
            raise ValueError(f"part must be an integer; got {cells['part']!r}")
        patient = patient_spellings.setdefault(normalize_patient_id(cells["patient"]), cells["patient"])
        phase = parse_phase_cell(cells["phase"], also_accept)
        return LabeledScan(
            source, patient, phase, cells.get("series_uid") or None, int(part_match[1] or 0) or None, cells
        )

    return parse_scan_rows(path, read_rows(path, ("path", "patient", "phase")), parse_row)


def parse_scan_rows(
    table_path: Path, rows: list[Row], parse_row: Callable[[dict[str, str]], LabeledScan]
) -> list[LabeledScan]:
    """Parse `rows` with `parse_row`, and return the scans without duplicates.

    Raises one `UsageError` that lists the rows for which `parse_row` raised `ValueError`, and the rows that repeat a
    scan with a different patient or phase.
    """
    scans: dict[str, tuple[int, LabeledScan]] = {}
    row_errors = []
    for row in rows:
        try:
            scan = parse_row(row.cells)
        except ValueError as error:
            row_errors.append((row.line_number, str(error)))
            continue
        first_line_number, first_scan = scans.setdefault(scan.id, (row.line_number, scan))
        if (first_scan.patient, first_scan.phase) != (scan.patient, scan.phase):
            row_errors.append(
                (row.line_number, f"it names the same scan as row {first_line_number}, with another patient or phase")
            )
    reject_invalid_rows(table_path, row_errors)
    return [scan for _, scan in scans.values()]


def parse_phase_cell(text: str, also_accept: tuple[str, ...] = ()) -> str:
    """Return the phase that `text` names, or its lowercase form if in `also_accept`. Raises `ValueError` otherwise."""
    if text.lower() in also_accept:
        return text.lower()
    if (phase := parse_phase(text)) is None:
        raise ValueError(f"unknown phase {text!r}; the phases are {', '.join(READING_ORDER)}")
    return phase


def resolve_row_path(cells: dict[str, str], base_directory: Path, check_file: bool = True) -> Path:
    """Return the `path` cell resolved against `base_directory`.

    Raises `ValueError` if the `path` or `patient` cell is empty, or if `check_file` is set and the path does not exist.
    """
    if empty_columns := [column for column in ("path", "patient") if not cells[column]]:
        raise ValueError(f"{empty_columns[0]} is empty")
    path = base_directory / cells["path"].replace("\\", "/")
    if check_file and not is_existing_path(path):
        raise ValueError(f"there is no file or directory {cells['path']} (paths are relative to the manifest)")
    return path
