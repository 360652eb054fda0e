"""Rendering of training scans from a slice dataset."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator

from ct_phase.models.preprocessing import Preprocessing
from ct_phase.recipe.augmentations import AUGMENTATIONS
from ct_phase.recipe.images import SliceTensors, blur_images
from ct_phase.recipe.painting import apply_phase_transform
from ct_phase.recipe.phase_transforms import PhaseTransform
from ct_phase.recipe.posing import Pose
from ct_phase.recipe.slice_dataset import FLOOR_HU, SliceDataset

THICK_SLICE_PROBABILITY, PROJECTION_PROBABILITY = 0.25, 0.05
# Single slices were stored as images clipped to these ranges. Other sources are clipped at random too, so that
# clipping does not correlate with a phase.
CLIPPING_PROBABILITY, CLIPPING_RANGES_HU = 0.25, ((-79.0, 308.0), (0.0, 255.0))


@dataclass(frozen=True)
class Renderer:
    """A renderer of augmented slices from `dataset`, at the input size of `preprocessing`."""

    dataset: SliceDataset
    preprocessing: Preprocessing
    pose: Pose

    def render_slices(
        self, source_index: int, slice_indices: np.ndarray, transform: PhaseTransform, rng: Generator
    ) -> SliceTensors:
        """Load `slice_indices` of one source, then apply the pose, the phase `transform` and the augmentations."""
        hu = self._simulate_reconstruction(source_index, slice_indices, rng)
        clipped_hu = self.dataset.sources[source_index].clipped_hu
        if clipped_hu is None and rng.random() < CLIPPING_PROBABILITY:
            clipped_hu = CLIPPING_RANGES_HU[rng.integers(len(CLIPPING_RANGES_HU))]
        if clipped_hu:
            hu = clip_and_extrapolate_hu(
                hu, *clipped_hu, excess_hu=rng.choice([0, rng.uniform(20, 220)], p=[0.15, 0.85])
            )
        tissues, is_confident = (
            torch.from_numpy(maps[slice_indices])[:, None] for maps in (self.dataset.tissues, self.dataset.is_confident)
        )
        slices = self.pose(SliceTensors(hu, tissues, is_confident), self.preprocessing, rng)
        slices.hu = apply_phase_transform(slices, transform)
        for augmentation in AUGMENTATIONS:
            augmentation(slices, rng)
        return slices

    def _simulate_reconstruction(self, source_index: int, slice_indices: np.ndarray, rng: Generator) -> torch.Tensor:
        """Return the slices in HU, at random combined with neighbors into thick slices or maximum projections."""

        def load_neighbors(offset: int) -> torch.Tensor:
            source_slices = self.dataset.get_slice_indices(source_index)
            neighbor_indices = np.clip(slice_indices + offset, source_slices[0], source_slices[-1])
            return torch.from_numpy(self.dataset.decode_hu(neighbor_indices))[:, None]

        if self.dataset.sources[source_index].is_contiguous:
            if rng.random() < PROJECTION_PROBABILITY:
                return torch.stack([load_neighbors(offset) for offset in range(-1, rng.integers(2, 4))]).amax(0)
            if rng.random() < THICK_SLICE_PROBABILITY:
                return torch.lerp(load_neighbors(0), load_neighbors(1), rng.uniform(0.2, 0.5))
        return load_neighbors(0)


def apply_windows(hu: torch.Tensor, preprocessing: Preprocessing) -> torch.Tensor:
    """Convert `hu` of shape (slices, 1, height, width) to model input, with one channel in [0, 1] per window."""
    return torch.cat([((hu - center) / width + 0.5).clamp(0, 1) for center, width in preprocessing.windows], dim=1)


def clip_and_extrapolate_hu(hu: torch.Tensor, min_hu: float, max_hu: float, excess_hu: float) -> torch.Tensor:
    """Clip `hu` to the range from `min_hu` to `max_hu`, then estimate the clipped values.

    Regions at the lower limit become fat. Regions at the upper limit gain up to `excess_hu`, more toward their
    interior.
    """
    hu = hu.clamp(min_hu, max_hu)
    dark, bright = blur_images((hu < min_hu + 4).float()), blur_images((hu > max_hu - 12).float())
    return hu + dark.square() * min(FLOOR_HU - min_hu, 0) + bright * excess_hu
