"""A slice encoder that also segments organs, and appends their densities to its embedding."""

from dataclasses import dataclass
from typing import NamedTuple

import timm
import torch
from torch import nn
from torch.nn import functional
from transformers.utils import ModelOutput

from .anatomy import MAPPED_TISSUE_COUNT
from .configuration_encoders import CTOrganConfig
from .modeling_base import CTPreTrainedModel, make_buffers_persistent
from .modeling_organ_features import ORGAN_FEATURE_COUNT, compute_organ_features


@dataclass
class CTOrganOutput(ModelOutput):
    """The output of `CTOrganEncoder`."""

    pooler_output: torch.Tensor | None = None  # (slices, features): appearance features, then organ features
    tissue_maps: torch.Tensor | None = None  # (slices, tissues, height / 2, width / 2): probabilities
    levels: torch.Tensor | None = None  # (slices,): see `Level`


class EncoderFeatures(NamedTuple):
    """The raw network outputs, from which the organ features are computed."""

    appearance: torch.Tensor
    tissue_logits: torch.Tensor
    levels: torch.Tensor


class CTOrganEncoder(CTPreTrainedModel):
    """A timm backbone with a lightweight decoder that upsamples from the coarsest feature map to the finest."""

    config_class = CTOrganConfig

    def __init__(self, config: CTOrganConfig, pretrained: bool = False) -> None:
        super().__init__(config)
        self.preprocessing = config.get_preprocessing()
        self.backbone = timm.create_model(
            config.backbone, pretrained=pretrained, in_chans=len(self.preprocessing.windows), features_only=True
        )
        make_buffers_persistent(self.backbone)
        coarse_width, *skip_widths = reversed(self.backbone.feature_info.channels())
        widths = config.decoder_widths
        self.stages = nn.ModuleList(
            _DecoderStage(*sizes) for sizes in zip([coarse_width, *widths[:-1]], skip_widths, widths, strict=True)
        )
        self.appearance_size = 2 * widths[0]
        self.embedding_size = self.appearance_size + ORGAN_FEATURE_COUNT
        self.segment = nn.Conv2d(widths[-1], MAPPED_TISSUE_COUNT, kernel_size=1)
        self.locate = nn.Linear(self.appearance_size, 1)
        self.post_init()

    def extract_features(self, pixel_values: torch.Tensor) -> EncoderFeatures:
        """Run the backbone and the decoder on `pixel_values` (slices, channels, height, width)."""
        coarse, *skip_maps = reversed(self.backbone(pixel_values))
        feature_maps = [coarse]
        for stage, skip_map in zip(self.stages, skip_maps, strict=True):
            feature_maps.append(stage(feature_maps[-1], skip_map))
        # Max pooling preserves small, bright structures such as the aorta, which mean pooling would dilute.
        appearance = torch.cat([feature_maps[1].mean((2, 3)), feature_maps[1].amax((2, 3))], dim=1)
        return EncoderFeatures(
            appearance, self.segment(feature_maps[-1]).float(), self.locate(appearance)[:, 0].float()
        )

    def forward(self, pixel_values: torch.Tensor) -> CTOrganOutput:
        features = self.extract_features(pixel_values)
        # Explicit softmax: over this axis, ONNX Runtime's Softmax operator takes a fifth of the total inference time.
        exp_logits = (features.tissue_logits - features.tissue_logits.amax(1, keepdim=True)).exp()
        tissue_maps = exp_logits / exp_logits.sum(1, keepdim=True)
        center, width = self.preprocessing.windows[0]
        hu = center + width * (functional.avg_pool2d(pixel_values[:, :1].float(), 2) - 0.5)
        embeddings = torch.cat(
            [features.appearance.float(), compute_organ_features(hu, tissue_maps, features.levels)], dim=1
        )
        return CTOrganOutput(pooler_output=embeddings, tissue_maps=tissue_maps, levels=features.levels)


class _DecoderStage(nn.Module):
    def __init__(self, coarse_width: int, fine_width: int, width: int) -> None:
        super().__init__()
        self.from_coarse = nn.Conv2d(coarse_width, width, kernel_size=1)
        self.from_fine = nn.Conv2d(fine_width, width, kernel_size=1)
        self.blend = nn.Sequential(
            nn.Conv2d(width, width, kernel_size=3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()
        )

    def forward(self, coarse: torch.Tensor, fine: torch.Tensor) -> torch.Tensor:
        upsampled = functional.interpolate(self.from_coarse(coarse), scale_factor=2.0, mode="bilinear")
        return self.blend(upsampled + self.from_fine(fine))
