"""A procedural abdomen for the demo, the tests and training. It is not derived from patient data."""

from collections.abc import Iterator

import numpy as np

from ct_phase.models.anatomy import Tissue
from ct_phase.scans.scan import AIR_HU
from ct_phase.synthetic.tissues import UNENHANCED_HU, compute_enhancement_hu

TOP_MM, BOTTOM_MM = 120.0, -170.0  # from the lung bases to below the kidneys; 0 is at the porta hepatis
LIVER_TIP_MM, LIVER_DOME_MM = -60.0, 104.0  # +/- 10 mm
FIELD_OF_VIEW_MM = 380.0
FAT_HU, LUNG_HU, CORTICAL_BONE_HU = -100.0, -830.0, 650.0
CYLINDER_SEMI_AXIS_MM = 1e6  # large enough that an ellipsoid approximates a cylinder

Vector3 = tuple[float, float, float]
TissueRegion = tuple[np.ndarray, Tissue, float | None]  # mask, tissue, and HU (None: the tissue's unenhanced HU)


class Phantom:
    """A synthetic patient whose organs vary with `seed`. x increases to the left, y posteriorly, z superiorly."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed

    def render_volume(
        self, phase: str, positions_mm: np.ndarray, size: int = 256, noise_hu: float = 12.0, phase_progress: float = 0.6
    ) -> np.ndarray:
        """Return int16 HU of shape (len(positions_mm), size, size), spanning `FIELD_OF_VIEW_MM`.

        `phase_progress` is 0 at the start of `phase` and 1 at its end. `noise_hu` is the noise's standard deviation.
        """
        enhancement_hu, slices = compute_enhancement_hu(phase, phase_progress), []
        for z in positions_mm:
            hu, tissues = self.render_slice(z, size)
            hu = _blur_slice(hu + enhancement_hu[tissues] * (hu > -20))
            noise = np.random.default_rng([self.seed, int(abs(z) * 100), len(phase)]).normal(0, noise_hu, hu.shape)
            slices.append(np.maximum(hu + noise, AIR_HU).round().astype(np.int16))
        return np.stack(slices)

    def render_slice(
        self, z: float, size: int, field_of_view_mm: float = FIELD_OF_VIEW_MM
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the unenhanced HU and the `Tissue` of each pixel at `z` mm, both of shape (size, size)."""
        rng = np.random.default_rng(self.seed)  # the same random sequence at every z
        axis = np.linspace(-field_of_view_mm / 2, field_of_view_mm / 2, size, dtype=np.float32)
        x, y = np.meshgrid(axis / np.float32(rng.uniform(0.9, 1.08)), axis / np.float32(rng.uniform(0.88, 1.12)))
        a, b, c, d = rng.uniform(0, 2 * np.pi, 4).tolist()
        z = float(z)
        x, y = (
            x + 4 * np.sin(y / 31 + z / 47 + a) + 1.5 * np.sin(y / 11 + z / 19 + b),
            y + 4 * np.sin(x / 37 + z / 53 + c) + 1.5 * np.sin(x / 13 + z / 17 + d),
        )
        hu, tissues = np.full(x.shape, AIR_HU, np.float32), np.zeros(x.shape, np.uint8)
        for mask, tissue, override_hu in _CrossSection(x, y, z, rng).iter_regions():
            tissues[mask] = tissue
            hu[mask] = UNENHANCED_HU[tissue] if override_hu is None else override_hu
        return hu, tissues


