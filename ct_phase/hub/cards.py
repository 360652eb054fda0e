"""Renders the templates in hub_cards/ from a run's configuration and metrics. No card quotes a training row."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ct_phase.organs import ORGANS_BY_NAME

# In a wheel, the templates are next to this file; in a clone, they are in the repository root.
_TEMPLATE_DIRECTORIES = [Path(__file__).with_name("templates"), Path(__file__).parents[2] / "hub_cards"]
_TEMPLATE_BY_MODEL_TYPE = {
    "ct-mae": "encoder",
    "ct-timm": "encoder",
    "ct-organs": "encoder",
    "ct-phase": "classifier",
    "ct-phase-bert": "head",
    "ct-phase-3d": "baseline",
}


def render_card(name: str, **values: Any) -> str:
    """Render the template `<name>.md` with `values`, and return the Markdown."""
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATE_DIRECTORIES),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["figure"] = lambda value, digits=3: "-" if value is None else f"{value:.{digits}f}"
    return environment.get_template(f"{name}.md").render(values, organ_names=list(ORGANS_BY_NAME))


def write_card(model: Any, output_directory: Path, metrics: dict[str, Any] | None, repo_id: str | None = None) -> None:
    """Write the model card of `model` to README.md in `output_directory`."""
    card = render_card(
        _TEMPLATE_BY_MODEL_TYPE[model.config.model_type],
        config=model.config,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        fingerprint=model.fingerprint(),
        metrics=metrics or {},
        repo_id=repo_id,
    )
    (output_directory / "README.md").write_text(card, encoding="utf-8")
