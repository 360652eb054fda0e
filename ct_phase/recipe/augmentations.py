"""Augmentations that simulate other patients and scanners without changing the phase.

Each one modifies a `SliceTensors` in place. `rng` draws the parameters that all slices of a scan have in common, and
torch's global generator draws the per-slice values.
"""

import math
from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch.nn import functional

from ct_phase.models.anatomy import Tissue
from ct_phase.recipe.images import SliceTensors, blur_images, create_coordinate_grid, generate_smooth_noise_like
from ct_phase.recipe.slice_dataset import FLOOR_HU

Range = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Base class of an in-place augmentation that is applied with `probability`."""

    probability: float

    def __call__(self, slices: SliceTensors, rng: Generator) -> None:
        if rng.random() < self.probability:
            self.augment_slices(slices, rng)

    def augment_slices(self, slices: SliceTensors, rng: Generator) -> None:
        """Modify `slices` in place, regardless of `probability`."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class DenseDeposits(Augmentation):
    """Small dense objects: Lipiodol, stones, calcified plaque and clips."""

    hu: Range

    def augment_slices(self, slices: SliceTensors, rng: Generator) -> None:
        deposit_mask = (generate_smooth_noise_like(slices.hu, feature_width_pixels=3) > 1.3) & (
            generate_smooth_noise_like(slices.hu, feature_width_pixels=18) > 1.6
        )
        slices.hu += rng.uniform(*self.hu) * (deposit_mask & (slices.hu > 0))


@dataclass(frozen=True, kw_only=True)
class LiverTumors(Augmentation):
    """Masses that enhance differently from the surrounding liver and keep the liver's label."""

    hu: Range

    def augment_slices(self, slices: SliceTensors, rng: Generator) -> None:
        tumor_mask = (generate_smooth_noise_like(slices.hu, feature_width_pixels=int(rng.integers(8, 24))) > 1) & (
            slices.tissues == Tissue.LIVER
        )
        slices.hu += blur_images(
            tumor_mask * (rng.uniform(*self.hu) + 8 * generate_smooth_noise_like(slices.hu, feature_width_pixels=3))
        )


@dataclass(frozen=True, kw_only=True)
class LowFatContrast(Augmentation):
    """Loss of the low-density fat between organs, as in an infant, cachexia or ascites."""

    fat_hu: Range

    def augment_slices(self, slices: SliceTensors, rng: Generator) -> None:
        soft_tissue = functional.avg_pool2d((slices.hu > 0).float(), kernel_size=4)
        soft_tissue_fraction = functional.interpolate(blur_images(soft_tissue), scale_factor=4.0, mode="bilinear")
        between_organs = ((soft_tissue_fraction - 0.35) / 0.15).clamp(0, 1)
        slices.hu = torch.maximum(slices.hu, FLOOR_HU + between_organs * (rng.uniform(*self.fat_hu) - FLOOR_HU))


@dataclass(frozen=True, kw_only=True)
class ReconstructionKernel(Augmentation):
    """A smoother (`sharpness` below 0) or sharper (above 0) reconstruction kernel."""

    sharpness: Range

    def augment_slices(self, slices: SliceTensors, rng: Generator) -> None:
        slices.hu += rng.uniform(*self.sharpness) * (slices.hu - blur_images(slices.hu))


@dataclass(frozen=True, kw_only=True)
class Noise(Augmentation):
    """Noise from thin slices, a low dose or obesity. `hu` is its amplitude at the model's input resolution."""

    hu: Range

    def augment_slices(self, slices: SliceTensors, rng: Generator) -> None:
        white_noise = torch.randn_like(slices.hu)
        noise = torch.lerp(white_noise, 2 * blur_images(white_noise), rng.choice([0.0, rng.random()]))
        in_body = blur_images((slices.hu > FLOOR_HU + 15).float()) > 0.1
        slices.hu += rng.uniform(*self.hu) * noise * in_body


@dataclass(frozen=True, kw_only=True)
class MetalStreaks(Augmentation):
    """Bright and dark streak artifacts from an implant, in a random subset of the slices."""

    hu: Range

    def augment_slices(self, slices: SliceTensors, rng: Generator) -> None:
        x, y = create_coordinate_grid(slices.hu)
        dx, dy = x - rng.uniform(-0.6, 0.6), y - rng.uniform(-0.3, 0.5)
        angle, distance = torch.atan2(dy, dx), torch.hypot(dx, dy)
        rays = sum(torch.sin(2 * int(rng.integers(2, 30)) * angle + rng.uniform(0, math.tau)) for _ in range(4)) / 2
        streaks = rng.uniform(*self.hu) * rays / (1 + distance / rng.uniform(0.1, 0.6)) * (slices.hu > FLOOR_HU + 15)
        metal = 2000 * (distance < rng.uniform(0.02, 0.07))
        slices.hu += (streaks + metal) * (torch.rand(len(slices.hu), 1, 1, 1) < rng.uniform(0.4, 1.2))


@dataclass(frozen=True, kw_only=True)
class Shading(Augmentation):
    """Low-frequency intensity drift from beam hardening or cone-beam scatter."""

    hu: Range

    def augment_slices(self, slices: SliceTensors, rng: Generator) -> None:
        x, y = create_coordinate_grid(slices.hu)
        cupping = rng.normal() * (2.5 * (x**2 + y**2).clamp(max=1) - 1)
        drift = (
            cupping
            + 0.7 * (rng.normal() * x + rng.normal() * y)
            + 0.5 * generate_smooth_noise_like(slices.hu, feature_width_pixels=30)
        )
        slices.hu += rng.uniform(*self.hu) * drift * (slices.hu > FLOOR_HU + 15)


@dataclass(frozen=True, kw_only=True)
class CalibrationOffset(Augmentation):
    """A constant HU offset from a miscalibrated scanner or a wrong rescale intercept."""

    hu: Range

    def augment_slices(self, slices: SliceTensors, rng: Generator) -> None:
        slices.hu += rng.uniform(*self.hu) * (slices.hu > FLOOR_HU + 5)


@dataclass(frozen=True, kw_only=True)
class NarrowField(Augmentation):
    """A circular or square field of view that truncates the body."""

    radius: Range  # 1 reaches the image's edge

    def augment_slices(self, slices: SliceTensors, rng: Generator) -> None:
        x, y = (axis + rng.normal(0, 0.05) for axis in create_coordinate_grid(slices.hu))
        distance = torch.hypot(x, y) if rng.random() < 0.5 else torch.maximum(x.abs(), y.abs())
        outside = distance > rng.uniform(*self.radius)
        slices.hu = slices.hu.masked_fill(outside, FLOOR_HU)
        slices.tissues = slices.tissues.masked_fill(outside, Tissue.OTHER)


# Ordered like image formation: patient, scanner, reconstruction.
AUGMENTATIONS = (
    LiverTumors(probability=0.15, hu=(-45, 20)),
    DenseDeposits(probability=0.12, hu=(150, 700)),
    LowFatContrast(probability=0.15, fat_hu=(-60, 20)),
    ReconstructionKernel(probability=0.7, sharpness=(-0.9, 0.9)),
    Noise(probability=0.85, hu=(1, 9)),
    Noise(probability=0.15, hu=(5, 32)),
    MetalStreaks(probability=0.07, hu=(30, 260)),
    Shading(probability=0.3, hu=(0, 4)),
    Shading(probability=0.05, hu=(8, 30)),
    CalibrationOffset(probability=0.7, hu=(-10, 10)),
    CalibrationOffset(probability=0.07, hu=(-26, 26)),
    NarrowField(probability=0.25, radius=(0.7, 1.1)),
)
