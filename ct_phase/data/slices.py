"""Unlabeled slices for pretraining, from DeepLesion, a table of scans, or a directory of DICOM or NIfTI files."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ct_phase.data.deeplesion import LesionSlice, read_deeplesion
from ct_phase.data.manifests import resolve_row_path
from ct_phase.errors import UnreadableError, UsageError, convert_error_to_finding
from ct_phase.filesystem.walking import hash_file_versions
from ct_phase.models.preprocessing import Preprocessing
from ct_phase.scans.scan import Rejection, Scan
from ct_phase.scans.validation import MAX_MINIMUM_HU
from ct_phase.sources.discovery import find_scans
from ct_phase.utils.atomic import write_atomically
from ct_phase.utils.csv_tables import read_rows, reject_invalid_rows
from ct_phase.utils.hashing import compute_digest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PretrainingSlices:
    """A random-access collection of resampled slices."""

    patients: list[str]  # one entry per slice
    read_slice: Callable[[int], np.ndarray]  # returns (size, size) in HU; picklable, for non-forked loader workers
    file_versions_digest: str  # of the source files


def open_slices(
    data_path: Path,
    preprocessing: Preprocessing,
    output_directory: Path,
    include_context: bool = False,
    needs_patients: bool = False,
) -> PretrainingSlices:
    """Open the slices at `data_path` for random access.

    DeepLesion is read directly; `include_context` adds its context slices. Random access to volumes is slow, so their
    slices are cached under `output_directory`. `needs_patients` rejects a directory of volumes, which has no patient
    ids.
    """
    if data_path.is_dir() and (lesions := read_deeplesion(data_path, include_context)):
        patients, versions_digest = (
            [lesion.patient for lesion in lesions],
            hash_file_versions(lesion.path for lesion in lesions),
        )
        return PretrainingSlices(patients, partial(_read_lesion_slice, lesions, preprocessing), versions_digest)
    if data_path.is_dir() and needs_patients:
        raise UsageError(
            f"the directory {data_path} names no patients to exclude; list its scans in a CSV of path and patient"
        )
    sources = [(data_path, None)] if data_path.is_dir() else read_source_table(data_path)
    versions_digest = hash_file_versions((path for path, _ in sources), excluded_directory=output_directory)
    cache_path = (
        output_directory / "training" / f"slices-{compute_digest(sources, versions_digest, preprocessing)}.int16"
    )
    if not (patients_path := cache_path.with_suffix(".json")).exists():
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with cache_path.open("wb") as file:
            patients = _write_sources(sources, preprocessing, file)
        if not patients:
            raise UsageError(f"{data_path} contains no CT slices")
        write_atomically(patients_path, json.dumps(patients))
    return PretrainingSlices(
        json.loads(patients_path.read_text()),
        partial(_read_cached_slice, cache_path, preprocessing.size),
        versions_digest,
    )


def _read_lesion_slice(lesions: list[LesionSlice], preprocessing: Preprocessing, index: int) -> np.ndarray:
    return preprocessing.resample(lesions[index].read_hu(), (lesions[index].pixel_spacing_mm,) * 2)


def _read_cached_slice(cache_path: Path, size: int, index: int) -> np.ndarray:
    stored = np.fromfile(cache_path, np.int16, size * size, offset=2 * size * size * int(index))
    return stored.reshape(size, size).astype(np.float32)


def read_source_table(table_path: Path) -> list[tuple[Path, str]]:
    """Return the `(path, patient)` pairs of a table. Raises `UsageError` if any row is invalid."""
    sources, row_errors = [], []
    for line_number, cells in read_rows(table_path, ("path", "patient")):
        try:
            sources.append((resolve_row_path(cells, table_path.parent), cells["patient"]))
        except ValueError as error:
            row_errors.append((line_number, str(error)))
    reject_invalid_rows(table_path, row_errors)
    return sources


def _write_sources(
    sources: Iterable[tuple[Path, str | None]], preprocessing: Preprocessing, file: BinaryIO
) -> list[str]:
    """Write the resampled slices of `sources` to `file` as int16, and return the patient of each slice written."""
    patients: list[str] = []
    for path, patient in sources:
        for scan in find_scans(path):
            start_offset, slice_count = file.tell(), 0
            try:
                for pixels in _iter_resampled_slices(scan, preprocessing, is_listed=patient is not None):
                    file.write(pixels)
                    slice_count += 1
            except UnreadableError as error:  # excludes OSError: a full disk must stop the run
                file.truncate(file.seek(start_offset))
                logger.warning("Excluded: %s: %s", scan.origin.source, error)
                continue
            # Patient tags are never read, so without a table the study is the best substitute for the patient.
            patients += [patient or scan.origin.study_uid or scan.origin.source] * slice_count
    return patients


def _iter_resampled_slices(scan: Scan | Rejection, preprocessing: Preprocessing, is_listed: bool) -> Iterator[bytes]:
    """Yield the selected slices of `scan` as int16 bytes. Raises `UnreadableError` if the scan is unusable."""
    if isinstance(scan, Rejection):
        raise UnreadableError(scan.reason)
    minimums_hu = []
    try:
        for _, hu in scan.iter_slices(preprocessing.choose_slices(scan.positions_mm)):
            minimums_hu.append(hu.min())
            yield preprocessing.resample(hu, scan.pixel_spacing_mm).round().astype(np.int16).tobytes()
    except Exception as error:
        raise UnreadableError(convert_error_to_finding(error).text) from error
    if not minimums_hu:
        raise UnreadableError("none of its slices can be decoded")
    # A directory may contain masks, whereas a scan listed in a table may just be clipped.
    if not is_listed and min(minimums_hu) > MAX_MINIMUM_HU:
        raise UnreadableError("it has neither air nor fat, so it is a mask or is not in HU")
