"""Serializes volumes for static/viewer.js. Images are inlined as data URIs, so that no image has a URL on a server."""

import os
from typing import Any

import imagecodecs
import numpy as np

from ct_phase.explain.previews import FULL_SIZE_PREVIEW_PREPROCESSING, ScanPreview, create_scan_preview
from ct_phase.organs import ORGANS_BY_NAME
from ct_phase.records.record import OK, Record
from ct_phase.scans.scan import Scan
from ct_phase.utils.plotting import encode_data_uri, get_phase_color

Json = dict[str, Any]

_JPEG_QUALITY = 88
_REGION_OPACITY, _HEAT_OPACITY, _HEAT_COLOR = 0.5, 0.85, "#ff7a00"


def format_volume_name(record: Record) -> str:
    """Return a display name that distinguishes the volume from the others in its study."""
    if record["series_number"] is None:
        name = os.path.join(*record["source"].split(os.sep)[-2:])
    else:
        name = f"Series {record['series_number']}"
    name += f", volume {record['part']}" if (record["part"] or 1) > 1 else ""
    return f"{name}: {record['series_description']}" if record["series_description"] else name


def format_phase_label(record: Record) -> str:
    """Return the label of `record`, followed by "?" unless its status is `ok`."""
    if record["label"] is None:
        return "no phase"
    return record["label"] if record["status"] == OK else f"{record['label']}?"


def describe_volume(record: Record) -> Json:
    """Return the viewer's description of `record`, without images."""
    covered_anatomy = [
        *(record["regions"] or []),
        {"whole": "whole liver", "part": "part of the liver"}.get(record["liver_coverage"] or ""),
    ]
    size_text = (
        f"{record['n_slices']} slices over {record['coverage_mm']:.0f} mm"
        if record["coverage_mm"] is not None
        else None
    )
    return {
        "id": record["id"],
        "name": format_volume_name(record),
        "phase": format_phase_label(record),
        "label": record["label"],
        "colour": get_phase_color(record["label"] or "") if record["status"] == OK else None,
        "status": record["status"],
        "stage": record["stage"],
        "evidence": record["evidence"],
        "details": [
            text for text in (size_text, ", ".join(filter(None, covered_anatomy)), *record["warnings"]) if text
        ],
        "concerns": [text for text in (record["reason"], describe_header_mismatch(record)) if text],
        "scores": [
            {"label": label, "score": score, "colour": get_phase_color(label)}
            for label, score in (record["scores"] or {}).items()
        ],
        "organs": [_describe_organ(organ, hu) for organ, hu in (record["organs"] or {}).items()],
    }


def describe_header_mismatch(record: Record) -> str | None:
    """Return a message if the phase in the header disagrees with the predicted phase, and None otherwise."""
    return f"the header says {record['header_label']}" if record.disagrees_with_header else None


def _describe_organ(organ: str, hu: int | None) -> Json:
    reference_ranges = [
        {"phase": phase, "low": low, "high": high, "colour": get_phase_color(phase)}
        for phase, (low, high) in ORGANS_BY_NAME[organ].reference_hu.items()
    ]
    return {"name": organ.replace("_", " "), "hu": hu, "colour": ORGANS_BY_NAME[organ].color, "usual": reference_ranges}


def render_scan_images(scan: Scan) -> Json:
    """Return the viewer's full-size images of `scan`, without overlays."""
    return render_preview_images(
        create_scan_preview(scan, preview_preprocessing=FULL_SIZE_PREVIEW_PREPROCESSING), slice_count=len(scan)
    )


def render_preview_images(preview: ScanPreview, slice_count: int, saliency: Json | None = None) -> Json:
    """Return the viewer's images of `preview`, with organ and `saliency` overlays.

    `slice_count` is the slice count of the complete volume, of which `preview` may be a subset.
    """
    slices: list[Json] = [
        {
            "z": float(preview.positions_mm[image_index]),
            "caption": preview.format_caption(image_index),
            "image": encode_data_uri(bytes(imagecodecs.jpeg8_encode(image, _JPEG_QUALITY)), "image/jpeg"),
        }
        for image_index, image in enumerate(preview.images)
    ]
    for image_index, masks in preview.organ_masks.items():
        layers = [
            _create_rgba_image(_REGION_OPACITY * mask, ORGANS_BY_NAME[organ].color) for organ, mask in masks.items()
        ]
        slices[image_index] |= {
            "regions": _encode_overlay(np.max(layers, axis=0), preview, image_index),
            "organs": len(masks),
        }
    if saliency:
        for slice_index, value in zip(saliency["slice_indices"], saliency["values"], strict=True):
            slices[preview.slice_indices.index(slice_index)]["support"] = value
        peak_index = preview.slice_indices.index(saliency["peak_slice"])
        heat_map = _create_rgba_image(_HEAT_OPACITY * np.array(saliency["heat_map"]) ** 0.8, _HEAT_COLOR)
        slices[peak_index]["heat"] = _encode_overlay(heat_map, preview, peak_index)
    return {"slices": slices, "total": slice_count}


def _create_rgba_image(opacity: np.ndarray, color: str) -> np.ndarray:
    rgb = np.frombuffer(bytes.fromhex(color.removeprefix("#")), np.uint8)
    return np.dstack([rgb * (opacity[..., None] > 0), 255 * opacity]).astype(np.uint8)


def _encode_overlay(rgba: np.ndarray, preview: ScanPreview, image_index: int) -> Json:
    """Return `rgba` as a PNG data URI, with its position and size as fractions of the slice image."""
    left, right, bottom, top = (np.array(preview.model_input_extents[image_index]) + 0.5) / len(
        preview.images[image_index]
    )
    image = encode_data_uri(bytes(imagecodecs.png_encode(rgba)), "image/png")
    return {"image": image, "left": left, "top": top, "width": right - left, "height": bottom - top}
