"""Pseudo-labels: tissue maps of the real scans, which the next training stage transforms and trains on.

An encoder that trains on its own predictions reinforces its errors, so anatomically impossible labels are removed
first.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from ct_phase.models.anatomy import Level, Tissue
from ct_phase.models.modeling_organs import CTOrganEncoder
from ct_phase.recipe.landmarks import Landmarks
from ct_phase.recipe.rendering import apply_windows, clip_and_extrapolate_hu
from ct_phase.recipe.slice_dataset import CANVAS, UNKNOWN_TISSUE, SliceDataset, Source, SourceKind
from ct_phase.recipe.vessel_points import VESSELS
from ct_phase.utils.progress import iter_with_progress_log

_CONFIDENCE_THRESHOLD = 0.55
_INPUT_SIZE_PIXELS = 160  # the size at which the canvas has the scale of the model's input
_DENSE_HU = 200.0
_NEIGHBOR_SLICE_WEIGHT = 0.5
_LARGE_VESSEL_WEIGHT = 0.3  # the loss favors small tissues, so each stage would otherwise widen these vessels
_LIVER_MARGIN_MM = 8.0  # about the error of a landmark
_MIN_PORTAL_VEIN_PROBABILITY = 0.06  # above this, a pixel must not become a negative example of the portal vein
_MIN_COMPONENT_FRACTION = 0.2  # of the size of an organ's largest connected component

_KIDNEY_TISSUES = [Tissue.CORTEX, Tissue.MEDULLA, Tissue.RENAL_SINUS]
_TISSUE_LEVEL_RANGES = {
    Tissue.AORTA: (0.8, 2.95),
    Tissue.PORTAL_VEIN: (1.05, 1.95),
    Tissue.SPLEEN: (1.0, 2.25),
    Tissue.BLADDER: (0.05, 0.8),
    Tissue.BOWEL: (-0.1, 2.2),
    **dict.fromkeys(_KIDNEY_TISSUES, (0.8, 1.85)),
}
_MAX_VESSEL_PIXELS = {Tissue.PORTAL_VEIN: 12, Tissue.VEIN: 22, Tissue.AORTA: 34}  # per slice below the chest
_MAX_PORTAL_VEIN_LEVEL = 1.78
_NO_ARTERY_LEVEL_RANGE = (1.1, 1.72)  # between the iliac arteries and the heart
_SINGLE_VESSEL_LEVEL_RANGE = (1.1, 2.0)  # where a slice has one aorta and one vena cava

Exclusion = tuple[list[Tissue], np.ndarray]  # tissues, and a mask of the slices or pixels that cannot contain them


@torch.no_grad()
def map_tissues(dataset: SliceDataset, encoder: CTOrganEncoder, trims_vessels: bool = True) -> None:
    """Update `dataset.tissues` and `dataset.is_confident` in place for pixels without an annotation.

    With `trims_vessels`, vessels are limited to a plausible size, and only vessel points and label maps provide
    training targets for the portal vein.
    """
    encoder.eval()
    for index, source in iter_with_progress_log(enumerate(dataset.sources), "mapping organs", len(dataset.sources)):
        slice_indices = dataset.get_slice_indices(index)
        labels = dataset.labels[slice_indices]
        if source.kind is SourceKind.NON_TORSO:  # no labeled organs, but possibly bone and enhanced vessels
            dataset.is_confident[slice_indices] = dataset.decode_hu(slice_indices) < _DENSE_HU
        elif (is_unlabeled := labels == UNKNOWN_TISSUE).any():
            tissues, is_confident = _predict_tissues(
                source,
                dataset.decode_hu(slice_indices),
                labels,
                dataset.compute_heights_mm(index, slice_indices),
                encoder,
                trims_vessels,
            )
            if trims_vessels:
                is_confident &= tissues != Tissue.PORTAL_VEIN
            dataset.tissues[slice_indices] = np.where(is_unlabeled, tissues, labels)
            dataset.is_confident[slice_indices] = is_confident | ~is_unlabeled


def _predict_tissues(
    source: Source,
    hu: np.ndarray,
    labels: np.ndarray,
    heights_mm: np.ndarray,
    encoder: CTOrganEncoder,
    trims_vessels: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's tissue and whether that prediction is confident."""
    probabilities = _predict_probabilities(source, hu, encoder)
    probabilities[..., [Tissue.AORTA, Tissue.VEIN]] *= _LARGE_VESSEL_WEIGHT
    coarse_labels = functional.interpolate(
        torch.from_numpy(labels)[None], probabilities.shape[1], mode="nearest-exact"
    )[0]
    _apply_exclusions(probabilities, _find_level_exclusions(source.landmarks, heights_mm))
    _apply_exclusions(probabilities, _find_vessel_point_exclusions(coarse_labels.numpy()))
    if trims_vessels:
        _apply_exclusions(
            probabilities, _find_oversized_vessels(probabilities, source.landmarks.interpolate_levels(heights_mm))
        )
    _apply_exclusions(
        probabilities, _find_duplicate_vessels(probabilities, source.landmarks.interpolate_levels(heights_mm))
    )
    if source.kind is SourceKind.VOLUME:
        _apply_exclusions(probabilities, _find_small_components(probabilities.argmax(-1)))
    probabilities /= probabilities.sum(-1, keepdims=True)
    upsampled = functional.interpolate(
        torch.from_numpy(probabilities).permute(0, 3, 1, 2), CANVAS.size, mode="bilinear"
    )
    maximum = upsampled.max(1)
    may_be_portal_vein = (upsampled[:, Tissue.PORTAL_VEIN] > _MIN_PORTAL_VEIN_PROBABILITY) & (
        maximum.indices != Tissue.PORTAL_VEIN
    )
    return maximum.indices.byte().numpy(), ((maximum.values > _CONFIDENCE_THRESHOLD) & ~may_be_portal_vein).numpy()


