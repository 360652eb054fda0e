"""Synthetic unenhanced bodies with known tissue labels, on which any phase can be simulated."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from ct_phase.models.anatomy import Tissue
from ct_phase.recipe.label_maps import LabelMap, close_and_fill_mask, compute_edge_distance, generate_smooth_noise
from ct_phase.recipe.landmarks import Landmarks
from ct_phase.recipe.slice_dataset import SliceStack, Source, SourceKind
from ct_phase.synthetic import phantom
from ct_phase.synthetic.phantom import FAT_HU, LUNG_HU, Phantom
from ct_phase.synthetic.tissues import UNENHANCED_HU

FIRST_TRAINING_SEED = 1000  # the demo and the tests use phantoms with lower seeds
_PHANTOM_STEP_MM, _PHANTOM_SIZE = 12.0, 192
_BILE_HU, _SOLID_BONE_HU = 12.0, 430.0


def generate_phantom_bodies(body_count: int) -> Iterator[SliceStack]:
    """Yield `body_count` labeled phantoms, with consecutive seeds from `FIRST_TRAINING_SEED`."""
    pixel_mm = phantom.FIELD_OF_VIEW_MM / _PHANTOM_SIZE
    for seed in range(FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + body_count):
        bottom_mm = phantom.BOTTOM_MM + np.random.default_rng(seed).uniform(0, _PHANTOM_STEP_MM)
        slices = [
            Phantom(seed).render_slice(z, _PHANTOM_SIZE) for z in np.arange(bottom_mm, phantom.TOP_MM, _PHANTOM_STEP_MM)
        ]
        hu, tissues = map(np.stack, zip(*slices, strict=True))
        landmarks = Landmarks(
            liver_tip_mm=phantom.LIVER_TIP_MM - bottom_mm, liver_dome_mm=phantom.LIVER_DOME_MM - bottom_mm
        )
        source = Source(SourceKind.BODY, step_mm=_PHANTOM_STEP_MM, landmarks=landmarks, has_label_map=True)
        yield SliceStack.from_slices(source, ndimage.gaussian_filter(hu, (0, 0.4, 0.4)), (pixel_mm, pixel_mm), tissues)


def create_body_from_label_map(label_map: LabelMap, patient: str) -> SliceStack:
    """Synthesize plausible unenhanced HU values for a `label_map` that has no CT volume."""
    rng, tissues, pixel_mm = np.random.default_rng(1), label_map.compute_tissues(), label_map.pixel_mm
    fine_noise, coarse_noise = (
        generate_smooth_noise(rng, tissues.shape, 2 / pixel_mm),
        generate_smooth_noise(rng, tissues.shape, 6 / pixel_mm),
    )
    is_labeled = label_map.values > 0
    trunk = close_and_fill_mask(is_labeled, radius=round(45 / pixel_mm))
    wall = (compute_edge_distance(trunk) * pixel_mm < 4) & (
        compute_edge_distance(~trunk) * pixel_mm < 7 + 2 * coarse_noise
    )
    small_vessels_and_nodes = trunk & (fine_noise > 1.7)
    hu = np.where(wall | is_labeled | small_vessels_and_nodes, UNENHANCED_HU[tissues] + 3 * coarse_noise, FAT_HU)
    hu[label_map.select_mask("lung|trachea")] = LUNG_HU
    hu[label_map.select_mask("gallbladder")] = _BILE_HU
    hu[(tissues == Tissue.BOWEL) & (coarse_noise + fine_noise / 2 > 0.9)] = LUNG_HU  # gas
    hu[(tissues == Tissue.RENAL_SINUS) & (fine_noise < 0.2)] = FAT_HU
    bone = tissues == Tissue.BONE
    hu[bone] += 30 * fine_noise[bone]
    cortical_bone = bone & (compute_edge_distance(bone) * pixel_mm < 2)
    hu[cortical_bone] = _SOLID_BONE_HU + 120 * coarse_noise[cortical_bone]
    source = Source(
        SourceKind.BODY,
        patient,
        step_mm=label_map.scan.slice_spacing_mm,
        landmarks=label_map.locate_landmarks(),
        has_label_map=True,
    )
    return SliceStack.from_slices(
        source, ndimage.gaussian_filter(hu, (0, 0.4, 0.4)), label_map.scan.pixel_spacing_mm, tissues
    )
