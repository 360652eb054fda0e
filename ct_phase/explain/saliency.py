"""Computes each slice's support for a phase, and a heat map for the slice with the highest support."""

from typing import Any

import torch
from captum.attr import Saliency
from torchvision.transforms.v2.functional import gaussian_blur, resize

from ct_phase.inference.preparation import PreparedScan

HEAT_MAP_SIZE = 64
_NOISE_SAMPLE_COUNT, _NOISE_STD = 8, 0.03  # SmoothGrad; a single gradient is mostly noise


@torch.enable_grad()
def compute_saliency(model: Any, scan: PreparedScan, label: str) -> dict[str, Any]:
    """Return the value of a record's `saliency` key for `label`.

    `values` is the support of each slice for `label` (negative: against it), scaled to a maximum magnitude of 1.
    `heat_map` is a square of `HEAT_MAP_SIZE` pixels that spans the model's input for the peak slice.
    """
    label_index = model.config.label2id[label]
    pixel_values = torch.from_numpy(scan.compute_pixel_values()).to(model.device, model.dtype)
    with torch.no_grad():
        embeddings = model.embed(pixel_values)[None]

    def compute_log_odds(embeddings: torch.Tensor) -> torch.Tensor:
        # Use log odds, because a single logit also increases with any feature that increases all logits.
        logits = model.classify(embeddings).logits
        return logits[:, label_index] - logits.index_fill(
            1, logits.new_tensor([label_index]).long(), -torch.inf
        ).logsumexp(1)

    # Gradients vanish on slices where the model is confident, so the heads classify each slice separately instead.
    with torch.no_grad():
        values = compute_log_odds(embeddings.transpose(0, 1))
    peak_index = int(values.argmax())

    def compute_logit(embeddings: torch.Tensor) -> torch.Tensor:
        return model.classify(embeddings).logits[:, label_index]

    # The saliency measure defined in section 2.4 of the paper.
    mean_gradients = Saliency(compute_logit).attribute(embeddings.clone().requires_grad_())[0].mean(1)

    def compute_peak_log_odds(noisy_images: torch.Tensor) -> torch.Tensor:
        scan_embeddings = embeddings.repeat(len(noisy_images), 1, 1)
        scan_embeddings[:, peak_index] = model.embed(noisy_images)
        return compute_log_odds(scan_embeddings)

    image = pixel_values[peak_index]
    noise = torch.randn(_NOISE_SAMPLE_COUNT, *image.shape, generator=torch.Generator().manual_seed(0)).to(image)
    gradients = Saliency(compute_peak_log_odds).attribute((image + _NOISE_STD * noise).requires_grad_()).float()
    tissue_saliency = gradients.square().mean((0, 1)) * (image.amax(0) > 0.05)  # air never enhances
    heat_map = gaussian_blur(resize(tissue_saliency[None], [HEAT_MAP_SIZE] * 2), [7, 7], [1.0, 1.0])[0]
    return {
        "slice_indices": [image.slice_index for image in scan.images],
        "positions_mm": scan.positions_mm.tolist(),
        "values": _normalize_to_list(values),
        "peak_slice": scan.images[peak_index].slice_index,
        "peak_position_mm": scan.images[peak_index].position_mm,
        "peak_instance_number": scan.images[peak_index].instance_number,
        "heat_map": _normalize_to_list(heat_map),
        "mean_gradients": _normalize_to_list(mean_gradients),
    }


def _normalize_to_list(values: torch.Tensor) -> list:
    return (values.detach() / values.detach().abs().max().clamp(min=1e-30)).cpu().double().round(decimals=4).tolist()
