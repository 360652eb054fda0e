"""The explanation figure of a volume: measured organs, the saliency curve, and the peak slice with its heat map."""

import json
import os
import textwrap
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from ct_phase.explain.organ_panels import draw_organs
from ct_phase.explain.previews import ScanPreview
from ct_phase.explain.slice_panels import GRAYSCALE_OPTIONS, draw_orientation_labels, draw_slice
from ct_phase.records.record import OK, Record
from ct_phase.utils.plotting import get_phase_color

_TITLE_WIDTH_CHARS = 130
_PEAK_COLOR = "#f59e0b"


def save_figure(record: Record, preview: ScanPreview, output_directory: Path) -> Path:
    """Write the figure as ID.png and `record` as ID.json in `output_directory`, and return the PNG's path."""
    output_directory.mkdir(parents=True, exist_ok=True)
    path = output_directory / f"{record['id']}.png"
    create_explanation_figure(record, preview).savefig(path, dpi=120)
    path.with_suffix(".json").write_text(json.dumps(record) + "\n")
    return path


def create_explanation_figure(record: Record, preview: ScanPreview) -> Figure:
    """Create the figure for `record`, which must have `saliency`. Measured organs, if any, fill the top row."""
    row_count = 2 if preview.organ_masks else 1
    figure = Figure((13, 0.6 + 3.7 * row_count), layout="constrained")
    lines = [_format_title(record), record["evidence"], record["reason"] and f"Needs review: {record['reason']}."]
    text = "\n".join(textwrap.fill(line, _TITLE_WIDTH_CHARS) for line in lines if line)
    figure.suptitle(text, fontsize=13, linespacing=1.5, parse_math=False)
    *organ_subfigures, saliency_subfigure = figure.subfigures(row_count, squeeze=False)[:, 0]
    if organ_subfigures:
        draw_organs(organ_subfigures[0], record, preview)
    _draw_saliency(saliency_subfigure, record, preview)
    return figure


def _draw_saliency(figure: SubFigure, record: Record, preview: ScanPreview) -> None:
    saliency = record["saliency"]
    peak_index = preview.slice_indices.index(saliency["peak_slice"])
    curve_axes, coronal_axes, slice_axes, heat_map_axes = figure.subplots(1, 4, width_ratios=(0.55, 1, 1, 1))

    curve_axes.plot(saliency["values"], saliency["positions_mm"], ".-", color=get_phase_color(record["label"] or ""))
    curve_axes.set(
        title="Each slice alone", xlabel="against \N{LEFT RIGHT ARROW} for", ylabel="z (mm)", xlim=(-1.05, 1.05)
    )
    curve_axes.axvline(0, color="0.8", linewidth=1, zorder=0)
    curve_axes.spines[["top", "right"]].set_visible(False)
    _draw_coronal(coronal_axes, preview, peak_index)
    curve_axes.set_ylim(coronal_axes.get_ylim())
    for axes in (curve_axes, coronal_axes):
        axes.axhline(saliency["peak_position_mm"], color=_PEAK_COLOR, linewidth=1.2, linestyle="--")

    for axes, caption in (
        (slice_axes, f"Peak: {preview.format_caption(peak_index)}"),
        (heat_map_axes, "What the model looked at"),
    ):
        draw_slice(axes, preview, peak_index, caption)
    heat_map = np.array(saliency["heat_map"])
    heat_map_axes.imshow(
        heat_map,
        "autumn",
        alpha=0.85 * heat_map**0.8,
        extent=preview.model_input_extents[peak_index],
        interpolation="bicubic",
    )


def _format_title(record: Record) -> str:
    scores = record["scores"] or {}
    label, runner_up, *_ = sorted(scores, key=scores.__getitem__, reverse=True)
    series_number, description = record["series_number"], record["series_description"]
    name = os.path.basename(record["source"]) if series_number is None else f"Series {series_number}"
    name += f' "{description}"' if description else ""
    name += f", volume {record['part']}" if record["part"] != 1 else ""
    stage = f", {record['stage']}" if record["stage"] else ""
    prediction_text = f"{label}{'' if record['status'] == OK else '?'} ({scores[label]:.2f}){stage}"
    return f"{name}: {prediction_text}. Runner-up: {runner_up} ({scores[runner_up]:.2f})"


def _draw_coronal(axes: Axes, preview: ScanPreview, peak_index: int) -> None:
    """Draw the coronal plane through the body's centroid on the peak slice.

    That plane lies approximately at the aorta and the anterior parts of the kidneys.
    """
    row_profile = (preview.images[peak_index] > 80).sum(1) + 1e-9
    row_index = int(row_profile @ np.arange(len(row_profile)) / row_profile.sum() + 0.5)
    min_z_mm, max_z_mm = preview.positions_mm[[0, -1]]
    z_samples_mm = np.linspace(min_z_mm, max_z_mm, 256)
    nearest_indices = np.interp(z_samples_mm, preview.positions_mm, range(len(preview.images))).round().astype(int)
    width_mm = preview.images.shape[2] * preview.pixel_spacing_mm
    coronal_image, extent = preview.images[nearest_indices, row_index], (0, width_mm, min_z_mm, max_z_mm)
    axes.imshow(coronal_image, origin="lower", extent=extent, **GRAYSCALE_OPTIONS)  # type: ignore[arg-type]
    # Use a square panel with true proportions, so that its z axis aligns with that of the saliency curve.
    side_mm, center_z_mm = max(width_mm, 1.04 * (max_z_mm - min_z_mm)), (min_z_mm + max_z_mm) / 2
    axes.set(
        xlim=((width_mm - side_mm) / 2, (width_mm + side_mm) / 2),
        ylim=(center_z_mm - side_mm / 2, center_z_mm + side_mm / 2),
    )
    axes.set(title="Coronal", xticks=[], yticks=[], facecolor="black", aspect="auto")
    draw_orientation_labels(axes, "H", "F")
