"""Downsampled 8-bit previews of a scan. They are created in workers, because that requires decoding pixels."""

import warnings
from dataclasses import dataclass, field, replace

import numpy as np

from ct_phase.inference.prediction import ScanPrediction
from ct_phase.models.preprocessing import Preprocessing
from ct_phase.organs import ORGANS_BY_NAME
from ct_phase.scans.scan import Scan

PREVIEW_PREPROCESSING = Preprocessing(windows=((50.0, 400.0),), size=384, max_slices=64)
# Larger to transfer but faster to create, because most scans need no resampling at this size.
FULL_SIZE_PREVIEW_PREPROCESSING = replace(PREVIEW_PREPROCESSING, size=512)

ImageExtent = tuple[float, float, float, float]  # left, right, bottom, top, in an image's pixels


@dataclass(frozen=True)
class ScanPreview:
    """Windowed images of a subset of a scan's slices. `slice_indices` maps each image index to its scan slice."""

    images: np.ndarray  # (slices, size, size) uint8, from the feet to the head
    pixel_spacing_mm: float
    slice_indices: list[int]
    positions_mm: np.ndarray
    instance_numbers: list[int | None]
    model_input_extents: list[ImageExtent]  # the region of each image that is the model's input
    # By image index, then by organ; each mask spans the image's entry in `model_input_extents`.
    organ_masks: dict[int, dict[str, np.ndarray]] = field(default_factory=dict)

    def attach_organ_masks(self, prediction: ScanPrediction) -> "ScanPreview":
        """Return a copy with the non-empty organ masks of `prediction`."""
        masks_by_organ = prediction.measurements.masks if prediction.measurements else {}
        masks_by_image = {
            self.slice_indices.index(image.slice_index): {
                organ: masks_by_organ[organ][input_index]
                for organ in ORGANS_BY_NAME
                if organ in masks_by_organ and masks_by_organ[organ][input_index].any()
            }
            for input_index, image in enumerate(prediction.scan.images)
        }
        return replace(self, organ_masks={index: organs for index, organs in masks_by_image.items() if organs})

    def format_caption(self, image_index: int) -> str:
        """Return the instance number (or the slice number, if there is none) and the z position of an image."""
        instance_number = self.instance_numbers[image_index]
        location = (
            f"slice {self.slice_indices[image_index] + 1} from the feet"
            if instance_number is None
            else f"instance {instance_number}"
        )
        return f"{location}, z = {self.positions_mm[image_index]:.1f} mm"


def create_scan_preview(
    scan: Scan, preprocessing: Preprocessing | None = None, preview_preprocessing: Preprocessing = PREVIEW_PREPROCESSING
) -> ScanPreview:
    """Create a preview of `scan` with the window, size and slice selection of `preview_preprocessing`.

    The preview also includes every slice that a model with `preprocessing` may read.
    """
    selected_indices = set(preview_preprocessing.choose_slices(scan.positions_mm))
    if preprocessing:
        selected_indices = selected_indices.union(*preprocessing.plan_looks(scan.positions_mm))
    spacing_mm, images, extents = scan.pixel_spacing_mm, {}, {}
    with warnings.catch_warnings(action="ignore"):
        for index, hu in scan.iter_slices(sorted(selected_indices)):
            images[index] = (
                (255 * preview_preprocessing.window(preview_preprocessing.resample(hu, spacing_mm))[0])
                .round()
                .astype(np.uint8)
            )
            extents[index] = _compute_model_input_extent(
                hu, spacing_mm, preprocessing or preview_preprocessing, preview_preprocessing
            )
    indices = sorted(images)
    return ScanPreview(
        images=np.stack([images[index] for index in indices]),
        pixel_spacing_mm=float(max(np.multiply(hu.shape, spacing_mm))) / preview_preprocessing.size,
        slice_indices=indices,
        positions_mm=scan.positions_mm[indices],
        instance_numbers=[scan.get_instance_number(index) for index in indices],
        model_input_extents=[extents[index] for index in indices],
    )


def _compute_model_input_extent(
    hu: np.ndarray, spacing_mm: tuple[float, float], preprocessing: Preprocessing, preview_preprocessing: Preprocessing
) -> ImageExtent:
    edges = []
    for (preview_center, preview_step), (center, step) in zip(
        preview_preprocessing.grid(hu, spacing_mm), preprocessing.grid(hu, spacing_mm), strict=True
    ):
        center_px = (center - preview_center) / preview_step + (preview_preprocessing.size - 1) / 2
        half_size_px = step * preprocessing.size / 2 / preview_step
        edges.append((center_px - half_size_px, center_px + half_size_px))
    (top, bottom), (left, right) = edges
    return left, right, bottom, top
