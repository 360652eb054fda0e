"""Masked-autoencoder pretraining, evaluated by a held-out loss and sample reconstructions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torchvision.transforms.v2.functional import resized_crop
from torchvision.utils import save_image

from ct_phase.data.slices import PretrainingSlices
from ct_phase.errors import UsageError
from ct_phase.evaluation.schema import write_metrics
from ct_phase.models.configuration_encoders import CTMAEConfig
from ct_phase.models.modeling_mae import CTMAEForPreTraining
from ct_phase.training.loop import Schedule, compute_outputs, fit_model
from ct_phase.utils.csv_tables import normalize_patient_id
from ct_phase.utils.hashing import compute_digest

HELD_OUT_FRACTION, MAX_HELD_OUT_SLICES = 0.1, 1024
_PREVIEW_SLICE_COUNT = 8


@dataclass(frozen=True)
class SliceExamples:
    """An `Examples` implementation over single slices."""

    slices: PretrainingSlices
    row_indices: np.ndarray
    config: CTMAEConfig
    is_training: bool
    lengths = None

    def __len__(self) -> int:
        return len(self.row_indices)

    def load_batch(self, indices: Sequence[int], rng: np.random.Generator) -> dict[str, Any]:
        """Return the windowed slices at `indices`: randomly cropped for training, otherwise with fixed mask noise."""
        preprocessing = self.config.get_preprocessing()
        images = [
            torch.from_numpy(preprocessing.window(self.slices.read_slice(self.row_indices[index]))) for index in indices
        ]
        if self.is_training:
            return {"pixel_values": torch.stack([_crop_randomly(image, rng) for image in images])}
        patch_count = (preprocessing.size // self.config.patch_size) ** 2
        # A held-out slice gets the same mask in every epoch.
        noise = np.stack([np.random.default_rng(index).random(patch_count) for index in indices])
        return {"pixel_values": torch.stack(images), "noise": torch.from_numpy(noise)}


def _crop_randomly(image: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    size = image.shape[-1]
    height, width = (rng.uniform(0.85, 1, 2) * size).astype(int).tolist()
    top, left = int(rng.integers(size - height + 1)), int(rng.integers(size - width + 1))
    return resized_crop(image, top, left, height, width, [size, size])


def pretrain_encoder(
    model: CTMAEForPreTraining,
    slices: PretrainingSlices,
    excluded_patients: set[str],
    schedule: Schedule,
    output_directory: Path,
    accelerator: Accelerator,
) -> dict[str, Any]:
    """Train `model`, write the encoder, reconstructions.png and metrics.json, and return the metrics.

    `excluded_patients` are used for neither training nor validation. Raises `UsageError` if fewer than two patients
    remain.
    """
    patients = np.array([normalize_patient_id(patient) for patient in slices.patients])
    included_patients = sorted(
        set(patients.tolist()) - {normalize_patient_id(patient) for patient in excluded_patients}
    )
    if len(included_patients) < 2:
        raise UsageError(
            f"pretraining holds out patients, so it needs at least two; there are {len(included_patients)}"
        )
    rng = np.random.default_rng(schedule.seed)
    order = rng.permutation(included_patients)
    held_out_patients, training_patients = np.split(order, [max(round(HELD_OUT_FRACTION * len(order)), 1)])
    training = SliceExamples(
        slices, np.flatnonzero(np.isin(patients, training_patients)), model.config, is_training=True
    )
    held_out_rows = rng.permutation(np.flatnonzero(np.isin(patients, held_out_patients)))[:MAX_HELD_OUT_SLICES]
    held_out = SliceExamples(slices, held_out_rows, model.config, is_training=False)

    def compute_held_out_loss(model: CTMAEForPreTraining) -> float:
        losses = compute_outputs(model, held_out, lambda out: out.loss.expand(len(out.mask)), schedule, accelerator)
        return float(losses.mean())

    identity = compute_digest(slices.patients, slices.file_versions_digest, included_patients, model.fingerprint())
    history = fit_model(
        model, training, schedule, output_directory / "training", accelerator, compute_held_out_loss, identity
    )
    metrics = {
        "training_slices": len(training),
        "training_patients": len(training_patients),
        "excluded_patients": len(set(patients.tolist())) - len(included_patients),
        "held_out_slices": len(held_out),
        "held_out_patients": len(held_out_patients),
        "held_out_loss": compute_held_out_loss(model),
        "mean_image_loss": _compute_mean_image_loss(training, held_out),
        "history": history,
    }
    if accelerator.is_main_process:
        model.to_encoder().save_pretrained(output_directory)
        _save_reconstructions(model, held_out, output_directory / "reconstructions.png")
        write_metrics(metrics, output_directory)
    return metrics


def _compute_mean_image_loss(training: SliceExamples, held_out: SliceExamples) -> float:
    """Return the loss of always predicting the mean training slice: the baseline of a model that ignores its input."""
    window = training.config.get_preprocessing().window
    sample_rows = training.row_indices[:: max(len(training) // MAX_HELD_OUT_SLICES, 1)]
    mean_image = sum(window(training.slices.read_slice(row)) for row in sample_rows) / len(sample_rows)
    return float(
        np.mean(
            [np.square(window(held_out.slices.read_slice(row)) - mean_image).mean() for row in held_out.row_indices]
        )
    )


@torch.no_grad()
def _save_reconstructions(model: CTMAEForPreTraining, held_out: SliceExamples, path: Path) -> None:
    """Save an image with three rows: held-out slices, their masked versions, and their reconstructions."""
    inputs = held_out.load_batch(range(min(_PREVIEW_SLICE_COUNT, len(held_out))), np.random.default_rng(0))
    output = model(**{name: tensor.to(model.device) for name, tensor in inputs.items()})
    original, mask = inputs["pixel_values"], output.mask.cpu()
    rows = [original, original.lerp(torch.tensor(0.35), mask), original.lerp(output.reconstruction.cpu(), mask)]
    save_image(torch.cat(rows)[:, :1], path, nrow=len(original))
