"""The classification head: BERT over the slice embeddings of a scan."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import BertModel

from .configuration_phase import CTPhaseBertConfig
from .modeling_base import CTPhaseOutput, CTPreTrainedModel, compute_cross_entropy
from .modeling_organ_features import OrganHead

# Excludes the cuDNN backend: it builds a new plan for each sequence length, and nearly every batch has a new length.
_VARIABLE_LENGTH_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class CTPhaseBertForSequenceClassification(CTPreTrainedModel):
    """A BERT head that predicts the phase of a scan from its slice embeddings."""

    config_class = CTPhaseBertConfig
    main_input_name = "inputs_embeds"

    def __init__(self, config: CTPhaseBertConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.projection = nn.Identity() if config.embedding_size == width else nn.Linear(config.embedding_size, width)
        self.bert = BertModel(config, add_pooling_layer=False)
        self.bert.embeddings.word_embeddings = None  # unused parameters crash distributed training
        self.evidence = nn.Linear(width, 1, bias=False) if config.pooling == "attention" else None
        self.dense = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(config.hidden_dropout_prob))
        self.classifier = nn.Linear(width, config.num_labels + config.detects_foreign_anatomy)
        self.reader = OrganHead(config.num_labels) if config.reads_organs else None
        self.post_init()

    def forward(
        self,
        inputs_embeds: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
    ) -> CTPhaseOutput:
        """Classify `inputs_embeds` (scans, slices, features). `attention_mask` is 0 for padding, at any position."""
        embeddings = inputs_embeds.to(self.dtype)
        is_too_long = embeddings.shape[1] > self.config.max_position_embeddings
        if attention_mask is None and is_too_long:
            attention_mask = embeddings.new_ones(embeddings.shape[:2])
        if attention_mask is not None:
            embeddings, attention_mask = self._pack_slices(embeddings, attention_mask.bool())

        zeros = torch.zeros_like(embeddings[..., 0], dtype=torch.long)
        with sdpa_kernel(_VARIABLE_LENGTH_BACKENDS) if embeddings.is_cuda else nullcontext():
            hidden_states = self.bert(
                inputs_embeds=self.projection(embeddings),
                # Without a mask, transformers treats equal position ids as separate sequences, so no slice would attend
                # to another.
                attention_mask=torch.ones_like(zeros) if attention_mask is None else attention_mask,
                token_type_ids=zeros,
                position_ids=None if self.config.use_positions else zeros,
            ).last_hidden_state
        pooling_scores = (
            torch.zeros_like(hidden_states[..., :1]) if self.evidence is None else self.evidence(hidden_states)
        )
        if attention_mask is not None:
            pooling_scores = pooling_scores.masked_fill(
                ~attention_mask[..., None], torch.finfo(pooling_scores.dtype).min
            )
        logits = self.classifier(self.dense((pooling_scores.softmax(1) * hidden_states).sum(1)))
        loss, phase_logits = compute_cross_entropy(logits, labels), logits[:, : self.config.num_labels]
        if self.reader is not None:
            # BERT and the organ head have separate losses, so that neither relies on the other. Adding their logits
            # multiplies their odds, as for independent evidence.
            valid_mask = torch.ones_like(zeros).bool() if attention_mask is None else attention_mask
            organ_logits = self.reader(embeddings, valid_mask)
            phase_logits = phase_logits + organ_logits
            if loss is not None and labels is not None:
                non_torso_label = self.config.num_labels
                organ_losses = nn.functional.cross_entropy(
                    organ_logits.float(), labels, ignore_index=non_torso_label, reduction="none"
                )
                loss = loss + organ_losses.mean()
        return CTPhaseOutput(
            loss=loss,
            logits=phase_logits,
            foreign_probability=logits.softmax(-1)[:, -1] if self.config.detects_foreign_anatomy else None,
        )

    def _pack_slices(self, embeddings: torch.Tensor, valid_mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Move each scan's valid slices to the front, and return the embeddings with their new mask.

        A scan with more than `max_position_embeddings` slices is sampled evenly over its unpadded length.
        """
        packed_length = min(valid_mask.shape[1], self.config.max_position_embeddings)
        lengths, steps = valid_mask.sum(1, keepdim=True), torch.arange(packed_length, device=valid_mask.device)
        ranks = torch.where(lengths > packed_length, steps * (lengths - 1) // max(packed_length - 1, 1), steps)
        source_indices = (~valid_mask).to(torch.uint8).argsort(dim=1, stable=True).gather(1, ranks)
        packed_mask = steps < lengths
        return embeddings.take_along_dim(source_indices[..., None], 1).masked_fill(
            ~packed_mask[..., None], 0
        ), packed_mask


CTPhaseBertForSequenceClassification.register_for_auto_class("AutoModelForSequenceClassification")
