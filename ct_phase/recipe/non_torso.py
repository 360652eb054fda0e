"""Synthetic non-torso examples. Real heads and limbs are few, so these extend the class to other archive content."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from ct_phase.recipe.slice_dataset import ADULT_PIXEL_MM, CANVAS, FLOOR_HU, SliceStack, Source, SourceKind

_SLICE_COUNT, _SIZE_PIXELS, _PIXEL_MM = 8, 180, 2.0
_X, _Y = np.meshgrid(*[(np.arange(_SIZE_PIXELS) - _SIZE_PIXELS / 2) * _PIXEL_MM] * 2)
_MIN_RESLICE_LENGTH_MM = 170.0


def generate_non_torso_stacks(real_stacks: Sequence[SliceStack], procedural_count: int) -> Iterator[SliceStack]:
    """Yield `procedural_count` procedural volumes, mirrored pairs of real limbs, and non-axial views of real torsos."""
    rng = np.random.default_rng(0)
    renderers = (
        _render_head,
        _render_skull_phantom,
        _render_neck,
        _render_legs,
        _render_test_object,
        _render_head,
        _render_legs,
        _render_test_object,
        _render_texture,
    )
    for index in range(procedural_count):
        hu = np.stack([renderers[index % len(renderers)](rng) for _ in range(_SLICE_COUNT)])
        yield SliceStack.from_slices(
            Source(SourceKind.NON_TORSO), ndimage.gaussian_filter(hu, (0, 0.5, 0.5)), (_PIXEL_MM, _PIXEL_MM)
        )
    yield from (_create_mirrored_pair(stack, rng) for stack in real_stacks if stack.source.kind is SourceKind.NON_TORSO)
    volumes = [stack for stack in real_stacks if stack.source.kind is SourceKind.VOLUME]
    long_volumes = [stack for stack in volumes if len(stack.hu) * stack.source.step_mm > _MIN_RESLICE_LENGTH_MM]
    yield from (
        _reslice_non_axial(long_volumes[index], rng)
        for index in rng.permutation(len(long_volumes))[: procedural_count // 4]
    )


def _create_mirrored_pair(limb: SliceStack, rng: np.random.Generator) -> SliceStack:
    left = limb.hu[..., : round(CANVAS.size * rng.uniform(0.85, 1))]
    return SliceStack.from_slices(limb.source, np.concatenate([left, left[..., ::-1]], axis=2), (1.0, 1.0))


def _reslice_non_axial(torso: SliceStack, rng: np.random.Generator) -> SliceStack:
    coronal_or_sagittal = np.moveaxis(torso.hu, rng.integers(1, 3), 0)
    plane_positions = np.linspace(0.25, 0.75, _SLICE_COUNT) * CANVAS.size
    source = Source(SourceKind.NON_TORSO, torso.source.patient)
    return SliceStack.from_slices(
        source, coronal_or_sagittal[plane_positions.astype(int)], (torso.source.step_mm, ADULT_PIXEL_MM)
    )


def _generate_noise(rng: np.random.Generator, sigma_mm: float) -> np.ndarray:
    noise = ndimage.gaussian_filter(rng.standard_normal(_X.shape), sigma_mm / _PIXEL_MM)
    return noise / noise.std()


def _compute_ellipse_distance(x: float, y: float, width: float, height: float) -> np.ndarray:
    """Return the normalized distance from (`x`, `y`): below 1 inside the semi-axes `width` and `height`, in mm."""
    return np.hypot((_X - x) / width, (_Y - y) / height)


def _add_vessels(hu: np.ndarray, rng: np.random.Generator, vessel_count: int) -> np.ndarray:
    """Draw vessels in `hu`, in place. Heads and limbs are also scanned with contrast, so vessels imply no torso."""
    vessel_hu, (rows, columns) = rng.choice([45, 130, 200, 380]), np.nonzero((hu > 0) & (hu < 100))
    for pixel_index in rng.integers(len(rows), size=vessel_count) if len(rows) else ():
        radius = rng.uniform(2, 6)
        hu[_compute_ellipse_distance(_X[0, columns[pixel_index]], _Y[rows[pixel_index], 0], radius, radius) < 1] = (
            vessel_hu
        )
    return hu


def _render_head(rng: np.random.Generator) -> np.ndarray:
    scale = rng.uniform(0.6, 1.1)
    ellipse_distance = _compute_ellipse_distance(
        0, 0, scale * rng.uniform(68, 82), scale * rng.uniform(85, 100)
    ) + 0.015 * _generate_noise(rng, 12)
    hu = np.select(
        [ellipse_distance < rng.uniform(0.86, 0.93), ellipse_distance < 1, ellipse_distance < 1.05],
        [32 + 5 * _generate_noise(rng, 5), 700, 20],
        FLOOR_HU,
    )
    if rng.random() < 0.5:  # skull base and face: a symmetric random pattern of bone, sinuses and fat
        face_noise = _generate_noise(rng, rng.uniform(4, 8))
        face_noise = (face_noise + face_noise[:, ::-1]) / 1.4
        face = (ellipse_distance < 1.03) & (rng.uniform(-30, 40) > _Y)
        hu = np.where(
            face, np.select([face_noise > 0.7, face_noise > 0.25, face_noise < -1.2], [FLOOR_HU, 550, FLOOR_HU], 50), hu
        )
    return _add_vessels(hu, rng, 5)


def _render_skull_phantom(rng: np.random.Generator) -> np.ndarray:
    """Render a skull embedded in plastic, which can be as dense as an enhanced liver."""
    hu = _render_head(rng)
    cast = _compute_ellipse_distance(0, 0, rng.uniform(75, 100), rng.uniform(95, 115)) < 1
    return np.where(cast & (hu < 500) & (_generate_noise(rng, 10) < 1.8), rng.uniform(0, 140), hu)


def _render_neck(rng: np.random.Generator) -> np.ndarray:
    radius = rng.uniform(45, 70)
    hu = np.where(
        (_compute_ellipse_distance(0, 0, radius, radius * 1.1) < 1) & (np.abs(_generate_noise(rng, 6)) > 0.25),
        55.0,
        FLOOR_HU,
    )
    hu[_compute_ellipse_distance(0, 8, 24, 19) + 0.15 * _generate_noise(rng, 4) < 1] = rng.uniform(250, 550)
    hu[_compute_ellipse_distance(0, 14, 11, 8) < 1] = 30
    hu[_compute_ellipse_distance(0, -radius / 2, 12, 9) < 1] = FLOOR_HU
    return _add_vessels(hu, rng, 4)


def _render_legs(rng: np.random.Generator) -> np.ndarray:
    hu = np.full(_X.shape, FLOOR_HU)
    radius, bone_mm = rng.uniform(30, 85), int(rng.choice([12, 15, 18, 32]))
    for x in (0,) if rng.random() < 0.3 else np.array([-1, 1]) * (radius + rng.uniform(3, 35)):
        muscle = (_compute_ellipse_distance(x, 0, radius, radius) + 0.08 * _generate_noise(rng, 12) < 1) & (
            np.abs(_generate_noise(rng, 12)) > 0.1
        )
        hu[muscle] = rng.uniform(35, 70)
        bone = _compute_ellipse_distance(
            x + rng.normal(0, 8), rng.normal(-12, 8), bone_mm, bone_mm * 0.9
        ) + 0.06 * _generate_noise(rng, 8)
        hu[bone < 1] = 700
        hu[bone < (0.55 if bone_mm < 30 else 0.92)] = -60 if bone_mm < 30 else 160
    return _add_vessels(hu, rng, 4)


def _render_test_object(rng: np.random.Generator) -> np.ndarray:
    width = rng.uniform(60, 175)
    height = width * rng.choice([1, 0.7])
    hu = np.where(_compute_ellipse_distance(0, 0, width, height) < 1, rng.uniform(-10, 130), FLOOR_HU)
    for angle in np.linspace(0, 2 * np.pi, rng.integers(0, 9), endpoint=False):
        hu[_compute_ellipse_distance(0.6 * width * np.cos(angle), 0.6 * height * np.sin(angle), 12, 12) < 1] = (
            rng.uniform(-150, 600)
        )
    if rng.random() < 0.4:  # a rod at the position of the spine
        hu[_compute_ellipse_distance(0, 0.55 * height, 18, 18) < 1] = rng.uniform(200, 800)
    return hu


def _render_texture(rng: np.random.Generator) -> np.ndarray:
    hu = rng.uniform(-60, 150) + rng.choice([5, 20, 60, 200]) * _generate_noise(rng, rng.choice([0.1, 2, 6, 20]))
    return np.where(_compute_ellipse_distance(0, 0, rng.uniform(120, 300), rng.uniform(90, 300)) < 1, hu, FLOOR_HU)
