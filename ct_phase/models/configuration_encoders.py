"""Configurations of the slice encoders. Each includes the preprocessing that its weights expect."""

from typing import Any

from transformers import PreTrainedConfig

from .fingerprint import FORMAT_VERSION, check_format
from .preprocessing import Preprocessing

_MAE_PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "small": {
        "preprocessing": {"size": 128, "field_of_view_mm": 352.0, "centre": "body", "slice_step_mm": 10.0},
        "patch_size": 8,
        "hidden_size": 192,
        "num_hidden_layers": 6,
        "num_attention_heads": 3,
        "decoder_hidden_size": 128,
        "decoder_num_hidden_layers": 2,
        "decoder_num_attention_heads": 4,
    },
}


class CTConfig(PreTrainedConfig):
    """A base configuration with the preprocessing settings and the checkpoint format version."""

    preprocessing: dict | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        check_format(self.format_version)
        self.preprocessing = Preprocessing(**self.preprocessing or {}).to_dict()
        super().__post_init__(**kwargs)

    def get_preprocessing(self) -> Preprocessing:
        return Preprocessing(**self.preprocessing or {})


CTConfig.register_for_auto_class()


class CTMAEConfig(CTConfig):
    """The configuration of a ViT and its pretraining decoder. The defaults are the paper's ViT-L/16 at 512 px."""

    model_type = "ct-mae"
    patch_size: int = 16
    hidden_size: int = 1024
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    mlp_ratio: float = 4.0
    pooling: str = "cls"  # or "mean", over the patch tokens
    clip_quantiles: list[float] | tuple[float, float] | None = (0.05, 0.95)  # computed separately for each embedding
    mask_ratio: float = 0.75
    decoder_hidden_size: int = 512
    decoder_num_hidden_layers: int = 8
    decoder_num_attention_heads: int = 16

    def __post_init__(self, **kwargs: Any) -> None:
        if self.pooling not in ("cls", "mean"):
            raise ValueError(f'pooling must be "cls" or "mean"; got {self.pooling!r}')
        super().__post_init__(**kwargs)

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> "CTMAEConfig":
        """Create the configuration of the preset `name` ("paper" or "small"), with `overrides` applied."""
        return cls(**_MAE_PRESETS[name] | overrides)


class CTTimmConfig(CTConfig):
    """The configuration of a slice encoder that wraps any timm backbone."""

    model_type = "ct-timm"
    backbone: str = "resnet18"
    backbone_arguments: dict | None = None  # for `timm.create_model`, such as a ViT's `img_size`
    stages: int | None = None  # number of stages to keep (None: all); the last is mean- and max-pooled


class CTOrganConfig(CTConfig):
    """The configuration of a five-stage timm backbone with an organ segmentation decoder.

    The first entry of the preprocessing's `windows` must be the widest.
    """

    model_type = "ct-organs"
    backbone: str = "mobilenetv4_conv_small"
    decoder_widths: list[int] | tuple[int, ...] = (128, 64, 32, 24)  # channels, from coarsest to finest feature map
