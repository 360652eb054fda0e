"""Detects the zero-filled part of a file that an incomplete copy has allocated but not yet written."""

from collections.abc import Iterator

import numpy as np

from ct_phase.findings import Finding, ReviewCode

ZERO_FILLED = Finding(
    ReviewCode.ZERO_FILLED,
    "part of it is nothing but zeros, as in a file that is only half copied, or resampled with a fill value of 0",
)

_TAIL_FRACTION = 1 / 8
_MAX_AIR_HU, _MIN_TISSUE_HU = -900, -300
_MAX_BLANK_PLANE_FRACTION = 0.05  # valid volumes can be padded with a few blank planes


class ZeroFillCheck:
    """A check for zero-filled regions in the planes of one volume.

    If a stored zero maps to air, only an axial plane can distinguish zero fill from real air.
    """

    def __init__(self, is_axial: bool) -> None:
        self._is_axial = is_axial
        self._plane_count = self._blank_plane_count = 0
        self._is_truncated = False

    def inspect_plane(self, stored_values: np.ndarray, hu: np.ndarray) -> None:
        """Check whether one plane ends in zeros. `stored_values` and `hu` have the shape (rows, columns)."""
        self._plane_count += 1
        if stored_values[-max(round(len(stored_values) * _TAIL_FRACTION), 1) :].any():
            return
        written_rows = np.flatnonzero(stored_values.any(axis=1))
        if hu[-1, -1] > _MAX_AIR_HU:
            self._is_truncated = True
        elif self._is_axial and not len(written_rows):
            self._blank_plane_count += 1
        elif self._is_axial:
            # The last nonzero row may be partly written, so test the row before it.
            self._is_truncated |= _is_truncated_inside_body(hu, row_index=max(int(written_rows[-1]) - 1, 0))

    def iter_findings(self) -> Iterator[Finding]:
        """Yield a `ZERO_FILLED` finding if the inspected planes indicate an incomplete copy."""
        if self._is_truncated or self._blank_plane_count > _MAX_BLANK_PLANE_FRACTION * self._plane_count:
            yield ZERO_FILLED


def _is_truncated_inside_body(hu: np.ndarray, row_index: int) -> bool:
    """Return whether the body is still wide at `row_index`. An intact body narrows toward its edge."""
    tissue_fractions = (hu > _MIN_TISSUE_HU).mean(axis=1)
    return bool(tissue_fractions[row_index] > max(0.75 * tissue_fractions.max(), 0.1))
