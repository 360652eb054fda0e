"""Reader for the DeepLesion download: 16-bit PNG slices and DL_info.csv."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ct_phase.data.downloads import iter_dataset_files
from ct_phase.errors import UsageError
from ct_phase.utils.csv_tables import read_rows, reject_invalid_rows

_SERIES_PATTERN = re.compile(r"\d{6}_\d\d_\d\d")  # a directory name: patient, study and series
_SLICE_FILE_PATTERN = re.compile(rf"({_SERIES_PATTERN.pattern})_\d+\.png")
_STORED_OFFSET_HU = 32768
_DEFAULT_PIXEL_SPACING_MM = 0.8


class LesionSlice(NamedTuple):
    """One PNG slice of DeepLesion."""

    path: Path
    patient: str
    pixel_spacing_mm: float

    def read_hu(self) -> np.ndarray:
        """Return the slice in HU. Raises `UsageError` if the file is damaged or is not a 16-bit image."""
        try:
            with Image.open(self.path) as image:
                mode, stored_values = image.mode, np.asarray(image, np.float32)
        except OSError:
            raise UsageError(f"{self.path} is damaged; unpack it again, and run the same command to resume") from None
        if not mode.startswith("I"):
            raise UsageError(f"{self.path} is an 8-bit windowed image, as in Key_slices, not HU: use Images_png")
        return stored_values - _STORED_OFFSET_HU


def read_deeplesion(directory: Path, include_context: bool = False) -> list[LesionSlice]:
    """Return the key slices that DL_info.csv lists, or all slices if `include_context` is set.

    Returns an empty list if `directory` is not a DeepLesion download, and raises `UsageError` if it is incomplete.
    """
    files = list(iter_dataset_files(directory))
    images = {f"{path.parent.name}_{path.name}": path for path in files if _SERIES_PATTERN.fullmatch(path.parent.name)}
    images = {name: path for name, path in images.items() if _SLICE_FILE_PATTERN.fullmatch(name)}
    if not images:
        if any(_SLICE_FILE_PATTERN.fullmatch(path.name) for path in files):
            raise UsageError(
                f"{directory} contains only Key_slices, 8-bit windowed pictures that are not HU: use Images_png"
            )
        return []
    sibling_tables = directory.resolve().parent.glob("*.csv")
    table_path = next((path for path in [*files, *sibling_tables] if path.name.lower() == "dl_info.csv"), None)
    if table_path is None:
        raise UsageError(f"there is no DL_info.csv in {directory} or its parent directory")
    key_slice_spacings = _read_pixel_spacings(table_path)
    series_spacings = {name.rsplit("_", 1)[0]: spacing_mm for name, spacing_mm in key_slice_spacings.items()}
    slices = [
        LesionSlice(path, name[:6], series_spacings.get(path.parent.name, _DEFAULT_PIXEL_SPACING_MM))
        for name, path in images.items()
        if include_context or name in key_slice_spacings
    ]
    if not slices:
        raise UsageError(f"none of the slices that {table_path} lists is under {directory}")
    slices[0].read_hu()
    return slices


def _read_pixel_spacings(table_path: Path) -> dict[str, float]:
    """Return the pixel spacing in mm of each key slice, by file name."""
    spacings_mm, row_errors = {}, []
    for line_number, cells in read_rows(table_path, ("file_name", "spacing_mm_px_")):
        if (spacing := re.match(r"\d*\.?\d+", cells["spacing_mm_px_"])) and float(spacing[0]):
            spacings_mm[cells["file_name"]] = float(spacing[0])
        else:
            row_errors.append(
                (line_number, f"Spacing_mm_px_ must be like 0.8, 0.8, 5; got {cells['spacing_mm_px_']!r}")
            )
    reject_invalid_rows(table_path, row_errors)
    return spacings_mm
