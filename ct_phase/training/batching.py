"""Assignment of examples to steps and ranks. It is deterministic for a given seed, so that runs can resume."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

LENGTH_POOL_BATCHES = 16  # sorting by length per pool, not globally, lets batch composition vary between epochs


class Examples(Protocol):
    """A dataset that the training loop loads in batches."""

    @property
    def lengths(self) -> Sequence[int] | None:
        """The length of each example, or None. If given, examples of similar length are batched together."""

    def __len__(self) -> int: ...

    def load_batch(self, indices: Sequence[int], rng: np.random.Generator) -> dict[str, Any]:
        """Return the model's keyword arguments for the examples at `indices`."""


class MicroBatch(NamedTuple):
    """The examples that one rank processes in one forward pass."""

    step: int
    index_in_step: int  # unique within the step
    example_indices: list[int]
    weight: float  # fraction of the step's batch; 0 for a placeholder that only keeps the ranks synchronized
    ends_step: bool


def plan_epoch_batches(examples: Examples, batch_size: int, rng: np.random.Generator) -> list[list[int]]:
    """Return the example indices of each batch of one epoch, in random order."""
    order = rng.permutation(len(examples))
    if examples.lengths is not None:
        lengths, pool_size = np.asarray(examples.lengths), batch_size * LENGTH_POOL_BATCHES
        pools = np.split(order, range(pool_size, len(order), pool_size))
        order = np.concatenate([members[lengths[members].argsort(kind="stable")] for members in pools])
    batches = np.split(order, range(batch_size, len(order), batch_size))
    return [batches[index].tolist() for index in rng.permutation(len(batches))]


def iter_micro_batches(
    step: int, batch: list[int], rank: int, rank_count: int, accumulation: int
) -> Iterator[MicroBatch]:
    """Yield the `accumulation` micro-batches that `rank` processes of `batch`, a list of example indices."""
    for accumulation_index in range(accumulation):
        index_in_step = accumulation_index * rank_count + rank
        example_indices = batch[index_in_step :: rank_count * accumulation]
        yield MicroBatch(
            step,
            index_in_step,
            example_indices or batch[:1],
            len(example_indices) / len(batch),
            accumulation_index == accumulation - 1,
        )


class _MicroBatchDataset(torch.utils.data.Dataset):
    def __init__(self, examples: Examples, seed: int) -> None:
        self.examples, self.seed = examples, seed

    def __getitem__(self, micro_batch: MicroBatch) -> tuple[MicroBatch, dict[str, Any]]:
        return micro_batch, self.examples.load_batch(
            micro_batch.example_indices, np.random.default_rng([self.seed, micro_batch.step, micro_batch.index_in_step])
        )


def load_micro_batches(
    examples: Examples, plan: list[MicroBatch], device: torch.device, workers: int, seed: int
) -> Iterator[tuple[MicroBatch, dict[str, Any]]]:
    """Yield each micro-batch of `plan` with its model inputs on `device`, loaded by `workers` processes."""
    loader = torch.utils.data.DataLoader(
        _MicroBatchDataset(examples, seed),
        batch_size=None,
        sampler=plan,
        num_workers=workers,
        collate_fn=_collate_unchanged,
    )
    for micro_batch, inputs in loader:
        yield micro_batch, {key: value.to(device) if torch.is_tensor(value) else value for key, value in inputs.items()}


def pad_sequences(sequences: Sequence[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `sequences` as one zero-padded tensor, and its attention mask."""
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    batch = np.zeros((len(sequences), int(lengths.max()), *sequences[0].shape[1:]), sequences[0].dtype)
    for row, sequence in zip(batch, sequences, strict=True):
        row[: len(sequence)] = sequence
    return torch.from_numpy(batch), (torch.arange(batch.shape[1]) < lengths[:, None]).long()


def _collate_unchanged(item: Any) -> Any:
    return item
