"""The tensors of a training scan during rendering, and image filters for them."""

from dataclasses import dataclass

import torch
from torch.nn import functional


@dataclass
class SliceTensors:
    """Slices of one scan. Each tensor has the shape (slices, 1, size, size)."""

    hu: torch.Tensor
    tissues: torch.Tensor
    is_confident: torch.Tensor  # whether `tissues` is reliable; other pixels are excluded from the segmentation loss


def blur_images(images: torch.Tensor) -> torch.Tensor:
    """Blur the last two dimensions with a 3x3 binomial kernel."""
    padded = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2, :] + 2 * padded[..., 1:-1, :] + padded[..., 2:, :]
    return (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16


def generate_smooth_noise_like(reference: torch.Tensor, feature_width_pixels: int) -> torch.Tensor:
    """Return smooth noise of about unit variance, with the shape of `reference`: (slices, 1, size, size)."""
    coarse = torch.randn(len(reference), 1, *[reference.shape[-1] // feature_width_pixels + 1] * 2)
    return 1.45 * functional.interpolate(coarse, reference.shape[-1], mode="bilinear")


def create_coordinate_grid(reference: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return x of shape (1, size) and y of shape (size, 1), from -1 to 1 across the images in `reference`."""
    axis = torch.linspace(-1, 1, reference.shape[-1])
    return axis[None], axis[:, None]
