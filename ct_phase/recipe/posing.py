"""Spatial augmentation: resampling from the canvas to the model's input, with a random body shape and posture."""

import math
from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch.nn import functional

from ct_phase.models.preprocessing import Preprocessing
from ct_phase.recipe.images import SliceTensors
from ct_phase.recipe.slice_dataset import CANVAS, FLOOR_HU
from ct_phase.recipe.sources import sample_by_weight

_QUARTER_TURN_PROBABILITIES = {0: 0.84, 1: 0.025, 2: 0.11, 3: 0.025}  # supine, on a side, prone


@dataclass(frozen=True, kw_only=True)
class Pose:
    """A random affine transform and elastic warp.

    Preprocessing normalizes the body size, so `zoom` simulates only what biases that estimate: arms, or a narrow field
    of view.
    """

    randomizes_orientation: bool  # the headers of prone and mirrored scans do not always indicate the orientation
    mirror_probability: float = 0.12
    zoom: tuple[float, float] = (0.78, 1.22)
    close_up_probability: float = 0.08
    close_up_zoom: tuple[float, float] = (1.2, 1.7)
    tilt_radians: float = 0.12
    stretch: float = 0.07
    shift: float = 0.05  # 1 is half the image
    warp: float = 0.025

    def __call__(self, slices: SliceTensors, preprocessing: Preprocessing, rng: Generator) -> SliceTensors:
        """Return `slices` resampled to `preprocessing.size`."""
        slice_count, size = len(slices.hu), preprocessing.size
        grid = functional.affine_grid(
            self._sample_affine_matrices(slice_count, preprocessing, rng), [slice_count, 1, size, size], False
        )
        warp = functional.interpolate(self.warp * torch.randn(slice_count, 2, 7, 7), size, mode="bilinear")
        grid += warp.permute(0, 2, 3, 1)
        hu = functional.grid_sample(slices.hu - FLOOR_HU, grid, align_corners=False) + FLOOR_HU
        maps = torch.cat([slices.tissues, ~slices.is_confident], dim=1).float()
        tissues, is_uncertain = functional.grid_sample(maps, grid, mode="nearest", align_corners=False).split(1, dim=1)
        return SliceTensors(hu, tissues.long(), is_confident=is_uncertain == 0)

    def _sample_affine_matrices(self, slice_count: int, preprocessing: Preprocessing, rng: Generator) -> torch.Tensor:
        assert preprocessing.field_in_radii and CANVAS.field_in_radii
        zoom = rng.uniform(*(self.close_up_zoom if rng.random() < self.close_up_probability else self.zoom))
        scale, stretch = preprocessing.field_in_radii / CANVAS.field_in_radii / zoom, rng.lognormal(0, self.stretch)
        angle, width, height = rng.normal(0, self.tilt_radians), scale * stretch, scale / stretch
        if self.randomizes_orientation:
            angle += sample_by_weight(rng, _QUARTER_TURN_PROBABILITIES) * math.pi / 2
            width *= -1 if rng.random() < self.mirror_probability else 1
        cos, sin = math.cos(angle), math.sin(angle)
        linear = torch.tensor([[width * cos, -width * sin], [height * sin, height * cos]], dtype=torch.float32)
        return torch.cat([linear.expand(slice_count, 2, 2), self.shift * torch.randn(slice_count, 2, 1)], dim=2)
