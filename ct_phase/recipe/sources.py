"""Weighted sampling of a dataset's sources, balanced across patients."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from ct_phase.recipe.slice_dataset import SliceDataset, Source


def sample_by_weight[Choice](rng: np.random.Generator, weights: Mapping[Choice, float]) -> Choice:
    """Return a random key of `weights`, with a probability proportional to its value."""
    cumulative_weights = np.cumsum(list(weights.values()))
    return list(weights)[np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1])]


class SourceSampler:
    """A sampler of the sources in `dataset` that match `source_filter`. It is falsy if none matches."""

    def __init__(self, dataset: SliceDataset, source_filter: Callable[[Source], bool]) -> None:
        # Each group has one source kind and phase, and maps its patients to their source indices.
        groups: dict[tuple, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, source in enumerate(dataset.sources):
            if source_filter(source):
                groups[source.kind, source.phase, bool(source.patient)][source.patient].append(index)
        self._groups = [list(patients.values()) for patients in groups.values()]
        # Weight by the square root of the slice count, so that neither long volumes nor single slices dominate.
        slice_counts = [
            sum(len(dataset.get_slice_indices(source_indices[0])) for source_indices in group) for group in self._groups
        ]
        self._group_weights = dict(enumerate(np.sqrt(slice_counts)))

    def __bool__(self) -> bool:
        return bool(self._groups)

    def draw_source_index(self, rng: np.random.Generator) -> int:
        """Draw a group by weight, then one of its patients and one of that patient's sources uniformly."""
        patients = self._groups[sample_by_weight(rng, self._group_weights)]
        return int(rng.choice(patients[rng.integers(len(patients))]))