class _CrossSection:
    """The anatomy in one axial plane."""

    def __init__(self, x: np.ndarray, y: np.ndarray, z: float, rng: np.random.Generator) -> None:
        self.x, self.y, self.z, self.rng = x, y, z, rng
        self.wall = np.hypot(x / 148, y / 104)
        self.cavity = self.wall < 0.9

    def iter_regions(self) -> Iterator[TissueRegion]:
        """Yield the tissue regions in drawing order: each one overwrites the previous ones."""
        yield self.wall < self.rng.uniform(1.05, 1.18), Tissue.OTHER, FAT_HU
        yield self.wall < 1, Tissue.OTHER, None
        yield self.cavity, Tissue.OTHER, FAT_HU if self.z < 75 else LUNG_HU
        yield from self._iter_bowel_regions()
        yield from self._iter_upper_organ_regions()
        for side in (-1, 1):
            yield from self._iter_kidney_regions(side)
        yield from self._iter_skeleton_regions()
        yield self._compute_ellipsoid_distance((-26, 4, 0), (13, 10, CYLINDER_SEMI_AXIS_MM)) < 1, Tissue.VEIN, None
        yield (
            self._compute_ellipsoid_distance((11, 10 + max(self.z, 0) / 6, 0), (11.5, 11.5, CYLINDER_SEMI_AXIS_MM)) < 1,
            Tissue.AORTA,
            None,
        )
        yield (
            self._compute_tube_mask((10, 4, -20), (4, -32, -45), 3.5)
            | self._compute_tube_mask((4, -32, -45), (2, -36, -130), 3),
            Tissue.ARTERY,
            None,
        )

    def _iter_bowel_regions(self) -> Iterator[TissueRegion]:
        for _ in range(34):
            x, y, z = self.rng.uniform((-105, -75, -190), (115, 5, -30))
            loop = self._compute_ellipsoid_distance((x, y, z), (self.rng.uniform(10, 22), 12, 32))
            contents_hu = int(self.rng.choice([15, 25, 35, -900]))
            yield (loop < 1) & self.cavity, Tissue.BOWEL, None
            yield (loop < 0.65) & self.cavity, Tissue.OTHER if contents_hu < 0 else Tissue.BOWEL, contents_hu
        stomach = self._compute_ellipsoid_distance((58, -35, 30), (42, 34, 52))
        yield (stomach < 1) & self.cavity, Tissue.BOWEL, None
        yield (stomach < 0.8) & self.cavity, Tissue.OTHER, 15

    def _iter_upper_organ_regions(self) -> Iterator[TissueRegion]:
        heart = self._compute_ellipsoid_distance((22, -36, 128), (58, 44, 46))
        yield heart < 1, Tissue.PANCREAS, None  # the myocardium enhances much as the pancreas does
        yield heart < 0.78, Tissue.ARTERY, None
        yield self._compute_ellipsoid_distance((28, -20, -22), (62, 11, 19)) < 1, Tissue.PANCREAS, None
        yield (self._compute_ellipsoid_distance((100, 40, 28), (34, 48, 58)) < 1) & self.cavity, Tissue.SPLEEN, None
        lobes = (
            self._compute_ellipsoid_distance((-84, -2, 22), (62, 88, 84)),
            self._compute_ellipsoid_distance((-18, -56, 36), (72, 34, 42)),
        )
        liver = (np.minimum(*lobes) < 1) & self.cavity
        yield liver, Tissue.LIVER, None
        for end in ((-112, 34, 22), (-92, -44, 26), (-8, -62, 48)):
            yield self._compute_tube_mask((-30, 0, 78), end, 3.8) & liver, Tissue.HEPATIC_VEIN, None
        for end in ((-104, 22, 8), (-98, -30, 14), (-30, -58, 26)):
            yield self._compute_tube_mask((-48, -16, 2), end, 4) & liver, Tissue.PORTAL_VEIN, None
        for end, radius in (((-48, -16, 2), 7), ((84, 18, -6), 4), ((-14, -36, -125), 5)):
            yield self._compute_tube_mask((-10, -24, -34), end, radius), Tissue.PORTAL_VEIN, None

    def _iter_kidney_regions(self, side: int) -> Iterator[TissueRegion]:
        center = (side * 68 + self.rng.normal(0, 4), 42 + self.rng.normal(0, 4), side * 8 - 72 + self.rng.normal(0, 8))
        depth = self._compute_ellipsoid_distance(center, (27, 29, 55), jitter_mm=0)
        pyramids = np.sin(7 * np.arctan2(self.y - center[1], self.x - center[0]) + self.z / 14) > -0.55
        yield (depth < 1.15) & self.cavity, Tissue.OTHER, FAT_HU
        yield depth < 1, Tissue.CORTEX, None
        yield (depth < 0.76) & pyramids, Tissue.MEDULLA, None
        hilum = self._compute_ellipsoid_distance(
            (center[0] - side * 10, center[1] - 8, center[2]), (17, 13, 30), jitter_mm=0
        )
        yield hilum < 1, Tissue.OTHER, FAT_HU
        yield hilum < 0.6, Tissue.RENAL_SINUS, None

    def _iter_skeleton_regions(self) -> Iterator[TissueRegion]:
        for side in (-1, 1):
            yield (
                self._compute_ellipsoid_distance((side * 30, 80, 0), (29, 21, CYLINDER_SEMI_AXIS_MM)) < 1,
                Tissue.MUSCLE,
                None,
            )
            yield self._compute_ellipsoid_distance((side * 33, 38, -190), (19, 19, 150)) < 1, Tissue.MUSCLE, None
        ribs = np.sin(13 * np.arctan2(np.abs(self.x), self.y) + self.z / 6) > 0.6
        yield ribs & (np.abs(self.wall - 0.94) < 0.025) & (self.z > self.y * -0.4 - 30), Tissue.BONE, CORTICAL_BONE_HU
        arch = np.hypot(self.x / 15, (self.y - 66) / 14)
        yield (arch < 1) | (np.hypot(self.x / 4, (self.y - 86) / 14) < 1), Tissue.BONE, CORTICAL_BONE_HU * 0.6
        yield arch < 0.62, Tissue.OTHER, 25
        body = np.hypot(self.x / 21, (self.y - 41) / 17)
        yield body < 1, Tissue.BONE, CORTICAL_BONE_HU * 0.7
        yield body < 0.87, Tissue.BONE, None if self.z % 32 > 6 else 90

    def _compute_ellipsoid_distance(self, center: Vector3, radii: Vector3, jitter_mm: float = 2.5) -> np.ndarray:
        """Return the normalized distance from a randomly shifted and scaled ellipsoid's center: below 1 inside."""
        x, y, z = self.rng.normal(center, jitter_mm).tolist()
        a, b, c = (self.rng.uniform(0.88, 1.12, 3) * radii).tolist()
        if abs(self.z - z) > 1.2 * c:
            return np.broadcast_to(np.float32(2), self.x.shape)
        return np.sqrt(((self.x - x) / a) ** 2 + ((self.y - y) / b) ** 2 + ((self.z - z) / c) ** 2)

    def _compute_tube_mask(self, start: Vector3, end: Vector3, radius: float) -> np.ndarray:
        dx, dy, dz = (self.rng.normal(end, 4) - start).tolist()
        x, y, z = self.x - start[0], self.y - start[1], self.z - start[2]
        axis_fraction = np.clip((x * dx + y * dy + z * dz) / (dx**2 + dy**2 + dz**2), 0, 1)
        return (x - axis_fraction * dx) ** 2 + (y - axis_fraction * dy) ** 2 + (z - axis_fraction * dz) ** 2 < radius**2


def _blur_slice(hu: np.ndarray) -> np.ndarray:
    """Blur `hu` by about one pixel, to simulate a scanner's limited resolution."""
    for axis in (0, 1):
        hu = (np.roll(hu, 1, axis) + 4 * hu + np.roll(hu, -1, axis)) / 6
    return hu
