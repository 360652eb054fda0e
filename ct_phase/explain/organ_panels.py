"""Draws the measured organ regions on their slices, and their HU next to the reference range of each phase."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.patches import Patch
from matplotlib.transforms import ScaledTranslation

from ct_phase.explain.previews import ScanPreview
from ct_phase.explain.slice_panels import draw_slice
from ct_phase.organs import ORGANS, ORGANS_BY_NAME
from ct_phase.phases import PHASES
from ct_phase.records.record import Record
from ct_phase.utils.plotting import get_phase_color

_SLICE_PANEL_COUNT = 3


def draw_organs(figure: SubFigure, record: Record, preview: ScanPreview) -> None:
    """Draw up to `_SLICE_PANEL_COUNT` slices with their organ masks, and a chart of the HU values in `record`."""
    *panels, chart = figure.subplots(1, _SLICE_PANEL_COUNT + 1, width_ratios=(*[1] * _SLICE_PANEL_COUNT, 1.05))
    image_indices = _select_representative_images(preview)
    for axes, image_index in zip(panels, image_indices, strict=False):
        draw_slice(axes, preview, image_index, preview.format_caption(image_index).capitalize())
        for organ, mask in preview.organ_masks[image_index].items():
            _draw_region(axes, mask, preview, image_index, ORGANS_BY_NAME[organ].color)
    for axes in panels[len(image_indices) :]:
        axes.set_visible(False)
    _draw_reference_ranges(chart, record)


def _select_representative_images(preview: ScanPreview) -> list[int]:
    """Greedily select the images that together show the most of each organ. Return their indices, head first."""
    areas = np.array(
        [[np.sum(masks.get(organ, 0)) for organ in ORGANS_BY_NAME] for masks in preview.organ_masks.values()]
    )
    area_fractions, covered_fractions = areas / np.maximum(areas.max(0), 1), np.zeros(len(ORGANS))
    selected_indices: list[int] = []
    for _ in range(min(_SLICE_PANEL_COUNT, len(area_fractions))):
        gains = np.maximum(area_fractions, covered_fractions).sum(1)
        gains[selected_indices] = 0
        selected_indices.append(int(gains.argmax()))
        covered_fractions = np.maximum(covered_fractions, area_fractions[selected_indices[-1]])
    return sorted((list(preview.organ_masks)[index] for index in selected_indices), reverse=True)


def _draw_region(axes: Axes, mask: np.ndarray, preview: ScanPreview, image_index: int, color: str) -> None:
    extent = preview.model_input_extents[image_index]
    axes.contourf(mask, levels=(0.5, 1), colors=color, alpha=0.25, extent=extent, origin="upper")
    axes.contour(mask, levels=(0.5,), colors=color, linewidths=1.1, extent=extent, origin="upper")


def _draw_reference_ranges(axes: Axes, record: Record) -> None:
    measured_hu = record["organs"] or {}
    for row_index, organ in enumerate(ORGANS_BY_NAME):
        for phase_index, (phase, (low, high)) in enumerate(ORGANS_BY_NAME[organ].reference_hu.items()):
            opacity = 1.0 if phase == record["label"] else 0.3
            axes.barh(
                row_index + 0.17 * (phase_index - 1.5),
                high - low,
                0.15,
                left=low,
                color=get_phase_color(phase),
                alpha=opacity,
            )
        if (hu := measured_hu[organ]) is not None:
            axes.plot([hu, hu], [row_index - 0.42, row_index + 0.42], color="black", linewidth=2)
    tick_labels = [
        f"{organ.replace('_', ' ')}\n{'not found' if hu is None else f'{hu} HU'}" for organ, hu in measured_hu.items()
    ]
    axes.set_yticks(range(len(ORGANS)), tick_labels, fontsize=9)
    axes.tick_params(axis="y", length=0, pad=14)
    axes.scatter(
        [0] * len(ORGANS),
        range(len(ORGANS)),
        c=[organ.color for organ in ORGANS],
        marker="s",
        clip_on=False,
        transform=axes.get_yaxis_transform() + ScaledTranslation(-0.1, 0, axes.figure.dpi_scale_trans),
    )
    axes.set_ylim(len(ORGANS) - 0.5, -0.5)
    axes.set_title("Measured, and usual in each phase", fontsize=10)
    axes.spines[["top", "right", "left"]].set_visible(False)
    handles = [Patch(color=get_phase_color(phase), label=phase) for phase in PHASES]
    axes.legend(handles=handles, loc="lower right", fontsize=8, frameon=False, handlelength=1)
