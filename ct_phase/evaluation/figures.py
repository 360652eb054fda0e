"""The report's plots, as PNG data URIs."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import auc, confusion_matrix, roc_curve

from ct_phase.evaluation.predictions import Predictions
from ct_phase.utils.plotting import get_phase_color, render_figure_uri


def plot_loss_curves(fold_histories: list[list[dict[str, float]]]) -> str:
    """Return a PNG data URI of the training and validation loss per epoch, with one curve per fold."""
    figure = Figure((9.8, 3.2), layout="constrained")
    for axes, (key, title) in zip(
        figure.subplots(1, 2), (("train_loss", "Training loss"), ("validation_loss", "Validation loss")), strict=True
    ):
        for fold_index, epochs in enumerate(fold_histories):
            axes.plot(
                [e["epoch"] for e in epochs], [e.get(key, np.nan) for e in epochs], ".-", label=f"fold {fold_index}"
            )
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles=figure.axes[0].lines, frameon=False, loc="outside right center")
    return render_figure_uri(figure)


def plot_roc_and_confusion(predictions: Predictions, scan_mask: np.ndarray) -> str:
    """Return a PNG data URI of the ROC curves and confusion matrix of the scans that `scan_mask` selects."""
    figure = Figure((9.8, 3.6), layout="compressed")
    roc_axes, confusion_axes = figure.subplots(1, 2)
    labels = [label.replace("$", r"\$") for label in predictions.labels]
    _draw_roc(roc_axes, predictions.true_indices[scan_mask], predictions.scores[scan_mask], labels)
    _draw_confusion(
        confusion_axes, predictions.true_indices[scan_mask], predictions.predicted_indices[scan_mask], labels
    )
    return render_figure_uri(figure)


def _draw_roc(axes: Axes, true_indices: np.ndarray, scores: np.ndarray, labels: list[str]) -> None:
    axes.plot([0, 1], [0, 1], ":", color="0.7")
    for index, label in enumerate(labels):
        if 0 < (true_indices == index).sum() < len(true_indices):
            curve = roc_curve(true_indices == index, scores[:, index])[:2]
            axes.plot(*curve, label=f"{label}: {auc(*curve):.2f}", color=get_phase_color(label))
    axes.set(title="ROC, each class against the rest", xlabel="1 - specificity", ylabel="sensitivity", aspect="equal")
    axes.spines[["top", "right"]].set_visible(False)
    if len(axes.lines) > 1:
        axes.legend(title="AUROC", alignment="left", frameon=False, loc="lower left", bbox_to_anchor=(1, 0))


def _draw_confusion(axes: Axes, true_indices: np.ndarray, predicted_indices: np.ndarray, labels: list[str]) -> None:
    counts = confusion_matrix(true_indices, predicted_indices, labels=range(len(labels)))
    row_fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        axes.text(
            column,
            row,
            str(count),
            ha="center",
            va="center",
            color="white" if row_fractions[row, column] > 0.55 else "black",
        )
    axes.set_xticks(range(len(labels)), labels, rotation=20, ha="right")
    axes.set_yticks(range(len(labels)), labels)
    axes.set(title="Confusion matrix", xlabel="predicted", ylabel="true")
