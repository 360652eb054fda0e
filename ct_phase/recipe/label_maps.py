"""Organ label maps and their conversion to `Tissue` values."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ct_phase.models.anatomy import Tissue
from ct_phase.recipe.landmarks import Landmarks
from ct_phase.recipe.slice_dataset import UNKNOWN_TISSUE
from ct_phase.scans.scan import Scan
from ct_phase.sources.discovery import find_scans

_CORTEX_MM, _HILUM_MM = 5.0, 12.0
_BONE_HU, _MARROW_HU, _FAT_HU = 180.0, 70.0, -30.0

# Patterns for TotalSegmentator and AMOS label names. The first match wins; unmatched labels become `Tissue.OTHER`.
_LABEL_PATTERNS = {
    Tissue.PORTAL_VEIN: "portal",
    Tissue.PANCREAS: "pancreas|myocardium",
    Tissue.AORTA: "aorta",
    Tissue.ARTERY: "artery|heart|trunk|pulmonary|atrial",
    Tissue.VEIN: "vena|vein",
    Tissue.LIVER: "^liver",
    Tissue.SPLEEN: "spleen",
    Tissue.CORTEX: "^kidney_(left|right)",
    Tissue.BLADDER: "urinary",
    Tissue.BOWEL: "stomach|bowel|duodenum|colon",
    Tissue.BONE: "vertebra|rib_|sacrum|hip_|femur|humerus|scapula|clavicula|sternum",
    Tissue.MUSCLE: "autochthon|iliopsoas|gluteus",
}


class LabelMapFile(NamedTuple):
    """The path and label names of a label map, and the path of its CT volume if it has one."""

    path: Path
    label_names: dict[int, str]
    ct_path: Path | None

    def read_label_map(self) -> "LabelMap":
        (scan,) = (item for item in find_scans(self.path) if isinstance(item, Scan))
        return LabelMap(scan.read().astype(int), self.label_names, scan)


def list_label_maps(directory: Path) -> list[LabelMapFile]:
    """Return the label maps listed in `directory`/labels.json."""
    return [
        LabelMapFile(
            directory / name,
            label_names={int(value): label_name for value, label_name in entry["labels"].items()},
            ct_path=(directory.parent / entry["ct"]).resolve() if entry["ct"] else None,
        )
        for name, entry in json.loads((directory / "labels.json").read_text()).items()
    ]


@dataclass(frozen=True)
class LabelMap:
    """A segmentation volume and the structure name of each of its values."""

    values: np.ndarray  # (slices, rows, columns)
    label_names: dict[int, str]
    scan: Scan  # for its geometry

    @property
    def pixel_mm(self) -> float:
        return self.scan.pixel_spacing_mm[0]

    @property
    def has_skeleton(self) -> bool:
        return bool(self.select_mask(_LABEL_PATTERNS[Tissue.BONE]).any())

    def select_mask(self, pattern: str) -> np.ndarray:
        """Return the mask of all labels whose name matches the regular expression `pattern`."""
        return np.isin(self.values, [value for value, name in self.label_names.items() if re.search(pattern, name)])

    def compute_tissues(self) -> np.ndarray:
        """Return the `Tissue` of each voxel, with the kidney divided into cortex, medulla and sinus."""
        tissues = np.zeros(self.values.shape, np.uint8)
        for tissue, pattern in reversed(_LABEL_PATTERNS.items()):
            tissues[self.select_mask(pattern)] = tissue
        # A kidney has one label. Its concavity becomes sinus; its rim and the columns between pyramids remain cortex.
        kidney = tissues == Tissue.CORTEX
        filled_kidney = close_and_fill_mask(kidney, round(_HILUM_MM / self.pixel_mm))
        depth_mm = compute_edge_distance(filled_kidney) * self.pixel_mm
        pyramids = generate_smooth_noise(np.random.default_rng(0), tissues.shape, 3 / self.pixel_mm) > -0.6
        tissues[kidney & (depth_mm > _CORTEX_MM) & pyramids] = Tissue.MEDULLA
        tissues[filled_kidney & ~kidney & (depth_mm > 3)] = Tissue.RENAL_SINUS
        return tissues

    def compute_tissues_with_ct(self, hu: np.ndarray) -> np.ndarray:
        """Return the `Tissue` of each voxel, refined with the matching CT volume `hu`.

        A label map without a skeleton also omits bowel and veins, so its unlabeled soft tissue becomes
        `UNKNOWN_TISSUE`.
        """
        tissues = self.compute_tissues()
        if self.has_skeleton:
            bone = (tissues == Tissue.BONE) | ((tissues == Tissue.OTHER) & (hu > _BONE_HU))
            tissues[close_and_fill_mask(bone, radius=2) & (hu > _MARROW_HU)] = Tissue.BONE
        else:
            tissues[(self.values == 0) & (tissues == Tissue.OTHER) & (hu > _FAT_HU)] = UNKNOWN_TISSUE
        return tissues

    def locate_landmarks(self) -> Landmarks:
        """Derive the landmarks from the z ranges of the hip bones, liver and lungs."""
        ischium, crest = self._find_z_range_mm("hip_")
        liver_tip, liver_dome = self._find_z_range_mm("^liver")
        return Landmarks(ischium, crest, liver_tip, liver_dome, lung_apex_mm=self._find_z_range_mm("lung")[1])

    def _find_z_range_mm(self, pattern: str) -> tuple[float | None, float | None]:
        """Return the lowest and highest z of the structures matching `pattern`; None where absent or truncated."""
        is_present = np.count_nonzero(self.select_mask(pattern), axis=(1, 2)) > 0
        if not is_present.any():
            return None, None
        heights_mm = self.scan.positions_mm[is_present] - self.scan.positions_mm[0]
        return None if is_present[0] else float(heights_mm[0]), None if is_present[-1] else float(heights_mm[-1])


def generate_smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], sigma_pixels: float) -> np.ndarray:
    """Return Gaussian-filtered noise of unit variance; `sigma_pixels` is the filter's in-plane width."""
    noise = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), (0.7, sigma_pixels, sigma_pixels))
    return noise / noise.std()


def compute_edge_distance(mask: np.ndarray) -> np.ndarray:
    """Return each pixel's distance, in pixels, to the nearest pixel of its slice that is outside `mask`."""
    return _apply_per_slice(ndimage.distance_transform_edt, mask)


def close_and_fill_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Close each slice of `mask` with a disk of `radius` pixels, and fill its holes.

    The closing uses distance transforms, whose cost does not depend on `radius`.
    """
    margin = radius + 1
    padded = np.pad(mask, [(0, 0), (margin, margin), (margin, margin)])
    dilated = padded.any((1, 2), keepdims=True) & (compute_edge_distance(~padded) <= radius)
    closed = (compute_edge_distance(dilated) > radius)[:, margin:-margin, margin:-margin]
    return _apply_per_slice(ndimage.binary_fill_holes, closed)


def _apply_per_slice(function: Callable[[np.ndarray], np.ndarray], volume: np.ndarray) -> np.ndarray:
    return np.stack([function(plane) for plane in volume])
