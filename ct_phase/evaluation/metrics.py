"""One-vs-rest metrics per class. A metric that is undefined because there are no cases is NaN."""

from typing import Any

import datasets
import evaluate
import numpy as np
from sklearn.metrics import multilabel_confusion_matrix, roc_auc_score

METRICS = ("auroc", "sensitivity", "specificity", "ppv", "f1", "accuracy", "balanced_accuracy")


def compute_confusion_metrics(tn: np.ndarray, fp: np.ndarray, fn: np.ndarray, tp: np.ndarray) -> dict[str, np.ndarray]:
    """Return all `METRICS` except AUROC, element-wise, from the counts of true and false negatives and positives."""
    with np.errstate(invalid="ignore", divide="ignore"):
        sensitivity, specificity = tp / (tp + fn), tn / (tn + fp)
        return {
            "sensitivity": sensitivity,
            "specificity": specificity,
            "ppv": tp / (tp + fp),
            "f1": np.where(tp + fn > 0, 2 * tp / (2 * tp + fp + fn), np.nan),
            "accuracy": (tp + tn) / (tp + tn + fp + fn),
            "balanced_accuracy": (sensitivity + specificity) / 2,  # what the paper's Table 3 calls AUC
        }


class PhaseMetrics(evaluate.Metric):
    """An `evaluate` metric that returns each of `METRICS`, and `support`, per class.

    Call it as `compute(predictions=scores, references=class_indices)`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"keep_in_memory": True} | kwargs)

    def _info(self) -> evaluate.MetricInfo:
        features = {"predictions": datasets.Sequence(datasets.Value("float64")), "references": datasets.Value("int32")}
        return evaluate.MetricInfo(description=__doc__, citation="", features=datasets.Features(features))

    def _compute(self, predictions: list[list[float]], references: list[int]) -> dict[str, np.ndarray]:
        scores, true_indices = np.array(list(predictions)), np.array(list(references))
        classes = np.arange(scores.shape[1])
        tn, fp, fn, tp = multilabel_confusion_matrix(true_indices, scores.argmax(1), labels=classes).reshape(-1, 4).T
        auroc = [
            roc_auc_score(true_indices == c, scores[:, c]) if 0 < (tp + fn)[c] < len(true_indices) else np.nan
            for c in classes
        ]
        return {"auroc": np.array(auroc), **compute_confusion_metrics(tn, fp, fn, tp), "support": tp + fn}
