"""Bootstrap intervals, McNemar's test and the power analysis."""

import warnings
from typing import Any

import numpy as np
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.power import GofChisquarePower

from ct_phase.evaluation.metrics import METRICS, compute_confusion_metrics
from ct_phase.evaluation.predictions import Predictions

BOOTSTRAP_RESAMPLE_COUNT = 2000
_RESAMPLES_PER_BATCH = 50


def compute_bootstrap_intervals(predictions: Predictions) -> dict[str, np.ndarray]:
    """Return 95% percentile intervals, of shape (2, classes) per metric, by resampling patients rather than scans."""
    rng = np.random.default_rng(0)
    patients, patient_indices = np.unique(predictions.patients, return_inverse=True)
    classes = np.arange(len(predictions.labels))
    actual, predicted = predictions.true_indices[:, None] == classes, predictions.predicted_indices[:, None] == classes
    cells = (~actual & ~predicted, ~actual & predicted, actual & ~predicted, actual & predicted)
    samples = []
    for _ in range(BOOTSTRAP_RESAMPLE_COUNT // _RESAMPLES_PER_BATCH):
        draws = rng.multinomial(len(patients), np.full(len(patients), 1 / len(patients)), _RESAMPLES_PER_BATCH)
        weights = draws[:, patient_indices].astype(float)
        auroc = np.stack(
            [_compute_weighted_auroc(actual[:, c], predictions.scores[:, c], weights) for c in classes], axis=1
        )
        samples.append({"auroc": auroc, **compute_confusion_metrics(*(weights @ cell for cell in cells))})
    with warnings.catch_warnings(action="ignore"):  # a class that never occurs has no interval
        return {m: np.nanpercentile(np.concatenate([s[m] for s in samples]), (2.5, 97.5), axis=0) for m in METRICS}


def _compute_weighted_auroc(actual: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the AUROC for each row of `weights`. This is about 100 times faster than a scikit-learn call per row."""
    order = scores.argsort()
    tie_starts = np.unique(scores[order], return_index=True)[1]
    positive, negative = (
        np.add.reduceat((weights * class_mask)[:, order], tie_starts, axis=1) for class_mask in (actual, ~actual)
    )
    with np.errstate(invalid="ignore"):
        return (positive * (negative.cumsum(1) - negative / 2)).sum(1) / (positive.sum(1) * negative.sum(1))


def compare_predictions(first: Predictions, second: Predictions) -> dict[str, Any] | None:
    """Run the exact McNemar test per class on the scans that both models scored. Return None if there are none."""
    shared_ids, *shared_rows = np.intersect1d(first.ids, second.ids, return_indices=True)
    if not len(shared_ids):
        return None
    classes = {}
    for label in (label for label in first.labels if label in second.labels):
        first_correct, second_correct = (
            (
                (model.true_indices == model.labels.index(label))
                == (model.predicted_indices == model.labels.index(label))
            )[row_indices]
            for model, row_indices in zip((first, second), shared_rows, strict=True)
        )
        only_first, only_second = (
            int((first_correct & ~second_correct).sum()),
            int((second_correct & ~first_correct).sum()),
        )
        p_value = float(mcnemar([[0, only_first], [only_second, 0]], exact=True).pvalue)
        classes[label] = {"only_first_right": only_first, "only_second_right": only_second, "p_value": p_value}
    return {"first": first.name, "second": second.name, "scans": len(shared_ids), "classes": classes}


def run_power_analysis(
    class_count: int, effect_size: float = 0.2, power: float = 0.8, alpha: float = 0.05
) -> dict[str, float]:
    """Return the settings of a chi-square test over `class_count` classes, and its sample size as `patients_needed`."""
    sample_size = GofChisquarePower().solve_power(effect_size=effect_size, alpha=alpha, power=power, n_bins=class_count)
    settings = {"effect_size": effect_size, "power": power, "alpha": alpha, "classes": class_count}
    return settings | {"patients_needed": round(float(sample_size), 2)}
