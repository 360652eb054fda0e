"""Configurations of the BERT head, the complete classifier and the 3D baselines."""

from typing import Any

from transformers import BertConfig

from .configuration_encoders import CTConfig

DEFAULT_LABELS = ("non-contrast", "arterial", "venous", "delayed")

_BERT_PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "small": {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 128,
        "max_position_embeddings": 256,
        "use_positions": False,
        "pooling": "attention",
    },
}


def _set_label_mappings(config: Any, kwargs: dict[str, Any]) -> None:
    """Default `id2label` to `DEFAULT_LABELS` if the label count matches, and derive `label2id` from `id2label`."""
    if config.id2label is None and kwargs.get("num_labels", len(DEFAULT_LABELS)) == len(DEFAULT_LABELS):
        config.id2label = dict(enumerate(DEFAULT_LABELS))
    if config.id2label is not None:
        config.label2id = {label: int(index) for index, label in config.id2label.items()}


class CTPhaseBertConfig(BertConfig):
    """The configuration of a BERT head over slice embeddings. The defaults are the paper's."""

    model_type = "ct-phase-bert"
    embedding_size: int = 1024  # projected to `hidden_size` if the two differ
    hidden_size: int = 1024
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    intermediate_size: int = 4096
    max_position_embeddings: int = 2048  # longer scans are sampled evenly
    vocab_size: int = 1  # the inputs are embeddings, not tokens
    type_vocab_size: int = 1
    use_positions: bool = True  # if False, the output does not depend on the slice order
    pooling: str = "mean"  # or "attention", which learns which slices carry evidence
    detects_foreign_anatomy: bool = False  # adds an output for non-torso scans, with label index `num_labels`
    reads_organs: bool = False  # adds an `OrganHead`, which uses the organ features at the end of each embedding
    encoder_fingerprint: str | None = None  # of the encoder that produced the head's training embeddings

    def __post_init__(self, **kwargs: Any) -> None:
        if self.pooling not in ("mean", "attention"):
            raise ValueError(f'pooling must be "mean" or "attention"; got {self.pooling!r}')
        _set_label_mappings(self, kwargs)
        super().__post_init__(**kwargs)

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> "CTPhaseBertConfig":
        """Create the configuration of the preset `name` ("paper" or "small"), with `overrides` applied."""
        return cls(**_BERT_PRESETS[name] | overrides)


CTPhaseBertConfig.register_for_auto_class()


class CTClassifierConfig(CTConfig):
    """The settings that the pipeline needs to convert any classifier's logits to a record."""

    name: str = "ct-phase"
    ensemble_size: int = 1
    temperature: float = 1.0  # divides the logits
    review_threshold: float = 0.8  # a prediction with a lower top probability gets the status `review`

    def __post_init__(self, **kwargs: Any) -> None:
        _set_label_mappings(self, kwargs)
        super().__post_init__(**kwargs)


class CTPhaseConfig(CTClassifierConfig):
    """The configuration of one slice encoder followed by `ensemble_size` heads of the same architecture."""

    model_type = "ct-phase"
    encoder_config: dict | None = None
    head_config: dict | None = None
    embedded_in: str | None = None  # the encoder's dtype for the heads' training embeddings, such as "bfloat16"


class CTPhase3DConfig(CTClassifierConfig):
    """The configuration of `ensemble_size` torchvision video networks of the same architecture."""

    model_type = "ct-phase-3d"
    architecture: str = "r3d_18"

    def __post_init__(self, **kwargs: Any) -> None:
        self.preprocessing = self.preprocessing or self.build_cube_preprocessing(240, 1.6)
        super().__post_init__(**kwargs)

    @staticmethod
    def build_cube_preprocessing(size: int, voxel_mm: float) -> dict[str, Any]:
        """Return the preprocessing settings of a cubic center crop with `size` isotropic voxels per side."""
        cube = {"size": size, "max_slices": size, "field_of_view_mm": size * voxel_mm, "slice_step_mm": voxel_mm}
        return cube | {"fixed_step": True}
