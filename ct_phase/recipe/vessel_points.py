"""Point annotations inside the vessels of real scans. The label maps contain too few portal veins for training."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ct_phase.models.anatomy import Tissue
from ct_phase.recipe.slice_dataset import UNKNOWN_TISSUE
from ct_phase.utils.csv_tables import read_rows, reject_invalid_rows

VESSELS = {"aorta": Tissue.AORTA, "portal_vein": Tissue.PORTAL_VEIN, "vena_cava": Tissue.VEIN}
CORE_RADIUS_MM = 3.5  # pixels within this distance of a point are inside its vessel
_MAX_RADIUS_MM = {"aorta": 12.5, "portal_vein": 8.5, "vena_cava": 12.5}
_FAT_RADIUS_MM, _FAT_HU = 25.0, 20.0  # in a clipped slice, fat is at 0 HU


class Mark(NamedTuple):
    """A point inside `vessel`, a key of `VESSELS`. The indices refer to the array of `Scan.read`."""

    slice: int
    vessel: str
    row: int
    column: int

    def compute_distances_mm(self, shape: tuple[int, ...], spacing_mm: tuple[float, float]) -> np.ndarray:
        """Return the distance from this point to each pixel of a slice with `shape` and pixel `spacing_mm`."""
        rows, columns = np.ogrid[: shape[0], : shape[1]]
        return np.hypot((rows - self.row) * spacing_mm[0], (columns - self.column) * spacing_mm[1])


def read_vessel_points(path: Path) -> dict[str, list[Mark]]:
    """Read a vessel points CSV, keyed by each scan's file or directory name. Raises UsageError for invalid rows."""
    points, row_errors = defaultdict(list), []
    for line_number, cells in read_rows(path, ("file", *Mark._fields)):
        index_cells = {name: cells[name] for name in ("slice", "row", "column")}
        if cells["vessel"].lower() in VESSELS and all(cell.isdecimal() for cell in index_cells.values()):
            point = Mark(vessel=cells["vessel"].lower(), **{name: int(cell) for name, cell in index_cells.items()})
            points[cells["file"]].append(point)
        else:
            row_errors.append(
                (line_number, f"slice, row and column must be integers >= 0, and vessel one of {', '.join(VESSELS)}")
            )
    reject_invalid_rows(path, row_errors)
    return dict(points)


def segment_vessels(points: Sequence[Mark], hu: np.ndarray, spacing_mm: tuple[float, float]) -> np.ndarray:
    """Return tissue labels with the shape of `hu`, by region growing from `points` over pixels of similar density.

    Fat near a point is labeled `Tissue.OTHER`, and all remaining pixels are `UNKNOWN_TISSUE`.
    """
    labels, nearest_mm = np.full(hu.shape, UNKNOWN_TISSUE, np.uint8), np.full(hu.shape, np.inf, np.float32)
    for point in points:
        image, slice_labels = ndimage.gaussian_filter(hu[point.slice], 0.9), labels[point.slice]
        distances_mm = point.compute_distances_mm(image.shape, spacing_mm)
        core = distances_mm <= CORE_RADIUS_MM
        core_hu = np.median(image[core])
        is_similar = (np.abs(image - core_hu) < max(22, 0.27 * core_hu)) & (
            distances_mm <= _MAX_RADIUS_MM[point.vessel]
        )
        vessel_mask = ndimage.binary_propagation(core, mask=is_similar | core) & (
            distances_mm < nearest_mm[point.slice]
        )
        slice_labels[(slice_labels == UNKNOWN_TISSUE) & (distances_mm < _FAT_RADIUS_MM) & (image < _FAT_HU)] = (
            Tissue.OTHER
        )
        slice_labels[vessel_mask], nearest_mm[point.slice][vessel_mask] = (
            VESSELS[point.vessel],
            distances_mm[vessel_mask],
        )
    return labels


def interpolate_vessel_points(points: Sequence[Mark]) -> Iterator[Mark]:
    """Yield `points`, then midpoints that fill one-slice gaps in the aorta and vena cava, which run straight."""
    yield from points
    straight_vessel_points = {(point.vessel, point.slice): point for point in points if point.vessel != "portal_vein"}
    for (vessel, slice_index), below in straight_vessel_points.items():
        above = straight_vessel_points.get((vessel, slice_index + 2))
        if above and (vessel, slice_index + 1) not in straight_vessel_points:
            yield Mark(slice_index + 1, vessel, (below.row + above.row) // 2, (below.column + above.column) // 2)
