"""Domain shifts for evaluation, deliberately implemented independently of the training augmentations."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ct_phase.phases import NON_CONTRAST
from ct_phase.scans.scan import AIR_HU, Scan

UPPER_ABDOMEN_MM = 150.0
SMALL_FIELD_MM = 250.0


class Volume(NamedTuple):
    """An array in HU and its (slice, row, column) spacing in mm. `_asdict()` returns a pipeline input."""

    array: np.ndarray
    spacing: tuple[float, float, float]

    @classmethod
    def from_scan(cls, scan: Scan) -> "Volume":
        return cls(scan.read(), (scan.slice_spacing_mm, *scan.pixel_spacing_mm))

    def replace_array(self, array: np.ndarray) -> "Volume":
        return self._replace(array=array)

    def scale_spacing(self, factor: float) -> "Volume":
        slice_mm, row_mm, column_mm = (factor * mm for mm in self.spacing)
        return self._replace(spacing=(slice_mm, row_mm, column_mm))


def generate_domain_shifts(
    volume: Volume, phase: str, region: str, limb_and_head: list[Volume]
) -> Iterator[tuple[str, Volume]]:
    """Yield `(shift_name, shifted_volume)` for each domain shift that applies to `region`.

    `limb_and_head` holds a limb and a head volume for building a whole-body scan, or is empty.
    """
    hu, pixel_mm = volume.array, volume.spacing[1]
    blurred = ndimage.gaussian_filter(hu, (0, 1.5 / pixel_mm, 1.5 / pixel_mm))
    noise = np.random.default_rng(0).standard_normal(hu.shape, np.float32)
    array_factories: dict[str, Callable[[], np.ndarray]] = {
        "25 HU of noise": lambda: hu + 25 * noise,
        "sharp kernel": lambda: hu + 1.5 * (hu - blurred),
        "smooth kernel": lambda: blurred,
        "calibration +10 HU": lambda: hu + 10,
        "calibration -10 HU": lambda: hu - 10,
        "enhancement x0.8": lambda: _scale_enhancement(hu, 0.8, phase),
        "enhancement x1.25": lambda: _scale_enhancement(hu, 1.25, phase),
        "prone": lambda: hu[:, ::-1, ::-1],
        "off-centre": lambda: np.pad(
            hu, [(0, 0), (round(80 / pixel_mm), 0), (0, round(110 / pixel_mm))], constant_values=AIR_HU
        ),
        "small field of view": lambda: _crop_to_small_field(hu, pixel_mm),
        "offset +24 HU": lambda: hu + 24,
        "offset -24 HU": lambda: hu - 24,
        "low dose, 70 HU of noise": lambda: hu + 70 * noise,
        "cone-beam shading": lambda: _add_shading(hu, pixel_mm),
        "metal streaks": lambda: _add_metal_streaks(hu, pixel_mm),
        "20 mm maximum projection": lambda: ndimage.maximum_filter1d(hu + 12 * noise, round(20 / volume.spacing[0]), 0),
    }
    for name, create_array in array_factories.items():
        yield name, volume.replace_array(create_array())
    yield "an infant's size (35%)", volume.scale_spacing(0.35)
    yield "a child's size (55%)", volume.scale_spacing(0.55)
    yield "an obese adult (130%, noisy)", volume.replace_array(hu + 30 * noise).scale_spacing(1.3)
    thin_volume = _reslice_volume(volume, 1.0)
    thin_noise = np.random.default_rng(1).standard_normal(thin_volume.array.shape, np.float32)
    yield "1 mm slices", thin_volume.replace_array(thin_volume.array + 12 * thin_noise)
    yield "10 mm slices", _reslice_volume(volume, 10.0)
    if region == "abdomen":
        yield "upper abdomen alone", _crop_to_upper_abdomen(volume)
        if limb_and_head:
            yield "inside a whole-body scan", _build_whole_body(volume, *limb_and_head)


def pad_to_torso_field(volume: Volume, field_mm: float = 450.0) -> Volume:
    """Center `volume` in a square field of view of `field_mm`, padded with air."""
    return volume.replace_array(_crop_or_pad(volume.array, [round(field_mm / mm) for mm in volume.spacing[1:]]))


def generate_blank_and_noise_volumes() -> Iterator[tuple[str, Volume]]:
    """Yield `(name, volume)` for constant and random volumes that contain no anatomy."""
    rng, shape, spacing = np.random.default_rng(0), (40, 256, 256), (5.0, 1.5, 1.5)
    disk = np.hypot(*np.ogrid[-1:1:256j, -1:1:256j]) < 0.8
    arrays = {
        "air": np.full(shape, AIR_HU),
        "zeros": np.zeros(shape),
        "uniform noise": rng.uniform(-1000, 1000, shape),
        "soft-tissue noise": rng.normal(40, 100, shape),
        "noisy cylinder": np.where(disk, rng.normal(45, 20, shape), AIR_HU),
    }
    return ((name, Volume(array, spacing)) for name, array in arrays.items())


def generate_plastic_phantoms() -> Iterator[tuple[str, Volume]]:
    """Yield `(name, volume)` for plastic skull and trunk phantoms that are as dense as enhanced organs."""
    rng, spacing = np.random.default_rng(0), (5.0, 1.5, 1.5)
    z, y, x = np.ogrid[-100:100:5, -192:192:1.5, -192:192:1.5]
    skull = np.sqrt((x / 75) ** 2 + (y / 95) ** 2 + (z / 120) ** 2)
    trunk, rod = np.hypot(x / 160, y / 110) + 0 * z, np.hypot(x, y - 65) + 0 * z
    for plastic_hu in (40, 80, 120):
        shapes = {
            "skull": np.select([skull < 0.88, skull < 0.97, skull < 1.04], [plastic_hu, 900, plastic_hu], AIR_HU),
            "trunk": np.select([rod < 18, trunk < 0.9, trunk < 1], [500, plastic_hu, -90], AIR_HU),
        }
        for name, hu in shapes.items():
            yield f"{name} of {plastic_hu} HU", Volume(hu + rng.normal(0, 8, hu.shape), spacing)


def _compute_center_offsets_mm(hu: np.ndarray, pixel_mm: float) -> tuple[np.ndarray, np.ndarray]:
    row, column = ndimage.center_of_mass((hu > -200).sum(0))
    rows, columns = np.ogrid[: hu.shape[1], : hu.shape[2]]
    return (rows - row) * pixel_mm, (columns - column) * pixel_mm


def _add_shading(hu: np.ndarray, pixel_mm: float) -> np.ndarray:
    """Add cone-beam shading: +45 HU at the body's center, -45 HU at 170 mm from it, and a lateral gradient."""
    dy_mm, dx_mm = _compute_center_offsets_mm(hu, pixel_mm)
    shading = 45 - 90 * np.minimum(np.hypot(dy_mm, dx_mm) / 170, 1.2) ** 2 + dx_mm / 10
    return hu + shading.astype(np.float32)


