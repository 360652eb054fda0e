"""Training of a head on standardized embeddings, with the standardization then folded into its linear projection.

An MAE's class token is nearly the same for every slice. Unless that constant is subtracted, dropout noise dominates the
differences between slices.
"""

import numpy as np
import torch
from torch import nn

from ct_phase.training.examples import ScanExamples

_SAMPLE_SCAN_COUNT = 128


class StandardizedProjection(nn.Module):
    """A training-time replacement for `projection` that shares its weights and standardizes its input.

    The mean and standard deviation of each feature are estimated from a sample of the `training` scans.
    """

    mean: torch.Tensor
    deviation: torch.Tensor

    def __init__(self, projection: nn.Linear, training: ScanExamples) -> None:
        super().__init__()
        self.weight, self.bias = projection.weight, projection.bias
        scans = (
            training.read_scan(int(row)) for row in training.row_indices[:: max(len(training) // _SAMPLE_SCAN_COUNT, 1)]
        )
        mean, mean_square = np.mean(
            [(scan.mean(0, float), np.square(scan, dtype=float).mean(0)) for scan in scans], axis=0
        )
        variance = np.maximum(mean_square - mean**2, 0)
        # The added variance keeps a feature that is constant in the sample from being amplified where it does vary.
        deviation = np.sqrt(variance + 0.01 * variance.mean() + 1e-8)
        self.register_buffer("mean", torch.from_numpy(mean).float())
        self.register_buffer("deviation", torch.from_numpy(deviation).float())

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear((embeddings - self.mean) / self.deviation, self.weight, self.bias)

    def to_linear(self) -> nn.Linear:
        """Return an equivalent `nn.Linear`, with the standardization folded into its weight and bias."""
        layer, weight = nn.Linear(len(self.mean), len(self.bias)), self.weight / self.deviation
        layer.load_state_dict({"weight": weight, "bias": self.bias - weight @ self.mean})
        return layer
