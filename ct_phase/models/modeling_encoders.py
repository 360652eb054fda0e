"""Slice encoders, which map `pixel_values` (slices, channels, height, width) to one embedding per slice."""

import math
from typing import Any

import timm
import torch
from timm.layers import resample_abs_pos_embed, resample_patch_embed
from timm.models import VisionTransformer, adapt_input_conv
from transformers import AutoConfig, ViTMAEModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from .configuration_encoders import CTMAEConfig, CTTimmConfig
from .modeling_base import CTPreTrainedModel, make_buffers_persistent
from .modeling_organs import CTOrganEncoder


def build_sincos_position_embeddings(grid_size: int, feature_count: int) -> torch.Tensor:
    """Return the MAE's position embeddings (1, 1 + grid_size**2, feature_count), with zeros for the class token."""
    frequencies = torch.exp(-math.log(10_000) * torch.arange(feature_count // 4) / (feature_count // 4))
    rows, columns = torch.meshgrid(torch.arange(grid_size), torch.arange(grid_size), indexing="ij")
    angles = [axis.reshape(-1, 1) * frequencies for axis in (columns, rows)]
    table = torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], dim=1)
    return torch.cat([torch.zeros(1, feature_count), table])[None]


def build_vit(config: CTMAEConfig) -> VisionTransformer:
    """Create the timm ViT that `config` describes, with frozen sine-cosine position embeddings."""
    preprocessing = config.get_preprocessing()
    vit = VisionTransformer(
        img_size=preprocessing.size,
        patch_size=config.patch_size,
        in_chans=len(preprocessing.windows),
        num_classes=0,
        embed_dim=config.hidden_size,
        depth=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        mlp_ratio=config.mlp_ratio,
    )
    positions = build_sincos_position_embeddings(preprocessing.size // config.patch_size, config.hidden_size)
    vit.pos_embed = torch.nn.Parameter(positions, requires_grad=False)
    return vit


class CTMAEEncoder(CTPreTrainedModel):
    """The paper's ViT encoder. It masks no patches, so a slice always has the same embedding, in `pooler_output`."""

    config_class = CTMAEConfig

    def __init__(self, config: CTMAEConfig) -> None:
        super().__init__(config)
        self.vit = build_vit(config)
        self.embedding_size = config.hidden_size
        self.post_init()

    def forward(self, pixel_values: torch.Tensor) -> BaseModelOutputWithPooling:
        tokens = self.vit.forward_features(pixel_values)
        embeddings = (tokens[:, 0] if self.config.pooling == "cls" else tokens[:, 1:].mean(1)).float()
        if self.config.clip_quantiles:
            low, high = embeddings.quantile(embeddings.new_tensor(self.config.clip_quantiles), dim=1, keepdim=True)
            embeddings = embeddings.clamp(low, high)
        return BaseModelOutputWithPooling(pooler_output=embeddings)

    @classmethod
    def from_checkpoint(cls, checkpoint: str, **config: Any) -> "CTMAEEncoder":
        """Initialize an encoder from a pretrained ViT.

        `checkpoint` is `timm/<name>`, `local-dir:<timm directory>`, or a ViTMAE repository or directory, and determines
        the architecture. Its patch projection, position embeddings and input channels are adapted to `config`.
        """
        if checkpoint.startswith(("timm/", "local-dir:")):
            source = timm.create_model(checkpoint.removeprefix("timm/"), pretrained=True, num_classes=0)
            weights, head_count = source.state_dict(), source.blocks[0].attn.num_heads
        else:
            weights, head_count = (
                _load_vitmae_weights(checkpoint),
                AutoConfig.from_pretrained(checkpoint).num_attention_heads,
            )
        hidden_size, _, patch_size, _ = weights["patch_embed.proj.weight"].shape
        architecture = {
            "hidden_size": hidden_size,
            "num_hidden_layers": sum(name.endswith("norm1.weight") for name in weights),
            "num_attention_heads": head_count,
            "mlp_ratio": len(weights["blocks.0.mlp.fc1.bias"]) / hidden_size,
        }
        encoder = cls(CTMAEConfig(**{"patch_size": patch_size} | config | architecture))
        patch_embed = encoder.vit.patch_embed
        projection = resample_patch_embed(weights["patch_embed.proj.weight"], list(patch_embed.patch_size))
        weights["patch_embed.proj.weight"] = adapt_input_conv(patch_embed.proj.in_channels, projection)
        weights["pos_embed"] = resample_abs_pos_embed(weights["pos_embed"], list(patch_embed.grid_size))
        encoder.vit.load_state_dict(weights)
        return encoder.eval()


def _load_vitmae_weights(checkpoint: str) -> dict[str, torch.Tensor]:
    """Load the encoder weights of a ViTMAE checkpoint, keyed by timm's parameter names."""
    vit = ViTMAEModel.from_pretrained(checkpoint)
    weights = {"cls_token": vit.embeddings.cls_token.data, "pos_embed": vit.embeddings.position_embeddings.data}
    if not weights["pos_embed"].any():  # transformers leaves it all zero in a model that it initialized
        weights["pos_embed"] = build_sincos_position_embeddings(
            vit.config.image_size // vit.config.patch_size, vit.config.hidden_size
        )
    modules = {"patch_embed.proj": [vit.embeddings.patch_embeddings.projection], "norm": [vit.layernorm]}
    for index, layer in enumerate(vit.layers):
        block_modules = {
            "norm1": [layer.layernorm_before],
            "attn.qkv": [layer.attention.q_proj, layer.attention.k_proj, layer.attention.v_proj],
            "attn.proj": [layer.attention.o_proj],
            "norm2": [layer.layernorm_after],
            "mlp.fc1": [layer.mlp.fc1],
            "mlp.fc2": [layer.mlp.fc2],
        }
        modules |= {f"blocks.{index}.{name}": source_modules for name, source_modules in block_modules.items()}
    for name, source_modules in modules.items():
        weights |= {
            f"{name}.{kind}": torch.cat([getattr(m, kind).data for m in source_modules]) for kind in ("weight", "bias")
        }
    return weights


class CTTimmEncoder(CTPreTrainedModel):
    """A slice encoder that wraps any timm backbone.

    The embeddings are in `pooler_output`. If `config.stages` is set, the feature maps are in `hidden_states`.
    """

    config_class = CTTimmConfig

    def __init__(self, config: CTTimmConfig, pretrained: bool = False) -> None:
        super().__init__(config)
        feature_options = {"features_only": True, "out_indices": tuple(range(config.stages or 0))}
        self.backbone = timm.create_model(
            config.backbone,
            pretrained=pretrained,
            in_chans=len(config.get_preprocessing().windows),
            **(feature_options if config.stages else {"num_classes": 0}),
            **config.backbone_arguments or {},
        )
        make_buffers_persistent(self.backbone)
        if config.stages:
            self.embedding_size = 2 * self.backbone.feature_info.channels()[-1]
        else:
            self.embedding_size = self.backbone.head_hidden_size
        self.post_init()

    def forward(self, pixel_values: torch.Tensor) -> BaseModelOutputWithPooling:
        features = self.backbone(pixel_values)
        if not self.config.stages:
            return BaseModelOutputWithPooling(pooler_output=features)
        # Max pooling preserves small, bright structures such as the aorta, which mean pooling would dilute.
        pooled = torch.cat([features[-1].mean((2, 3)), features[-1].amax((2, 3))], dim=1)
        return BaseModelOutputWithPooling(pooler_output=pooled, hidden_states=tuple(features))


SliceEncoder = CTMAEEncoder | CTTimmEncoder | CTOrganEncoder
_ENCODER_CLASSES = {
    encoder.config_class.model_type: encoder for encoder in (CTMAEEncoder, CTTimmEncoder, CTOrganEncoder)
}


def build_encoder(config: dict[str, Any]) -> SliceEncoder:
    """Create an untrained encoder of the class that `config["model_type"]` selects (default: `CTMAEEncoder`)."""
    encoder_class = _ENCODER_CLASSES[config.get("model_type", CTMAEConfig.model_type)]
    return encoder_class(encoder_class.config_class.from_dict(dict(config)))
