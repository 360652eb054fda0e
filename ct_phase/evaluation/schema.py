"""The keys that every classifier's metrics.json starts with, whether a report or the training recipe wrote it."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

METRICS_FILE = "metrics.json"


class Outcome(NamedTuple):
    """The true and predicted label of one labeled scan."""

    phase: str
    predicted_label: str | None  # the label with the highest score
    is_accepted: bool | None  # whether the status is `ok`; None for a score table without statuses
    fold: str | None = None


class OutcomeCounts(TypedDict):
    """Counts of all, correct, non-`ok`, and incorrect but `ok` scans. The last two are None without statuses."""

    scans: int
    right: int
    not_ok: int | None
    wrong_and_ok: int | None


class Metrics(OutcomeCounts):
    """The overall counts, with the accuracy interval, the confusion matrix and the counts per fold."""

    right_interval: list[float]  # 95% Wilson interval of the accuracy
    confusion: dict[str, dict[str, int]]  # by true phase, then by predicted label
    by_fold: list[OutcomeCounts]


def count_outcomes(outcomes: Sequence[Outcome]) -> OutcomeCounts:
    has_statuses = all(outcome.is_accepted is not None for outcome in outcomes)
    accepted = [outcome for outcome in outcomes if outcome.is_accepted]
    return OutcomeCounts(
        scans=len(outcomes),
        right=sum(outcome.predicted_label == outcome.phase for outcome in outcomes),
        not_ok=len(outcomes) - len(accepted) if has_statuses else None,
        wrong_and_ok=sum(outcome.predicted_label != outcome.phase for outcome in accepted) if has_statuses else None,
    )


def compute_metrics(outcomes: Sequence[Outcome], labels: Sequence[str]) -> Metrics:
    """Summarize `outcomes`. `labels` gives the rows and columns of the confusion matrix."""
    from scipy.stats import binomtest  # imported here: publishing only reads metrics, and needs no extra

    overall = count_outcomes(outcomes)
    interval = binomtest(overall["right"], overall["scans"]).proportion_ci(method="wilson")
    pair_counts = Counter((outcome.phase, outcome.predicted_label) for outcome in outcomes)
    folds = sorted({outcome.fold for outcome in outcomes if outcome.fold is not None})
    return {
        **overall,
        "right_interval": [round(float(bound), 3) for bound in interval],
        "confusion": {
            phase: {predicted_label: pair_counts[phase, predicted_label] for predicted_label in labels}
            for phase in labels
        },
        "by_fold": [count_outcomes([outcome for outcome in outcomes if outcome.fold == fold]) for fold in folds],
    }


def write_metrics(metrics: dict[str, Any], directory: Path) -> None:
    """Write `metrics` to metrics.json in `directory`."""
    (directory / METRICS_FILE).write_text(json.dumps(metrics, indent=1) + "\n")


def read_metrics(directory: Path) -> dict[str, Any]:
    """Read metrics.json from `directory`, and migrate the legacy layout to the current one."""
    metrics = json.loads((directory / METRICS_FILE).read_text())
    if "overall" not in metrics.get("recipe", ()):
        return metrics
    # Files from release 0.2.0 and older nest all metrics under the "recipe" key.
    recipe = metrics["recipe"]
    overall, folds = recipe.pop("overall"), recipe.pop("folds")
    return {
        **{key: overall[key] for key in (*OutcomeCounts.__annotations__, "right_interval")},
        "confusion": recipe.pop("confusion"),
        "by_fold": [{key: fold[key] for key in OutcomeCounts.__annotations__} for fold in folds],
        **{key: recipe.pop(key) for key in ("calibration", "shifts", "not_torsos")},
        "recipe": recipe,
    }
