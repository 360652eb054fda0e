"""The complete phase classifier."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers.utils import ModelOutput

from .configuration_phase import CTPhaseBertConfig, CTPhaseConfig
from .fingerprint import is_same_model
from .modeling_base import CTPhaseOutput, CTPreTrainedModel, combine_ensemble_logits, compute_cross_entropy
from .modeling_bert import CTPhaseBertForSequenceClassification
from .modeling_encoders import SliceEncoder, build_encoder

PIXELS_PER_PASS = 2**23  # limits the encoder's memory use on long scans: 32 slices at 512 px
_PER_SLICE_OUTPUTS = ("pooler_output", "tissue_maps", "levels")


class CTPhaseModel(CTPreTrainedModel):
    """A slice encoder followed by an ensemble of one or more classification heads."""

    config_class = CTPhaseConfig

    def __init__(self, config: CTPhaseConfig) -> None:
        super().__init__(config)
        self.encoder = build_encoder((config.encoder_config or {}) | {"preprocessing": config.preprocessing})
        head_settings = {"embedding_size": self.encoder.embedding_size, **(config.head_config or {})}
        self.heads = nn.ModuleList(
            CTPhaseBertForSequenceClassification(CTPhaseBertConfig(**head_settings | {"id2label": config.id2label}))
            for _ in range(config.ensemble_size)
        )
        self.post_init()

    @classmethod
    def from_parts(
        cls,
        encoder: SliceEncoder,
        heads: Sequence[CTPhaseBertForSequenceClassification],
        **config: Any,
    ) -> "CTPhaseModel":
        """Build a model from `encoder` and `heads`. `config` sets further `CTPhaseConfig` values.

        Raises `ValueError` if a head was trained on another encoder's embeddings, or if the heads' labels differ.
        """
        actual = encoder.fingerprint()
        for head in heads:
            if (expected := head.config.encoder_fingerprint) and not is_same_model(expected, actual):
                raise ValueError(f"the head was trained on encoder {expected}, but this encoder is {actual}")
            if head.config.id2label != heads[0].config.id2label:
                raise ValueError(f"heads must share labels; got {heads[0].config.id2label} and {head.config.id2label}")
        model = cls(
            CTPhaseConfig(
                encoder_config=_extract_component_config(encoder.config),
                head_config=_extract_component_config(heads[0].config),
                preprocessing=encoder.config.preprocessing,
                id2label=heads[0].config.id2label,
                ensemble_size=len(heads),
                **config,
            )
        )
        for target, source in zip([model.encoder, *model.heads], [encoder, *heads], strict=True):
            target.load_state_dict(source.state_dict())
        return model.eval()

    def forward(
        self,
        pixel_values: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
    ) -> CTPhaseOutput:
        """Classify `pixel_values` (scans, slices, channels, height, width). Padding slices are not encoded."""
        valid_mask = None if attention_mask is None else attention_mask.bool()
        encoded = self.encode(pixel_values.flatten(0, 1) if valid_mask is None else pixel_values[valid_mask])
        by_scan = {name: _group_by_scan(values, pixel_values.shape[:2], valid_mask) for name, values in encoded.items()}
        return CTPhaseOutput(**self.classify(by_scan.pop("pooler_output"), attention_mask, labels), **by_scan)

    def encode(self, slices: torch.Tensor) -> dict[str, torch.Tensor]:
        """Encode `slices` (slices, channels, height, width).

        Returns the embeddings under "pooler_output", plus "tissue_maps" and "levels" for an organ encoder.
        """
        chunks = slices.split(max(PIXELS_PER_PASS // slices.shape[-1] ** 2, 1))
        encoder = self._cast_encoder(dtype := self.encoder_dtype)
        chunk_outputs = [
            {k: v for k, v in encoder(chunk.to(dtype)).items() if k in _PER_SLICE_OUTPUTS} for chunk in chunks
        ]
        return {
            name: torch.cat([outputs[name] for outputs in chunk_outputs]).to(self.dtype) for name in chunk_outputs[0]
        }

    @property
    def encoder_dtype(self) -> torch.dtype:
        """The dtype in which the encoder runs.

        A float32 model on a GPU uses `config.embedded_in`, the dtype that produced the heads' training embeddings. On a
        CPU it uses the model's dtype, because most CPUs would only emulate a 16-bit dtype.
        """
        uses_embedding_dtype = self.config.embedded_in and self.device.type != "cpu" and self.dtype == torch.float32
        return getattr(torch, self.config.embedded_in) if uses_embedding_dtype else self.dtype

    def _cast_encoder(self, dtype: torch.dtype) -> Callable[[torch.Tensor], ModelOutput]:
        """Return a callable that runs the encoder in `dtype`, without modifying the stored weights.

        The weights are cast for one scan, in the same way as for writing an embedding table.
        """
        if dtype == self.dtype:
            return self.encoder
        weights = chain(self.encoder.named_parameters(), self.encoder.named_buffers())
        cast_weights = {name: values.to(dtype) for name, values in weights if values.is_floating_point()}
        return partial(torch.func.functional_call, self.encoder, cast_weights)

    def embed(self, slices: torch.Tensor) -> torch.Tensor:
        """Return the embeddings (slices, features) of `slices` (slices, channels, height, width)."""
        return self.encode(slices)["pooler_output"]

    def classify(
        self, embeddings: torch.Tensor, attention_mask: torch.Tensor | None = None, labels: torch.Tensor | None = None
    ) -> CTPhaseOutput:
        """Run all heads on `embeddings` (scans, slices, features), and average their probabilities."""
        outputs = [head(embeddings, attention_mask) for head in self.heads]
        logits = combine_ensemble_logits([output.logits for output in outputs], self.config.temperature)
        non_torso_probabilities = [
            output.foreign_probability for output in outputs if output.foreign_probability is not None
        ]
        return CTPhaseOutput(
            loss=compute_cross_entropy(logits, labels),
            logits=logits,
            foreign_probability=torch.stack(non_torso_probabilities).mean(0) if non_torso_probabilities else None,
            slice_embeddings=embeddings,
        )


def _group_by_scan(values: torch.Tensor, shape: Sequence[int], valid_mask: torch.Tensor | None) -> torch.Tensor:
    """Reshape `values` from one row per valid slice to (scans, slices, ...), with zeros for padding."""
    if valid_mask is None:
        return values.unflatten(0, shape)
    padded = values.new_zeros(*shape, *values.shape[1:])
    padded[valid_mask] = values
    return padded


def _extract_component_config(config: Any) -> dict[str, Any]:
    """Return a component's `config` as a dict, without the parent model's keys and the checkpoint metadata."""
    excluded_keys = (
        "preprocessing",
        "id2label",
        "label2id",
        "architectures",
        "auto_map",
        "transformers_version",
        "dtype",
    )
    return {key: value for key, value in config.to_diff_dict().items() if key not in excluded_keys}
