"""Application of a `PhaseTransform` to slices."""

import torch

from ct_phase.models.anatomy import Tissue
from ct_phase.recipe.images import SliceTensors, blur_images, generate_smooth_noise_like
from ct_phase.recipe.phase_transforms import PhaseTransform
from ct_phase.synthetic.tissues import UNENHANCED_HU

# Per tissue, HU above this baseline count as enhancement. In bone, a transform therefore scales the calcium.
_BASE_HU = torch.tensor(UNENHANCED_HU).index_fill(0, torch.tensor(Tissue.BONE), 80)
_BOWEL_WALL_ENHANCEMENT_HU = 40.0


def apply_phase_transform(slices: SliceTensors, transform: PhaseTransform) -> torch.Tensor:
    """Return the HU of `slices` after scaling each tissue's enhancement and adding its offset from `transform`."""
    hu, tissues = slices.hu, slices.tissues
    enhancement_hu = (torch.lerp(hu, blur_images(hu), 0.25) - _BASE_HU[tissues]).relu()  # blur preserves noise
    scale = torch.from_numpy(transform.enhancement_scale).float()[tissues]
    offset_map_hu = _compute_offset_map(slices, torch.from_numpy(transform.offset_hu).float())
    return (
        hu
        + (torch.lerp(scale, blur_images(scale), 0.5) - 1) * enhancement_hu
        + torch.lerp(offset_map_hu, blur_images(offset_map_hu), 0.6)
    )


def _compute_offset_map(slices: SliceTensors, tissue_offsets_hu: torch.Tensor) -> torch.Tensor:
    """Return the HU offset of each pixel.

    Label maps omit the liver's small vessels, the calyces and the bowel contents, so these are positioned at random.
    """
    hu, tissues = slices.hu, slices.tissues
    offset_map_hu, fine_noise, coarse_noise = (
        tissue_offsets_hu[tissues],
        generate_smooth_noise_like(hu, feature_width_pixels=3),
        generate_smooth_noise_like(hu, feature_width_pixels=6),
    )
    liver = tissues == Tissue.LIVER
    offset_map_hu = torch.where(liver & (fine_noise > 1.8), tissue_offsets_hu[Tissue.HEPATIC_VEIN], offset_map_hu)
    offset_map_hu = torch.where(liver & (fine_noise < -1.9), tissue_offsets_hu[Tissue.PORTAL_VEIN], offset_map_hu)
    offset_map_hu = torch.where(
        (tissues == Tissue.BOWEL) & (coarse_noise < 0),
        offset_map_hu.clamp(max=_BOWEL_WALL_ENHANCEMENT_HU),
        offset_map_hu,
    )
    arterial_mottling = (tissue_offsets_hu[Tissue.AORTA] - tissue_offsets_hu[Tissue.PORTAL_VEIN] - 60).clamp(0, 120) / 6
    offset_map_hu = offset_map_hu + (tissues == Tissue.SPLEEN) * arterial_mottling * fine_noise
    calyces, non_fat_weight = (fine_noise + coarse_noise > 0).float(), ((hu + 30) / 50).clamp(0, 1)
    return offset_map_hu * torch.where(tissues == Tissue.RENAL_SINUS, calyces, non_fat_weight)
