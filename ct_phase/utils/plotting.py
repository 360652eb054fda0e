"""Colors and image encoding shared by the evaluation report, the saliency figures and the app."""

import base64
import io
from typing import Any

from ct_phase.phases import READING_ORDER

_PHASE_COLORS = dict(zip(READING_ORDER, ("#64748b", "#d55e00", "#0072b2", "#009e73", "#cc79a7"), strict=True))


def get_phase_color(label: str) -> str:
    """Return the hex color of the phase `label`, or gray for an unknown label."""
    return _PHASE_COLORS.get(label, "#444444")


def encode_data_uri(content: bytes, media_type: str) -> str:
    """Return `content` as a base64 `data:` URI."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def render_figure_uri(figure: Any, dpi: int = 110) -> str:
    """Render the matplotlib `figure` as a PNG `data:` URI, for embedding in HTML."""
    figure.savefig(png := io.BytesIO(), format="png", dpi=dpi)
    return encode_data_uri(png.getvalue(), "image/png")
