"""Conversion of HU slices to model input, using only NumPy. Shared by training and all inference paths."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

CENTERING_MODES = ("image", "body")
SOFT_TISSUE_HU = 10.0  # above fat, most of the table, and the floor of clipped training slices
AIR_HU = -1000.0
_MIN_FIELD_FRACTION = 0.25  # of `field_of_view_mm`
_FIELD_STEP_MM = 4.0
_MAX_FIRST_PASS_STEP_MM = 55.0
# Omitted from `to_dict` when disabled: format 1 checkpoints lack these keys, and their fingerprints must not change.
_OPTIONAL_KEYS = ("field_in_radii", "clip_last", "first_look")


class GridAxis(NamedTuple):
    """The center and step of the output pixels along one axis of a slice, in input pixels."""

    center: float
    step: float


@dataclass(frozen=True)
class Preprocessing:
    """Slice selection, resampling and windowing settings.

    The defaults are the paper's: every slice, uncropped, at 512 px, with a window of 50/400 HU.
    """

    windows: tuple[tuple[float, float], ...] = ((50.0, 400.0),)  # (center, width) in HU; one channel per window
    size: int = 512
    field_of_view_mm: float | None = None  # None scales the full matrix to `size`
    centre: str = "image"
    slice_step_mm: float | None = None  # None selects every slice
    min_slices: int = 1  # a short scan is sampled more densely to reach this count
    max_slices: int = 2048  # a long scan is sampled more sparsely to stay within this count
    fixed_step: bool = False  # for 3D networks: keep the step, repeat slices if necessary, and center-crop
    # Scales each slice so that an infant appears as large as an adult: the width of the field of view, as a multiple
    # of the body's radius of gyration. The width is at most `field_of_view_mm`.
    field_in_radii: float | None = None
    clip_last: bool = False  # clip after resampling; clipping first would overestimate the density of a noisy scan
    first_look: int | None = None  # slice count of the first inference pass; more are read only if it is uncertain

    def __post_init__(self) -> None:
        object.__setattr__(self, "windows", tuple((float(c), float(w)) for c, w in self.windows))
        if self.centre not in CENTERING_MODES:
            raise ValueError(f"centre must be one of {CENTERING_MODES}; got {self.centre!r}")

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as they are stored in config.json."""
        settings = asdict(self) | {"windows": [list(window) for window in self.windows]}
        return {key: value for key, value in settings.items() if value or key not in _OPTIONAL_KEYS}

    @property
    def hu_range(self) -> tuple[float, float]:
        """The minimum and maximum HU over all windows."""
        return min(c - w / 2 for c, w in self.windows), max(c + w / 2 for c, w in self.windows)

    def choose_slices(self, positions_mm: np.ndarray) -> list[int]:
        """Return indices into the ascending `positions_mm` that are evenly spaced in mm."""
        available_count = len(positions_mm)
        spacing_mm = float(np.median(np.diff(positions_mm))) if available_count > 1 else 1.0
        length_mm = float(np.ptp(positions_mm)) + spacing_mm
        count = (
            available_count
            if self.slice_step_mm is None
            else max(round(length_mm / self.slice_step_mm), self.min_slices)
        )
        count = min(count, self.max_slices)
        if count >= available_count and not self.fixed_step:
            return list(range(available_count))
        step_mm = self.slice_step_mm if self.fixed_step and self.slice_step_mm else length_mm / count
        # The 0.013 mm offset breaks ties between two equidistant slices consistently, however the positions are
        # rounded.
        targets_mm = (positions_mm[0] + positions_mm[-1]) / 2 + step_mm * (np.arange(count) - (count - 1) / 2) + 0.013
        nearest = np.interp(targets_mm, positions_mm, np.arange(available_count)).round().astype(int)
        return (nearest if self.fixed_step else np.unique(nearest)).tolist()

    def plan_looks(self, positions_mm: np.ndarray) -> tuple[list[int], list[int]]:
        """Return the slice indices of the first inference pass, and the additional indices for a second pass.

        If `first_look` is set, the first pass includes both end slices, which show the extent of the scan.
        """
        selected_indices = self.choose_slices(positions_mm)
        if self.first_look is None:
            return selected_indices, []
        selected_indices = sorted({0, *selected_indices[1:-1], len(positions_mm) - 1})
        count = max(self.first_look, round(np.ptp(positions_mm) / _MAX_FIRST_PASS_STEP_MM))
        first_pass = {selected_indices[round(offset)] for offset in np.linspace(0, len(selected_indices) - 1, count)}
        return sorted(first_pass), [index for index in selected_indices if index not in first_pass]

    def grid(self, hu: np.ndarray, pixel_spacing_mm: tuple[float, float]) -> list[GridAxis]:
        """Return the output grid of the slice `hu`, as one axis for the rows and one for the columns."""
        field_mm = self.field_of_view_mm or max(np.multiply(hu.shape, pixel_spacing_mm))
        centers = [(length - 1) / 2 for length in hu.shape]
        if self.centre == "body" and (tissue_mask := hu[::2, ::2] > SOFT_TISSUE_HU).any():
            means, deviations = 2 * np.transpose(
                [_compute_moments(np.count_nonzero(tissue_mask, axis=axis)) for axis in (1, 0)]
            )
            centers = [round(mean) for mean in means]
            if self.field_in_radii:
                body_field_mm = self.field_in_radii * np.hypot(*deviations * pixel_spacing_mm)
                field_mm = np.clip(
                    round(body_field_mm / _FIELD_STEP_MM) * _FIELD_STEP_MM, _MIN_FIELD_FRACTION * field_mm, field_mm
                )
        return [GridAxis(c, float(field_mm / self.size / mm)) for c, mm in zip(centers, pixel_spacing_mm, strict=True)]

    def resample(self, hu: np.ndarray, pixel_spacing_mm: tuple[float, float]) -> np.ndarray:
        """Resample the slice `hu` to (size, size), in HU. Unless `clip_last` is set, clip it to `hu_range` first."""
        return self.resample_to_grid(hu, *self.grid(hu, pixel_spacing_mm))

    def resample_to_grid(self, hu: np.ndarray, rows: GridAxis, columns: GridAxis) -> np.ndarray:
        """Resample the slice `hu` like `resample`, but onto the grid given by `rows` and `columns`."""
        low, high = (AIR_HU, None) if self.clip_last else self.hu_range
        image = np.clip(hu, low, high, dtype=np.float32)
        if hu.shape == (self.size, self.size) and np.allclose([rows, columns], [(self.size - 1) / 2, 1]):
            return image
        image -= low  # so that output pixels outside the input matrix get the value `low`
        row_weights, column_weights = (
            _build_resampling_matrix(hu.shape[0], self.size, *rows),
            _build_resampling_matrix(hu.shape[1], self.size, *columns),
        )
        return row_weights @ image @ column_weights.T + np.float32(low)

    def window(self, hu: np.ndarray) -> np.ndarray:
        """Convert `hu` (height, width) to (channels, height, width) in the range 0-1, with one channel per window."""
        return np.stack([np.clip((hu - center) / width + 0.5, 0, 1) for center, width in self.windows])

    def pixel_values(
        self,
        slices: Iterable[tuple[int, np.ndarray]],
        selected_indices: list[int],
        pixel_spacing_mm: tuple[float, float],
        dtype: Any = np.float32,
    ) -> tuple[list[int], np.ndarray]:
        """Return the `selected_indices` that occur in `slices`, and their model input (slices, channels, size, size).

        `slices` yields `(index, hu)` pairs. Only one slice at a time is held at full resolution.
        """
        images = {index: self.window(self.resample(hu, pixel_spacing_mm)).astype(dtype) for index, hu in slices}
        decoded_indices = [index for index in selected_indices if index in images]
        shape = (len(decoded_indices), len(self.windows), self.size, self.size)
        return decoded_indices, np.array([images[index] for index in decoded_indices], dtype).reshape(shape)

    def read(self, scan: Any, dtype: Any = np.float32) -> np.ndarray:
        """Return the model input for `scan`, a `ct_phase.Scan`, without validating that it can be classified."""
        selected_indices = self.choose_slices(scan.positions_mm)
        return self.pixel_values(
            scan.iter_slices(sorted(set(selected_indices))), selected_indices, scan.pixel_spacing_mm, dtype
        )[1]


def _compute_moments(profile: np.ndarray) -> tuple[float, float]:
    """Return the mean and standard deviation of the bin indices of the histogram `profile`."""
    positions, total = np.arange(len(profile)), profile.sum()
    mean = profile @ positions / total
    return mean, np.sqrt(profile @ (positions - mean) ** 2 / total)


@lru_cache(maxsize=16)
def _build_resampling_matrix(length: int, size: int, center: float, step: float) -> np.ndarray:
    """Return the (size, length) matrix that averages over each output pixel's area, or interpolates if upsampling."""
    targets = (center + step * (np.arange(size) - (size - 1) / 2)).astype(np.float32)
    distances = np.abs(targets[:, None] - np.arange(length, dtype=np.float32))
    width = max(step, 1.0)
    return np.clip((width + 1) / 2 - distances, 0, 1) / np.float32(width)
