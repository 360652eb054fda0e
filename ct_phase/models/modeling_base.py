"""Code shared by all models: saving with the processor, private uploads, fingerprints and ensemble averaging."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput
from transformers.utils.logging import set_tqdm_hook

from .fingerprint import compute_fingerprint
from .image_processing import CTPhaseImageProcessor


@dataclass
class CTPhaseOutput(ModelOutput):
    """The output of a phase classifier."""

    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None  # (scans, labels)
    # (scans,): probability of non-torso anatomy, if the model detects it.
    foreign_probability: torch.Tensor | None = None
    slice_embeddings: torch.Tensor | None = None  # (scans, slices, features)
    tissue_maps: torch.Tensor | None = None  # (scans, slices, tissues, height, width); organ encoders only
    levels: torch.Tensor | None = None  # (scans, slices): see `Level`; organ encoders only


class CTPreTrainedModel(PreTrainedModel):
    """The base class of all ct-phase models."""

    _supports_sdpa = True
    main_input_name = "pixel_values"
    # Set by the ct_phase package to upload with a model card. None when this file runs as Hub remote code.
    publisher: ClassVar[Callable[..., str] | None] = None

    def _init_weights(self, module: nn.Module) -> None:
        """Do nothing, so that the wrapped timm and torchvision modules keep their default initialization."""

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Load a model, and show a progress bar only if loading takes more than 2 seconds."""
        user_hook = set_tqdm_hook(None)
        set_tqdm_hook(user_hook or _create_delayed_progress_bar)
        try:
            return super().from_pretrained(*args, **kwargs)
        finally:
            set_tqdm_hook(user_hook)

    def fingerprint(self) -> str:
        """Return a hex digest of the weights and of the settings that affect predictions."""
        weights = ((name, t.detach().float().cpu().numpy()) for name, t in sorted(self.state_dict().items()))
        return compute_fingerprint(weights, self.config.to_dict())

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        """Save the weights, configuration, model code and matching image processor to `save_directory`."""
        if preprocessing := getattr(self.config, "preprocessing", None):
            CTPhaseImageProcessor(preprocessing).save_pretrained(save_directory)
        if kwargs.pop("push_to_hub", False):
            repo_id = kwargs.pop("repo_id", os.path.basename(save_directory))
            self.push_to_hub(repo_id, private=kwargs.pop("private", True), token=kwargs.pop("token", None))
        super().save_pretrained(save_directory, **kwargs)

    def push_to_hub(self, repo_id: str, *, private: bool | None = True, **kwargs: Any) -> Any:
        """Upload the model to the Hub repository `repo_id`, which is private by default."""
        if CTPreTrainedModel.publisher is None:
            return super().push_to_hub(repo_id, private=private, **kwargs)
        return CTPreTrainedModel.publisher(self, repo_id, private=private, **kwargs)


CTPreTrainedModel.register_for_auto_class()


def _create_delayed_progress_bar(create_bar: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    return create_bar(*args, **kwargs | {"delay": 2})


def make_buffers_persistent(network: nn.Module) -> None:
    """Add all buffers of `network` to its state dict, because `from_pretrained` leaves unsaved ones uninitialized."""
    for module in network.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            module.register_buffer(name, buffer, persistent=True)


def combine_ensemble_logits(member_logits: Sequence[torch.Tensor], temperature: float) -> torch.Tensor:
    """Return the logits of the members' mean probabilities, divided by `temperature`."""
    if len(member_logits) == 1:
        return member_logits[0] / temperature
    return torch.stack([logits.float().log_softmax(-1) for logits in member_logits]).logsumexp(0) / temperature


def compute_cross_entropy(logits: torch.Tensor, labels: torch.Tensor | None) -> torch.Tensor | None:
    """Return the mean cross-entropy in float32, or None if `labels` is None."""
    return None if labels is None else nn.functional.cross_entropy(logits.float(), labels)
