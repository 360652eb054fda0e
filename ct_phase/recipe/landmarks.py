"""Anatomical landmarks of a scan, from which the body level of each slice is interpolated."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ct_phase.models.anatomy import ADULT_MM_PER_LEVEL, Level
from ct_phase.utils.csv_tables import parse_numeric_cell, read_rows, reject_invalid_rows

_DEFAULT_LIVER_LENGTH_MM = 160.0


class Landmarks(NamedTuple):
    """Landmark heights in mm above the lowest slice. A height just outside the scan may be an estimate."""

    ischium_mm: float | None = None
    iliac_crest_mm: float | None = None
    liver_tip_mm: float | None = None
    liver_dome_mm: float | None = None
    lung_apex_mm: float | None = None

    def interpolate_levels(self, heights_mm: np.ndarray) -> np.ndarray:
        """Return the body level at each of `heights_mm`, or NaN if no level landmark is set.

        Levels beyond the outermost landmarks are extrapolated with adult proportions.
        """
        landmark_heights_mm = (self.ischium_mm, self.iliac_crest_mm, self.liver_dome_mm, self.lung_apex_mm)
        level_by_height = {
            height: level for level, height in zip(Level, landmark_heights_mm, strict=True) if height is not None
        }
        if not level_by_height:
            return np.full(len(heights_mm), np.nan)
        extrapolation_mm = heights_mm - heights_mm.clip(min(level_by_height), max(level_by_height))
        return (
            np.interp(heights_mm, list(level_by_height), list(level_by_height.values()))
            + extrapolation_mm / ADULT_MM_PER_LEVEL
        )

    def compute_liver_distance_mm(self, heights_mm: np.ndarray) -> np.ndarray:
        """Return the distance of each of `heights_mm` above or below the liver, negative inside it.

        The result is NaN if neither `liver_dome_mm` nor `iliac_crest_mm` is set.
        """
        dome_mm = self.liver_dome_mm
        if dome_mm is None:
            dome_mm = np.nan if self.iliac_crest_mm is None else self.iliac_crest_mm + ADULT_MM_PER_LEVEL
        tip_mm = dome_mm - _DEFAULT_LIVER_LENGTH_MM if self.liver_tip_mm is None else self.liver_tip_mm
        return np.maximum(heights_mm - dome_mm, tip_mm - heights_mm)


def read_landmarks(path: Path) -> dict[str, Landmarks]:
    """Read a landmarks CSV, keyed by each scan's file or directory name. Raises UsageError for invalid rows."""
    landmarks, row_errors = {}, []
    for row in read_rows(path, ("file", *Landmarks._fields)):
        try:
            heights = [parse_numeric_cell(row.cells[name]) if row.cells[name] else None for name in Landmarks._fields]
            np.asarray_chkfinite([height or 0 for height in heights])
        except ValueError:
            row_errors.append((row.line_number, "each *_mm column must be a finite number or empty"))
        else:
            landmarks[row.cells["file"]] = Landmarks(*heights)
    reject_invalid_rows(path, row_errors)
    return landmarks
