"""The paper's three 3D baselines: torchvision video networks, with the craniocaudal axis as the time axis."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchvision import models

from .configuration_phase import CTPhase3DConfig
from .modeling_base import CTPhaseOutput, CTPreTrainedModel, combine_ensemble_logits, compute_cross_entropy

ARCHITECTURES = ("r3d_18", "mc3_18", "r2plus1d_18")


class CTPhase3DModel(CTPreTrainedModel):
    """An ensemble of 3D classifiers. It takes the same input as `CTPhaseModel`, so both use the same pipeline."""

    config_class = CTPhase3DConfig

    def __init__(self, config: CTPhase3DConfig) -> None:
        super().__init__(config)
        if config.architecture not in ARCHITECTURES:
            raise ValueError(f"architecture must be one of {ARCHITECTURES}; got {config.architecture!r}")
        self.networks = nn.ModuleList(
            models.get_model(config.architecture, num_classes=config.num_labels) for _ in range(config.ensemble_size)
        )
        self.post_init()

    @classmethod
    def from_members(cls, members: Sequence["CTPhase3DModel"], **config: Any) -> "CTPhase3DModel":
        """Build an ensemble from the first network of each of `members`. `config` overrides configuration values."""
        ensemble = cls(CTPhase3DConfig(**members[0].config.to_diff_dict() | {"ensemble_size": len(members)} | config))
        for network, member in zip(ensemble.networks, members, strict=True):
            network.load_state_dict(member.networks[0].state_dict())
        return ensemble.eval()

    def forward(
        self,
        pixel_values: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
    ) -> CTPhaseOutput:
        """Classify `pixel_values` (scans, slices, 1, height, width). Each scan is centered in a cube of air."""
        scans = (
            pixel_values
            if attention_mask is None
            else map(torch.Tensor.__getitem__, pixel_values, attention_mask.bool())
        )
        cubes = torch.stack([self._center_in_cube(scan.to(self.dtype)) for scan in scans])
        video = cubes.transpose(1, 2).expand(-1, 3, -1, -1, -1)
        logits = combine_ensemble_logits([network(video) for network in self.networks], self.config.temperature)
        return CTPhaseOutput(loss=compute_cross_entropy(logits, labels), logits=logits)

    def _center_in_cube(self, scan: torch.Tensor) -> torch.Tensor:
        padding = self.config.get_preprocessing().max_slices - len(scan)  # negative padding crops
        return nn.functional.pad(scan, (0, 0, 0, 0, 0, 0, padding // 2, padding - padding // 2))
