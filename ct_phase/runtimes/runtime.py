"""The interface between the engine and a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ct_phase.models.preprocessing import Preprocessing


@dataclass(frozen=True)
class Outputs:
    """The model outputs for one scan. Field names match the ONNX output names; an output that a model lacks is None."""

    logits: np.ndarray
    foreign_probability: np.ndarray | None = None  # probability that the scan is not a torso
    tissue_maps: np.ndarray | None = None  # (slices, tissues, height / 2, width / 2)
    levels: np.ndarray | None = None  # (slices,)


@dataclass(frozen=True)
class ModelInfo:
    """The model metadata that inference needs."""

    identity: str  # name@fingerprint
    labels: tuple[str, ...]
    review_threshold: float
    preprocessing: Preprocessing

    @classmethod
    def from_config(cls, config: Mapping[str, Any], fingerprint: str) -> "ModelInfo":
        """Create the metadata from the content of config.json and the model's `fingerprint`."""
        labels = {int(index): label for index, label in config["id2label"].items()}
        return cls(
            identity=f"{config['name']}@{fingerprint}",
            labels=tuple(labels[index] for index in sorted(labels)),
            review_threshold=config["review_threshold"],
            preprocessing=Preprocessing(**config["preprocessing"]),
        )


class Runtime(Protocol):
    """A loaded model that can be called on one scan."""

    info: ModelInfo

    def __call__(self, pixel_values: np.ndarray) -> Outputs:
        """Run the model on the `pixel_values` of one scan, of shape (slices, channels, height, width)."""
