"""Cross-validation for heads and baselines: trains one model per fold, and writes out-of-fold predictions."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from scipy.special import log_softmax, softmax

from ct_phase.data.folds import assign_folds, describe_rare_classes
from ct_phase.data.manifests import UNLABELED
from ct_phase.errors import UsageError
from ct_phase.evaluation.calibration import Calibration, fit_calibration
from ct_phase.evaluation.predictions import HISTORY_FILE, PREDICTIONS_FILE, read_predictions, write_predictions
from ct_phase.evaluation.report import format_metrics_summary, write_report
from ct_phase.phases import sort_phase_labels
from ct_phase.training.examples import ScanExamples
from ct_phase.training.loop import Schedule, compute_outputs, fit_model
from ct_phase.utils.hashing import compute_digest

INNER_FOLD_COUNT = 5

logger = logging.getLogger(__name__)


class Ensemble(NamedTuple):
    """The result of cross-validation."""

    members: list[Any]  # each fold's model at its best epoch
    calibration: Calibration
    summary: str  # the out-of-fold metrics as text; empty except on the main process


@dataclass(frozen=True)
class CrossValidation:
    """A cross-validation run, with folds grouped by patient."""

    scan_metadata: Sequence[dict[str, Any]]  # one entry per scan, with at least `id`, `patient` and `phase`
    fold_count: int
    schedule: Schedule
    output_directory: Path
    accelerator: Accelerator
    select_on_reported_fold: bool = False  # as in the paper; biases the metrics upward

    def __post_init__(self) -> None:
        if UNLABELED in self.labels:
            raise UsageError("these scans have no phases to train on; embed a manifest with a phase column")
        if len(self.labels) < 2:
            raise UsageError(f"training needs at least two phases; the readable scans have {self.labels or 'none'}")

    @property
    def labels(self) -> list[str]:
        """The phases that occur in the scans, in class index order."""
        return sort_phase_labels({scan["phase"] for scan in self.scan_metadata})

    def train_ensemble(
        self,
        build_model: Callable[[ScanExamples], Any],
        input_name: str,
        read_scan: Callable[[int], np.ndarray],
        lengths: Any,
    ) -> Ensemble:
        """Train one model per fold, fit the calibration, and write the predictions and the report.

        `build_model` creates a model from a fold's training scans. `read_scan` returns one scan's slices by row index;
        they are passed as the model's argument `input_name`. `lengths` gives the slice count of each scan, or is None.
        """
        phases, patients = (np.array([scan[key] for scan in self.scan_metadata]) for key in ("phase", "patient"))
        labels = self.labels
        true_indices = np.array([labels.index(phase) for phase in phases])
        examples = ScanExamples(input_name, read_scan, np.arange(len(true_indices)), true_indices, lengths)
        folds = assign_folds(phases.tolist(), patients.tolist(), self.fold_count, self.schedule.seed)
        for message in describe_rare_classes(phases.tolist(), patients.tolist(), self.fold_count):
            logger.warning("%s", message)

        models, histories, scores = [], [], np.zeros((len(true_indices), len(labels)))
        for fold in range(self.fold_count):
            test_mask = folds == fold
            validation_mask = (
                test_mask
                if self.select_on_reported_fold
                else self._select_validation_scans(phases, patients, ~test_mask)
            )
            torch.manual_seed(self.schedule.seed + fold)
            training = examples.select_subset(~test_mask & ~validation_mask)
            models.append(model := build_model(training))
            histories.append(self._train_fold(model, training, examples.select_subset(validation_mask), fold))
            scores[test_mask] = softmax(self._compute_logits(model, examples.select_subset(test_mask)), axis=1)
            model.cpu()
        calibration = fit_calibration(scores, true_indices)
        logger.info("The model sends a top probability below %.2f to review", calibration.review_threshold)
        summary = self._write_results(folds, scores, histories, calibration) if self.accelerator.is_main_process else ""
        return Ensemble(models, calibration, summary)

    def _select_validation_scans(
        self, phases: np.ndarray, patients: np.ndarray, available_mask: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the scans that select the best epoch; all False with fewer than two available patients."""
        validation_mask = np.zeros_like(available_mask)
        if (inner_fold_count := min(INNER_FOLD_COUNT, len(set(patients[available_mask])))) > 1:
            inner_folds = assign_folds(
                phases[available_mask].tolist(), patients[available_mask].tolist(), inner_fold_count, self.schedule.seed
            )
            validation_mask[available_mask] = inner_folds == 0
        return validation_mask

    def _train_fold(
        self, model: Any, training: ScanExamples, validation: ScanExamples, fold: int
    ) -> list[dict[str, float]]:
        def compute_validation_loss(model: Any) -> float:
            log_scores = log_softmax(self._compute_logits(model, validation), axis=1)
            return float(-log_scores[np.arange(len(validation)), validation.labels].mean())

        identity = compute_digest(self.scan_metadata, training.row_indices.tolist(), model.config.to_json_string())
        fold_directory = self.output_directory / "training" / f"fold-{fold}"
        return fit_model(
            model,
            training,
            self.schedule,
            fold_directory,
            self.accelerator,
            compute_validation_loss if len(validation) else None,
            identity,
        )

    def _compute_logits(self, model: Any, examples: ScanExamples) -> np.ndarray:
        return compute_outputs(model, examples, lambda output: output.logits, self.schedule, self.accelerator)

    def _write_results(self, folds: np.ndarray, scores: np.ndarray, histories: list, calibration: Calibration) -> str:
        prediction_metadata = [scan | {"fold": int(fold)} for scan, fold in zip(self.scan_metadata, folds, strict=True)]
        write_predictions(self.output_directory / PREDICTIONS_FILE, prediction_metadata, self.labels, scores)
        history = {"selected_on_reported_fold": self.select_on_reported_fold, "folds": histories}
        (self.output_directory / HISTORY_FILE).write_text(json.dumps(history, indent=1) + "\n")
        predictions = read_predictions([self.output_directory / PREDICTIONS_FILE])
        return format_metrics_summary(write_report(predictions, self.output_directory, calibration))
