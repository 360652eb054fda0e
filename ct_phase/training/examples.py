"""Labeled scans as training examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ct_phase.training.batching import pad_sequences


@dataclass(frozen=True)
class ScanExamples:
    """An `Examples` implementation over the slice embeddings or the pixels of labeled scans."""

    input_name: str  # "inputs_embeds" or "pixel_values"
    read_scan: Callable[[int], np.ndarray]  # returns one scan's slices, by row index
    row_indices: np.ndarray
    labels: np.ndarray
    lengths: Any = None

    def __len__(self) -> int:
        return len(self.row_indices)

    def select_subset(self, mask: np.ndarray) -> "ScanExamples":
        """Return the examples that the boolean `mask` selects."""
        lengths = None if self.lengths is None else np.asarray(self.lengths)[mask]
        return replace(self, row_indices=self.row_indices[mask], labels=self.labels[mask], lengths=lengths)

    def load_batch(self, indices: Sequence[int], rng: np.random.Generator) -> dict[str, Any]:
        """Return the padded inputs, attention mask and labels of the examples at `indices`."""
        inputs, mask = pad_sequences([self.read_scan(int(self.row_indices[index])) for index in indices])
        return {self.input_name: inputs, "attention_mask": mask, "labels": torch.as_tensor(self.labels[list(indices)])}
