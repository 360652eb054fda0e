"""Draws axial slices and orientation labels for the explanation figures."""

from matplotlib.axes import Axes

from ct_phase.explain.previews import ScanPreview

GRAYSCALE_OPTIONS = {"cmap": "gray", "vmin": 0, "vmax": 255}


def draw_slice(axes: Axes, preview: ScanPreview, image_index: int, title: str) -> None:
    """Draw image `image_index` of `preview`, cropped to the model's input extent."""
    left, right, bottom, top = preview.model_input_extents[image_index]
    axes.imshow(preview.images[image_index], **GRAYSCALE_OPTIONS)  # type: ignore[arg-type]
    axes.set(xlim=(left, right), ylim=(bottom, top), xticks=[], yticks=[], facecolor="black")
    axes.set_title(title, fontsize=10)
    axes.autoscale(False)
    draw_orientation_labels(axes, "A", "P")


def draw_orientation_labels(axes: Axes, top: str, bottom: str) -> None:
    """Label the left and right edges with R and L, and the other edges with the letters `top` and `bottom`."""
    for letter, x, y in (("R", 0.03, 0.5), ("L", 0.97, 0.5), (top, 0.5, 0.96), (bottom, 0.5, 0.04)):
        axes.text(x, y, letter, color="#7dd3fc", ha="center", va="center", transform=axes.transAxes)
