"""Operations on the border of a plane, where padding and fill values are found without reading its interior."""

import numpy as np


def get_sides(plane: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return views of the first and last row and the first and last column of `plane`."""
    return plane[0], plane[-1], plane[:, 0], plane[:, -1]


def get_corners(plane: np.ndarray) -> np.ndarray:
    """Return the four corner values of `plane`."""
    return plane[[0, 0, -1, -1], [0, -1, 0, -1]]


def select_border_runs(mask: np.ndarray) -> np.ndarray:
    """Return the pixels of `mask` that are connected to the border by a run of True along a row or a column."""
    selected = np.zeros_like(mask)
    for lines, selected_lines in ((mask, selected), (mask.T, selected.T)):
        for step in (1, -1):
            selected_lines[:, ::step] |= np.logical_and.accumulate(lines[:, ::step], axis=1)
    return selected
