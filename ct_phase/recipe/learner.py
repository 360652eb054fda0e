"""The slice encoder with its auxiliary training heads and losses, and its training examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ct_phase.models.anatomy import Tissue
from ct_phase.models.modeling_base import CTPhaseOutput
from ct_phase.models.modeling_organs import CTOrganEncoder
from ct_phase.phases import NON_CONTRAST, PHASES
from ct_phase.recipe.phase_transforms import TransformSampler
from ct_phase.recipe.rendering import Renderer, apply_windows
from ct_phase.recipe.slice_dataset import ENHANCED, NON_TORSO

CLASSES = (*PHASES, NON_TORSO)
SLICES_PER_BAG = 2


class LossWeights(NamedTuple):
    """The weights of the terms of `SliceLearner`'s loss."""

    phase_of_bag: float
    phase_of_slice: float
    tissues: float
    level: float
    portal_vein: float  # class weight within the `tissues` term; every other tissue has 1


@dataclass(frozen=True)
class Bags:
    """A dataset of `bag_count` randomly transformed scans, with `SLICES_PER_BAG` slices of each."""

    sampler: TransformSampler
    renderer: Renderer
    bag_count: int
    lengths = None

    def __len__(self) -> int:
        return self.bag_count

    def load_batch(self, indices: Sequence[int], rng: np.random.Generator) -> dict[str, Any]:
        """Return the arguments of `SliceLearner.forward` for `len(indices)` bags that are drawn from `rng`."""
        torch.manual_seed(int(rng.integers(2**31)))
        bags = [self._sample_bag(rng) for _ in indices]
        return {name: torch.cat([bag[name] for bag in bags]) for name in bags[0]}

    def _sample_bag(self, rng: np.random.Generator) -> dict[str, torch.Tensor]:
        dataset = self.sampler.dataset
        source_index, candidate_indices, transform = self.sampler.draw_sample(rng)
        slice_indices = sample_stratified_slices(candidate_indices, SLICES_PER_BAG, rng)
        slices = self.renderer.render_slices(source_index, slice_indices, transform, rng)
        levels = dataset.sources[source_index].landmarks.interpolate_levels(
            dataset.compute_heights_mm(source_index, slice_indices)
        )
        return {
            "pixel_values": apply_windows(slices.hu, self.renderer.preprocessing),
            "tissues": slices.tissues.masked_fill(slices.tissues == Tissue.HEPATIC_VEIN, Tissue.LIVER),
            "is_confident": slices.is_confident,
            "levels": torch.from_numpy(levels).float(),
            "allowed_classes": torch.tensor([[_is_class_allowed(transform.label, name) for name in CLASSES]]),
        }


def sample_stratified_slices(slice_indices: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample one of `slice_indices` from each of `count` equal intervals, so that the samples span the range."""
    return slice_indices[((np.arange(count) + rng.random(count)) / count * len(slice_indices)).astype(int)]


def _is_class_allowed(label: str, class_name: str) -> bool:
    """Return whether `class_name` is consistent with `label`. `ENHANCED` allows every contrast-enhanced phase."""
    return class_name not in (NON_CONTRAST, NON_TORSO) if label == ENHANCED else class_name == label


class SliceLearner(nn.Module):
    """A wrapper that trains the encoder to segment tissues, predict body levels and embed the phase."""

    def __init__(self, encoder: CTOrganEncoder, weights: LossWeights) -> None:
        super().__init__()
        self.encoder, self.weights = encoder, weights
        self.evidence = nn.Sequential(nn.Linear(encoder.appearance_size, 64), nn.Tanh(), nn.Linear(64, 1))
        self.classify = nn.Sequential(nn.Dropout(0.15), nn.Linear(encoder.appearance_size, len(CLASSES)))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(
        self,
        pixel_values: torch.Tensor,
        tissues: torch.Tensor,
        is_confident: torch.Tensor,
        levels: torch.Tensor,
        allowed_classes: torch.Tensor,
    ) -> CTPhaseOutput:
        """Return the weighted loss and the class logits of each bag.

        `allowed_classes` is a boolean mask of shape (bags, classes). The other arguments have one entry per slice, and
        `levels` is NaN where the level is unknown.
        """
        features = self.encoder.extract_features(pixel_values.contiguous(memory_format=torch.channels_last))
        bags = features.appearance.unflatten(0, (-1, SLICES_PER_BAG))
        slice_logits = self.classify(bags).float()
        bag_logits = (self.evidence(bags).float().softmax(1) * slice_logits).sum(1)
        loss = (
            self.weights.phase_of_bag * _compute_partial_label_loss(bag_logits, allowed_classes)
            + self.weights.phase_of_slice * _compute_partial_label_loss(slice_logits, allowed_classes[:, None])
            + self.weights.tissues
            * _compute_tissue_loss(features.tissue_logits, tissues, is_confident, self.weights.portal_vein)
            + self.weights.level * _compute_level_loss(features.levels, levels)
        )
        return CTPhaseOutput(loss=loss, logits=bag_logits)


def _compute_partial_label_loss(
    logits: torch.Tensor, allowed_classes: torch.Tensor, smoothing: float = 0.03
) -> torch.Tensor:
    """Return the label-smoothed cross-entropy when the true class may be any of `allowed_classes`."""
    log_probabilities = logits.log_softmax(-1)
    return -torch.lerp(
        log_probabilities.masked_fill(~allowed_classes, -1e4).logsumexp(-1), log_probabilities.mean(-1), smoothing
    ).mean()


def _compute_tissue_loss(
    logits: torch.Tensor, tissues: torch.Tensor, is_confident: torch.Tensor, portal_weight: float
) -> torch.Tensor:
    """Return cross-entropy weighted toward rare tissues, plus Dice loss; otherwise small veins are never detected."""
    log_probabilities = logits.permute(0, 2, 3, 1).flatten(0, 2).log_softmax(1)  # (pixels, tissues)
    # Each output pixel covers four input pixels, so its target is the fraction of them in each tissue.
    subpixel_tissues, subpixel_is_confident = (
        functional.pixel_unshuffle(maps, 2).permute(0, 2, 3, 1).flatten(0, 2) for maps in (tissues, is_confident)
    )
    subpixel_weights = subpixel_is_confident.float() / 4
    targets = torch.zeros_like(log_probabilities).scatter_add_(1, subpixel_tissues, subpixel_weights)
    probabilities, areas = log_probabilities.exp(), targets.sum(0)
    dice = (2 * (probabilities * targets).sum(0) + 1) / (subpixel_weights.sum(1) @ probabilities + areas + 1)
    tissue_weights = torch.ones_like(areas)
    tissue_weights[Tissue.PORTAL_VEIN] = portal_weight
    class_weights = (areas + 50) ** -0.25 * tissue_weights
    cross_entropy = -(class_weights @ (targets * log_probabilities).sum(0)) / (class_weights @ areas).clamp(min=1)
    return cross_entropy + 1 - tissue_weights @ dice / tissue_weights.sum()


def _compute_level_loss(predicted_levels: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    is_known = ~levels.isnan()
    return functional.smooth_l1_loss(predicted_levels[is_known], levels[is_known], reduction="sum", beta=0.1) / len(
        levels
    )
