"""Parallel planes as a file stores them, with directions in DICOM's patient coordinates (LPS)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ct_phase.errors import UnreadableError
from ct_phase.findings import ErrorCode, Finding

MAX_POSITION_MM = 1e6

# Takes indices and yields (index, image) pairs in the order that is fastest to decode. Yields a finding instead for
# each image that cannot be decoded.
Decoder = Callable[[Sequence[int]], Iterator[tuple[int, np.ndarray] | Finding]]


@dataclass(frozen=True)
class PlaneStack:
    """Parallel planes in their stored orientation. Each triple is in the order plane, row, column."""

    directions: np.ndarray  # (3, 3): the unit vector along which each index increases
    offsets_mm: tuple[np.ndarray, np.ndarray, np.ndarray]  # ascending, along those directions
    pixel_spacing_mm: tuple[float, float]
    read_planes: Decoder
    corners_mm: np.ndarray  # (planes, 3): the position of each plane's first pixel

    @classmethod
    def from_planes(
        cls,
        directions: np.ndarray,
        corners_mm: np.ndarray,
        shape: tuple[int, int],
        pixel_spacing_mm: tuple[float, float],
        read_planes: Decoder,
    ) -> Self:
        """Validate the geometry and create a stack of planes with `shape` (rows, columns).

        `corners_mm` (planes, 3) holds the position of each plane's first pixel, sorted along `directions[0]`. Raises
        `UnreadableError` if the positions, directions or pixel spacing are invalid.
        """
        if not (np.isfinite(directions).all() and np.isfinite(corners_mm).all()):
            raise UnreadableError("its position or orientation is not a number", ErrorCode.BAD_GEOMETRY)
        if np.abs(corners_mm).max() > MAX_POSITION_MM:
            raise UnreadableError("its slices lie at impossible positions", ErrorCode.BAD_GEOMETRY)
        if abs(np.linalg.det(directions)) < 0.5:
            raise UnreadableError("its axes are far from perpendicular", ErrorCode.BAD_GEOMETRY)
        if not all(0.01 <= spacing <= 100 for spacing in pixel_spacing_mm):
            message = "its pixel spacing of {:g} x {:g} mm is impossible".format(*pixel_spacing_mm)
            raise UnreadableError(message, ErrorCode.BAD_GEOMETRY)
        row_offsets_mm, column_offsets_mm = (
            corners_mm[0] @ direction + spacing * np.arange(size)
            for direction, spacing, size in zip(directions[1:], pixel_spacing_mm, shape, strict=True)
        )
        return cls(
            directions,
            (corners_mm @ directions[0], row_offsets_mm, column_offsets_mm),
            pixel_spacing_mm,
            read_planes,
            corners_mm,
        )