def _add_metal_streaks(hu: np.ndarray, pixel_mm: float) -> np.ndarray:
    """Add two metal rods next to the spine, and their streak artifacts, to every slice."""
    dy_mm, dx_mm = _compute_center_offsets_mm(hu, pixel_mm)
    rng, streaks = np.random.default_rng(2), np.zeros(hu.shape[1:], np.float32)
    for side in (-1, 1):
        distance, angle = np.hypot(dy_mm - 60, dx_mm + 18 * side), np.arctan2(dy_mm - 60, dx_mm + 18 * side)
        rays = ndimage.gaussian_filter1d(rng.normal(0, 2.5, 180), 1.5, mode="wrap")[np.degrees(angle).astype(int) % 180]
        streaks += np.where(distance < 4, 3000, 220 * rays / (1 + distance / 40))
    return hu + streaks


def _scale_enhancement(hu: np.ndarray, factor: float, phase: str) -> np.ndarray:
    """Scale the HU above unenhanced tissue by `factor`, including bone, as a change of tube voltage does."""
    baseline_hu = 100 if phase == NON_CONTRAST else 50
    return hu + (factor - 1) * np.maximum(hu - baseline_hu, 0)


def _crop_to_small_field(hu: np.ndarray, pixel_mm: float) -> np.ndarray:
    inside = np.hypot(*_compute_center_offsets_mm(hu, pixel_mm)) < SMALL_FIELD_MM / 2
    return np.where(inside, hu, AIR_HU)[:, inside.any(1)][:, :, inside.any(0)]


def _reslice_volume(volume: Volume, slice_mm: float) -> Volume:
    step = slice_mm / volume.spacing[0]
    hu = ndimage.uniform_filter1d(volume.array, max(round(step), 1), axis=0)
    positions = np.arange(0, len(hu) - 0.999, step)
    fraction = (positions % 1).astype(np.float32)[:, None, None]
    below, above = hu[positions.astype(int)], hu[np.minimum(positions.astype(int) + 1, len(hu) - 1)]
    return Volume(below + fraction * (above - below), (slice_mm, *volume.spacing[1:]))


def _crop_to_upper_abdomen(volume: Volume) -> Volume:
    """Return the z range at and just below the liver, located as the most solid tissue on the patient's right."""
    hu, slice_count = volume.array, round(UPPER_ABDOMEN_MM / volume.spacing[0])
    if len(hu) <= slice_count:
        return volume
    solid = ndimage.minimum_filter((hu > 10) & (hu < 220), (1, *[round(30 / volume.spacing[1])] * 2))
    middle_column = hu.shape[2] // 2
    liver_index = ndimage.uniform_filter1d(
        (solid[..., :middle_column].sum((1, 2)) - solid[..., middle_column:].sum((1, 2))).astype(float), 5
    ).argmax()
    start = int(np.clip(liver_index - 0.65 * slice_count, 0, len(hu) - slice_count))
    return volume.replace_array(hu[start : start + slice_count])


def _build_whole_body(volume: Volume, limb: Volume, head: Volume) -> Volume:
    def resample_part(part: Volume, length_mm: float) -> np.ndarray:
        slice_indices = np.linspace(0, len(part.array) - 1, round(length_mm / volume.spacing[0])).astype(int)
        zoom = part.spacing[1] / volume.spacing[1]
        return _crop_or_pad(ndimage.zoom(part.array, (1, zoom, zoom), order=0), volume.array.shape[1:])[slice_indices]

    return volume.replace_array(np.concatenate([resample_part(limb, 850), volume.array, resample_part(head, 300)]))


def _crop_or_pad(hu: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Center each slice in a matrix of `shape`, cropping it or padding it with air."""
    hu = np.pad(hu, [(0, 0), *[(size, size) for size in shape]], constant_values=AIR_HU)
    row, column = (
        (current_size - target_size) // 2 for current_size, target_size in zip(hu.shape[1:], shape, strict=True)
    )
    return hu[:, row : row + shape[0], column : column + shape[1]].copy()
