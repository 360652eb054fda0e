"""Fine-tunes the last layer of the BERT head and of the organ head. The encoder and measurements do not change.

These layers have few enough parameters to be fitted to a few dozen scans in seconds, with a unique optimum.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

L2_PENALTY = 1.0  # on the weight delta; equivalent to about this many scans
REHEARSAL_WEIGHT_PER_PHASE = 20.0  # total loss weight of each rehearsed phase, in corrected scans


class HeadFeatures(NamedTuple):
    """The input of the last layers for one scan, and the resulting logits."""

    features: torch.Tensor  # concatenation of the BERT head's features, the organ head's, and a 1 for the bias
    logits: torch.Tensor  # calibrated


class LastLayers:
    """The last linear layers of the BERT head and the organ head of `model`."""

    def __init__(self, model: Any) -> None:
        (head,) = model.heads
        self._model = model
        self._layers: list[nn.Linear] = [head.classifier, head.reader.layers[-1]]

    @torch.no_grad()
    def extract_features(self, pixel_values: torch.Tensor) -> HeadFeatures:
        """Run the model on `pixel_values` (slices, channels, height, width) and capture the last layers' inputs."""
        layer_inputs: list[torch.Tensor] = []
        hooks = [
            layer.register_forward_pre_hook(lambda _, inputs: layer_inputs.append(inputs[0][0]))
            for layer in self._layers
        ]
        logits = self._model(pixel_values[None]).logits[0]
        for hook in hooks:
            hook.remove()
        return HeadFeatures(torch.cat([*layer_inputs, torch.ones(1)]), logits)

    @torch.no_grad()
    def apply_weight_delta(self, weight_delta: torch.Tensor) -> None:
        """Add `weight_delta` (features, phases), as returned by `fit_weight_delta`, to the layers in place."""
        weight_delta = weight_delta * self._model.config.temperature
        *weights, bias = weight_delta.split([*(layer.in_features for layer in self._layers), 1])
        phase_count = weight_delta.shape[1]
        for layer, weight in zip(self._layers, weights, strict=True):
            layer.weight[:phase_count] += weight.T
        self._layers[-1].bias.add_(bias[0])


def compute_adjusted_logits(head_features: HeadFeatures, weight_delta: torch.Tensor) -> torch.Tensor:
    """Return the logits that the model would give after applying `weight_delta`."""
    return head_features.logits + head_features.features @ weight_delta


def fit_weight_delta(
    corrected: Sequence[HeadFeatures], phases: Sequence[int], rehearsed: Sequence[HeadFeatures]
) -> torch.Tensor:
    """Return the L2-regularized weight delta (features, phases) that fits `corrected` to the class indices `phases`.

    A distillation loss preserves the predictions on the `rehearsed` scans.
    """
    corrected_batch, rehearsal_batch = _stack_features(corrected), _stack_features(rehearsed)
    rehearsal_phases = rehearsal_batch.logits.argmax(1)
    rehearsal_weights = REHEARSAL_WEIGHT_PER_PHASE / rehearsal_phases.bincount()[rehearsal_phases]
    weight_delta = torch.zeros(corrected_batch.features.shape[1], corrected_batch.logits.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weight_delta], max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        correction_loss = nn.functional.cross_entropy(
            compute_adjusted_logits(corrected_batch, weight_delta), torch.tensor(phases), reduction="sum"
        )
        rehearsal_losses = nn.functional.cross_entropy(
            compute_adjusted_logits(rehearsal_batch, weight_delta), rehearsal_batch.logits.softmax(1), reduction="none"
        )
        total_loss = correction_loss + rehearsal_weights @ rehearsal_losses + L2_PENALTY * weight_delta.square().sum()
        total_loss.backward()
        return total_loss

    optimizer.step(compute_loss)
    return weight_delta.detach()


def _stack_features(head_features: Sequence[HeadFeatures]) -> HeadFeatures:
    return HeadFeatures(*map(torch.stack, zip(*head_features, strict=True)))
