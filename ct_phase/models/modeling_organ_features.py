"""Organ density features: computed from each slice's tissue maps, and aggregated over a scan by `OrganHead`.

These features are smooth functions of the model's clipped input. The HU values in a record are measured separately.
"""

import torch
from torch import nn

from .anatomy import LIVER_LEVELS, MAPPED_TISSUE_COUNT, Tissue

ORGAN_FEATURE_COUNT = 2 * MAPPED_TISSUE_COUNT + 2  # area and density per tissue, maximum urine density, level

_HU_SCALE = 100.0  # scales densities to about 1, like the other features
_MIN_TISSUE_PROBABILITY = 0.5
_HALF_PRESENCE_PIXEL_COUNT = 2.0  # the pixel count at which a tissue's presence feature is 0.5
_INPUT_TISSUES = [
    *(Tissue.AORTA, Tissue.ARTERY, Tissue.VEIN, Tissue.PORTAL_VEIN, Tissue.LIVER, Tissue.SPLEEN),
    *(Tissue.CORTEX, Tissue.MEDULLA, Tissue.BLADDER, Tissue.MUSCLE),
]
# For slices outside `LIVER_LEVELS`: a scan takes time, so its ends may be in another phase.
_NON_LIVER_SLICE_WEIGHT = 0.05


def compute_organ_features(hu: torch.Tensor, tissue_maps: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    """Return features (slices, ORGAN_FEATURE_COUNT) from `hu` (slices, 1, height, width).

    `tissue_maps` are probabilities (slices, tissues, height, width), and `levels` has the shape (slices,).
    """
    # The weights are cubed so that an organ's interior outweighs its boundary, which is blurred with adjacent tissue.
    weights = ((tissue_maps - _MIN_TISSUE_PROBABILITY).relu() / (1 - _MIN_TISSUE_PROBABILITY)).flatten(2)
    weights = weights * weights * weights
    densities = hu.flatten(2) / _HU_SCALE
    areas = weights.sum(2)
    mean_densities = (weights @ densities.transpose(1, 2))[..., 0] / (areas + 1e-3)
    in_sinus = (tissue_maps[:, Tissue.RENAL_SINUS] > _MIN_TISSUE_PROBABILITY).flatten(1)
    urine_density = (densities[:, 0] * in_sinus).amax(1, keepdim=True)
    return torch.cat([areas.log1p(), mean_densities, urine_density, levels[:, None]], dim=1)


class OrganHead(nn.Module):
    """An MLP that predicts the phase from organ densities only, so it cannot learn a site's or patient's appearance."""

    def __init__(self, label_count: int, width: int = 96) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3 * len(_INPUT_TISSUES) + 2, width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, label_count),
        )

    def forward(self, embeddings: torch.Tensor, valid_mask: torch.Tensor) -> torch.Tensor:
        """Return logits from `embeddings` (scans, slices, features), which end with the organ features.

        `valid_mask` (scans, slices) is False for padding.
        """
        organ_features = embeddings[..., -ORGAN_FEATURE_COUNT:].float()
        log_areas, mean_densities, urine_density, levels = organ_features.split(
            [MAPPED_TISSUE_COUNT, MAPPED_TISSUE_COUNT, 1, 1], dim=-1
        )
        areas = (log_areas[..., _INPUT_TISSUES].exp() - 1) * valid_mask[..., None]
        is_liver_level = (levels > LIVER_LEVELS[0]) & (levels < LIVER_LEVELS[1])
        weights = areas * torch.where(is_liver_level, 1.0, _NON_LIVER_SLICE_WEIGHT)
        densities = (weights * mean_densities[..., _INPUT_TISSUES]).sum(1) / (weights.sum(1) + 1e-4)
        presence = areas.sum(1) / (areas.sum(1) + _HALF_PRESENCE_PIXEL_COUNT)
        # On a log scale, the contrast dose is an offset, and the ratio of two organs' densities is a difference.
        log_densities = 2 * densities.clamp(min=0.1).log()
        scan_features = [
            (urine_density * valid_mask[..., None]).amax(1),
            (is_liver_level & valid_mask[..., None]).float().amax(1),
        ]
        features = torch.cat([presence, presence * densities, presence * log_densities, *scan_features], dim=1)
        return self.layers(features.to(embeddings.dtype))