def _predict_probabilities(source: Source, hu: np.ndarray, encoder: CTOrganEncoder) -> np.ndarray:
    """Return tissue probabilities of shape (slices, rows, columns, tissues), unnormalized for contiguous slices."""
    images = torch.from_numpy(hu)[:, None]
    if source.clipped_hu:
        images = clip_and_extrapolate_hu(images, *source.clipped_hu, excess_hu=100.0)
    pixel_values = apply_windows(
        functional.interpolate(images, _INPUT_SIZE_PIXELS, mode="bilinear"), encoder.preprocessing
    )
    batches = pixel_values.to(encoder.device, memory_format=torch.channels_last).split(8)
    probabilities = torch.cat(
        [encoder.extract_features(batch).tissue_logits.permute(0, 2, 3, 1).softmax(-1).cpu() for batch in batches]
    )
    if source.is_contiguous:
        probabilities += _NEIGHBOR_SLICE_WEIGHT * (
            torch.cat([probabilities[:1], probabilities[:-1]]) + torch.cat([probabilities[1:], probabilities[-1:]])
        )
    return probabilities.numpy()


def _apply_exclusions(probabilities: np.ndarray, exclusions: Iterator[Exclusion]) -> None:
    for tissues, mask in exclusions:
        for tissue in tissues:
            probabilities[..., tissue][mask] = 0


def _find_level_exclusions(landmarks: Landmarks, heights_mm: np.ndarray) -> Iterator[Exclusion]:
    """Exclude each tissue from the slices whose body level cannot contain it."""
    levels = landmarks.interpolate_levels(heights_mm)
    for tissue, (min_level, max_level) in _TISSUE_LEVEL_RANGES.items():
        yield [tissue], (levels < min_level) | (levels > max_level)
    min_level, max_level = _NO_ARTERY_LEVEL_RANGE
    yield [Tissue.ARTERY], (levels > min_level) & (levels < max_level)
    yield [Tissue.LIVER], landmarks.compute_liver_distance_mm(heights_mm) > _LIVER_MARGIN_MM


def _find_vessel_point_exclusions(labels: np.ndarray) -> Iterator[Exclusion]:
    """Exclude each vessel outside its labeled pixels, in the slices where it is labeled."""
    for vessel in VESSELS.values():
        is_annotated = labels == vessel
        yield [vessel], is_annotated.any((1, 2), keepdims=True) & ~is_annotated


def _find_oversized_vessels(probabilities: np.ndarray, levels: np.ndarray) -> Iterator[Exclusion]:
    """Exclude the portal vein above its maximum level, and all but each vessel's most probable pixels."""
    yield [Tissue.PORTAL_VEIN], levels > _MAX_PORTAL_VEIN_LEVEL
    for vessel, max_pixels in _MAX_VESSEL_PIXELS.items():
        vessel_probabilities = probabilities[..., vessel]
        thresholds = np.partition(vessel_probabilities.reshape(len(probabilities), -1), -max_pixels)[:, -max_pixels]
        thresholds[(levels > Level.LIVER_DOME) & (vessel == Tissue.AORTA)] = 0  # no limit for the aortic arch
        yield [vessel], vessel_probabilities < thresholds[:, None, None]


def _find_duplicate_vessels(probabilities: np.ndarray, levels: np.ndarray) -> Iterator[Exclusion]:
    """Exclude all but the most confident connected component of the aorta and of the vena cava in each slice."""
    min_level, max_level = _SINGLE_VESSEL_LEVEL_RANGE
    tissues = probabilities.argmax(-1)
    for vessel in (Tissue.AORTA, Tissue.VEIN):
        duplicate_mask = np.zeros(tissues.shape, bool)
        for slice_index in np.flatnonzero((levels > min_level) & (levels < max_level)):
            components, component_count = ndimage.label(tissues[slice_index] == vessel)
            if component_count > 1:
                best_component = (
                    1
                    + ndimage.sum_labels(
                        probabilities[slice_index, ..., vessel] ** 2, components, range(1, component_count + 1)
                    ).argmax()
                )
                duplicate_mask[slice_index] = (components > 0) & (components != best_component)
        yield [vessel], _dilate_masks(duplicate_mask, radius_pixels=1)


def _find_small_components(tissues: np.ndarray) -> Iterator[Exclusion]:
    """Exclude the 3D connected components that are much smaller than the largest one of their organ."""
    for organ in ([Tissue.LIVER], [Tissue.SPLEEN], [Tissue.AORTA], _KIDNEY_TISSUES):
        components, _ = ndimage.label(mask := np.isin(tissues, organ))
        sizes = np.bincount(components[mask], minlength=1)
        yield organ, mask & (sizes < _MIN_COMPONENT_FRACTION * sizes.max())[components]


def _dilate_masks(masks: np.ndarray, radius_pixels: int) -> np.ndarray:
    """Dilate `masks` within each slice."""
    return ndimage.maximum_filter(masks, size=(1, 2 * radius_pixels + 1, 2 * radius_pixels + 1))
