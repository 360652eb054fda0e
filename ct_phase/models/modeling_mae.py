"""The masked autoencoder that pretrains a `CTMAEEncoder`."""

import copy
from dataclasses import dataclass

import torch
from timm.models.vision_transformer import Block
from torch import nn
from torch.nn import functional
from transformers.utils import ModelOutput

from .configuration_encoders import CTMAEConfig
from .modeling_base import CTPreTrainedModel
from .modeling_encoders import CTMAEEncoder, build_sincos_position_embeddings, build_vit


@dataclass
class CTMAEOutput(ModelOutput):
    """The output of `CTMAEForPreTraining`."""

    loss: torch.Tensor | None = None  # mean squared error over the masked pixels
    reconstruction: torch.Tensor | None = None  # shaped like `pixel_values`
    mask: torch.Tensor | None = None  # shaped like `pixel_values`; 1 where masked


class CTMAEForPreTraining(CTPreTrainedModel):
    """A ViT encoder with a decoder that reconstructs masked patches."""

    config_class = CTMAEConfig

    def __init__(self, config: CTMAEConfig) -> None:
        super().__init__(config)
        self.vit = build_vit(config)
        width, patch_embed = config.decoder_hidden_size, self.vit.patch_embed
        self.decoder_embed = nn.Linear(config.hidden_size, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.register_buffer("decoder_positions", build_sincos_position_embeddings(patch_embed.grid_size[0], width))
        self.decoder = nn.Sequential(
            *(
                Block(width, config.decoder_num_attention_heads, qkv_bias=True)
                for _ in range(config.decoder_num_hidden_layers)
            ),
            nn.LayerNorm(width),
            nn.Linear(width, patch_embed.proj.in_channels * config.patch_size**2),
        )
        self.post_init()

    def forward(self, pixel_values: torch.Tensor, noise: torch.Tensor | None = None) -> CTMAEOutput:
        """Mask random patches of `pixel_values` and reconstruct them.

        `noise` (slices, patches) makes the mask deterministic: the patches with the lowest values stay visible.
        """
        vit, patch_size = self.vit, self.config.patch_size
        tokens = vit.patch_embed(pixel_values) + vit.pos_embed[:, 1:]
        slice_count, patch_count, _ = tokens.shape
        noise = torch.rand(slice_count, patch_count, device=tokens.device) if noise is None else noise
        visible_indices = noise.argsort(1)[:, : round(patch_count * (1 - self.config.mask_ratio)), None]
        class_tokens = (vit.cls_token + vit.pos_embed[:, :1]).expand(slice_count, -1, -1)
        latent = self.decoder_embed(
            vit.norm(vit.blocks(torch.cat([class_tokens, tokens.take_along_dim(visible_indices, 1)], 1)))
        )

        mask_tokens = self.mask_token.to(latent.dtype).expand(slice_count, patch_count, -1)
        decoder_tokens = mask_tokens.scatter(1, visible_indices.expand(-1, -1, latent.shape[2]), latent[:, 1:])
        predicted = self.decoder(torch.cat([latent[:, :1], decoder_tokens], 1) + self.decoder_positions)[:, 1:].float()
        patch_mask = torch.ones_like(predicted).scatter(1, visible_indices.expand(-1, -1, predicted.shape[2]), 0)
        reconstruction, mask = (
            functional.fold(x.transpose(1, 2), pixel_values.shape[2:], patch_size, stride=patch_size)
            for x in (predicted, patch_mask)
        )
        loss = ((reconstruction - pixel_values).square() * mask).sum() / mask.sum()
        return CTMAEOutput(loss=loss, reconstruction=reconstruction, mask=mask)

    def to_encoder(self) -> CTMAEEncoder:
        """Return a `CTMAEEncoder` in evaluation mode, with a copy of the ViT weights."""
        encoder = CTMAEEncoder(copy.deepcopy(self.config))
        encoder.vit.load_state_dict(self.vit.state_dict())
        return encoder.eval()


CTMAEForPreTraining.register_for_auto_class("AutoModelForPreTraining")
