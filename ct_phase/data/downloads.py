"""Readers for the downloads of the paper's two labeled datasets. Directories are searched recursively."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ct_phase.data.manifests import LabeledScan, parse_phase_cell, parse_scan_rows, read_manifest
from ct_phase.errors import UsageError
from ct_phase.phases import PHASES
from ct_phase.utils.csv_tables import MissingColumnsError, read_rows

_WAW_TACE_SCAN_PATTERN = re.compile(r"(\d+)_([0-3])_scan\.nii(\.gz)?")


class NoLabelsError(UsageError):
    """The input provides no phase labels."""


def read_labeled_scans(data_path: Path, check_files: bool = True) -> list[LabeledScan]:
    """Return the scans of a manifest, a VinDr Multiphase download or a WAW-TACE download.

    `check_files` verifies that the paths in a manifest exist. Raises `NoLabelsError` if `data_path` has no labels.
    """
    if not data_path.is_dir():
        return _read_table(data_path, check_files)
    if table_path := next((path for path in iter_dataset_files(data_path) if path.name.lower() == "labels.csv"), None):
        return _read_table(table_path, check_files)
    if scans := read_waw_tace(data_path):
        return scans
    raise NoLabelsError(f"{data_path} contains neither a labels.csv nor WAW-TACE's <patient>_<phase>_scan.nii.gz files")


def _read_table(table_path: Path, check_files: bool) -> list[LabeledScan]:
    try:
        return read_manifest(table_path, check_files=check_files)
    except MissingColumnsError as manifest_error:
        try:
            return read_vindr(table_path)
        except MissingColumnsError:
            raise NoLabelsError(f"{manifest_error}, or VinDr's StudyInstanceUID, SeriesInstanceUID, Label") from None


def read_vindr(table_path: Path) -> list[LabeledScan]:
    """Return the scans that VinDr's label table lists.

    The table has no patient column. Each patient has one study, so the study UID identifies the patient.
    """
    rows = read_rows(table_path, ("studyinstanceuid", "seriesinstanceuid", "label"))
    walk_entries = os.walk(table_path.parent, followlinks=True)
    series_directories = {
        Path(directory).parts[-2:]: Path(directory) for directory, _, _ in walk_entries if "__MACOSX" not in directory
    }

    def parse_row(cells: dict[str, str]) -> LabeledScan:
        study_uid, series_uid = cells["studyinstanceuid"], cells["seriesinstanceuid"]
        if (study_uid, series_uid) not in series_directories:
            raise ValueError(f"there is no directory {study_uid}/{series_uid}; is every batch unpacked?")
        return LabeledScan(series_directories[study_uid, series_uid], study_uid, parse_phase_cell(cells["label"]))

    return parse_scan_rows(table_path, rows, parse_row)


def read_waw_tace(directory: Path) -> list[LabeledScan]:
    """Return the scans under `directory`. File names give the patient and phase; masks are named differently."""
    files = iter_dataset_files(directory)
    matches = {path.name: (path, match) for path in files if (match := _WAW_TACE_SCAN_PATTERN.fullmatch(path.name))}
    return [LabeledScan(path, match[1], PHASES[int(match[2])]) for path, match in matches.values()]


def iter_dataset_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` in sorted order, following symlinks and ignoring `__MACOSX` directories."""
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        subdirectories[:] = sorted(set(subdirectories) - {"__MACOSX"})
        yield from (Path(parent, name) for name in sorted(names))
