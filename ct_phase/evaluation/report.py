"""The evaluation report: metrics.json and report.html."""

import math
import warnings
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader

from ct_phase.data.folds import describe_rare_classes
from ct_phase.evaluation import figures
from ct_phase.evaluation.calibration import Calibration
from ct_phase.evaluation.metrics import METRICS, PhaseMetrics
from ct_phase.evaluation.predictions import Predictions
from ct_phase.evaluation.schema import compute_metrics, write_metrics
from ct_phase.evaluation.statistics import (
    BOOTSTRAP_RESAMPLE_COUNT,
    compare_predictions,
    compute_bootstrap_intervals,
    run_power_analysis,
)
from ct_phase.records.record import OK

_MAX_FOLD_FIGURES = 10


def write_report(
    models: Sequence[Predictions], output_directory: Path, calibration: Calibration | None = None
) -> dict[str, Any]:
    """Write metrics.json and report.html to `output_directory`, and return the contents of metrics.json.

    The first model's metrics are at the top level, and those of every model are under `models`.
    """
    results = {model.name: _compute_model_metrics(model) for model in models}
    comparisons = [test for pair in combinations(models, 2) if (test := compare_predictions(*pair))]
    metrics = _replace_nan(
        results[models[0].name]
        | {"models": results, "mcnemar": comparisons, "power_analysis": run_power_analysis(len(models[0].labels))}
        | {"calibration": calibration._asdict() if calibration else None}
    )
    template = Environment(loader=PackageLoader("ct_phase.evaluation", "."), autoescape=True).get_template(
        "report.html"
    )
    page = template.render(
        metrics,
        metric_names=METRICS,
        resamples=BOOTSTRAP_RESAMPLE_COUNT,
        figures={model.name: _render_figures(model) for model in models},
        # Not stored in metrics.json, which model cards quote.
        misclassified={model.name: _list_misclassified_scans(model) for model in models},
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    write_metrics(metrics, output_directory)
    (output_directory / "report.html").write_text(page, encoding="utf-8")
    return metrics


def format_metrics_summary(metrics: dict[str, Any]) -> str:
    """Return one summary line per model of `metrics`, the result of `write_report`."""
    lines = []
    for name, model in metrics["models"].items():
        line = f"{name}: {model['right']} of {model['scans']} right, macro F1 {model['macro_f1']:.3f}"
        if model["statuses"]:
            line += f"; {model['not_ok']} not ok, {model['wrong_and_ok']} wrong and ok"
        lines.append(line)
    return "\n".join(lines)


def _compute_model_metrics(model: Predictions) -> dict[str, Any]:
    metric = PhaseMetrics()

    def compute_class_metrics(scan_mask: np.ndarray) -> dict[str, np.ndarray]:
        return metric.compute(
            predictions=model.scores[scan_mask].tolist(), references=model.true_indices[scan_mask].tolist()
        )

    def group_by_label(values: dict[str, np.ndarray]) -> dict[str, dict[str, Any]]:
        return {label: {name: v[..., i].tolist() for name, v in values.items()} for i, label in enumerate(model.labels)}

    pooled = compute_class_metrics(np.ones(len(model.true_indices), bool))
    result: dict[str, Any] = {
        **compute_metrics(model.list_outcomes(), model.labels),
        "patients": len(set(model.patients)),
        "slices": int(np.nansum(model.geometry["n_slices"])) or None,
        "macro_f1": float(np.nanmean(pooled["f1"])),
        "classes": group_by_label(pooled),
        "intervals": group_by_label(compute_bootstrap_intervals(model)),
        "quartiles": {key: np.nanpercentile(v, (25, 50, 75)).tolist() for key, v in model.geometry.items() if v},
        "label_mapping": model.label_mapping,
        "statuses": model.status_counts,
        "folds": None,
        "notes": [],
    }
    if model.status_counts:  # also counts the scans that have no predicted label
        result["not_ok"] = sum(model.status_counts.values()) - model.status_counts.get(OK, 0)
    if model.folds is not None and len(fold_names := np.unique(model.folds)) > 1:
        fold_metrics = [compute_class_metrics(model.folds == name) for name in fold_names]
        stacked = {name: np.array([fold[name] for fold in fold_metrics], float) for name in pooled}
        for name in METRICS:
            stacked[name][stacked["support"] == 0] = np.nan
        with warnings.catch_warnings(action="ignore"):  # a class may be in one fold only, or in none
            means = {name: np.nanmean(values, axis=0) for name, values in stacked.items()}
            deviations = {name: np.nanstd(values, axis=0, ddof=1) for name, values in stacked.items()}
        result["folds"] = {"count": len(fold_names), "mean": group_by_label(means), "sd": group_by_label(deviations)}
        result["notes"] = _build_fold_notes(model, len(fold_names))
    return result


def _build_fold_notes(model: Predictions, fold_count: int) -> list[str]:
    notes = describe_rare_classes(
        [model.labels[index] for index in model.true_indices], model.patients.tolist(), fold_count
    )
    if len(set(zip(model.patients, model.folds, strict=True))) > len(set(model.patients)):  # type: ignore[arg-type]
        notes.append("some patients are in more than one fold, which flatters the figures")
    if model.history.get("selected_on_reported_fold"):
        notes.append("each fold's best epoch was picked on the fold that is reported, which flatters the figures")
    return notes


def _list_misclassified_scans(model: Predictions) -> list[dict[str, Any]]:
    """Return the misclassified scans, in descending order of top score."""
    scans = zip(model.locations, model.list_outcomes(), model.scores.max(1).tolist(), strict=True)
    misclassified = [
        {"location": location, "score": score, **outcome._asdict()}
        for location, outcome, score in scans
        if outcome.predicted_label != outcome.phase
    ]
    return sorted(misclassified, key=lambda scan: -scan["score"])


def _render_figures(model: Predictions) -> dict[str, Any]:
    folds = [] if model.folds is None else sorted(set(model.folds.tolist()))[:_MAX_FOLD_FIGURES]
    return {
        "losses": figures.plot_loss_curves(model.history["folds"]) if model.history else None,
        "all": figures.plot_roc_and_confusion(model, np.ones(len(model.true_indices), bool)),
        "folds": {fold: figures.plot_roc_and_confusion(model, model.folds == fold) for fold in folds},
    }


def _replace_nan(value: Any) -> Any:
    """Replace NaN with None recursively, because JSON cannot represent NaN."""
    if isinstance(value, dict):
        return {key: _replace_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_nan, value))
    return None if isinstance(value, float) and math.isnan(value) else value
