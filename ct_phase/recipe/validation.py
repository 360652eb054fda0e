"""Cross-validation metrics for the model card, and calibration on the folds' results."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ct_phase.evaluation.calibration import REVIEW_BUDGET, Calibration, fit_calibration
from ct_phase.evaluation.schema import Outcome, compute_metrics, count_outcomes
from ct_phase.phases import PHASES
from ct_phase.recipe.anatomy_evaluation import summarize_extents, summarize_organs
from ct_phase.recipe.fold_evaluation import NO_SHIFT, FoldResults, PhaseResult


def summarize_folds(folds: Sequence[FoldResults]) -> dict[str, Any]:
    """Return the phase, organ and extent metrics and the calibration, pooled over `folds`."""
    return summarize_phases([fold.phases for fold in folds]) | {
        "organs": summarize_organs([result for fold in folds for result in fold.organs]),
        "extents": summarize_extents([result for fold in folds for result in fold.extents]),
    }


def summarize_phases(folds: Sequence[Sequence[PhaseResult]]) -> dict[str, Any]:
    """Return the phase metrics and the pooled calibration. Each fold is scored with the other folds' calibration."""
    results = [result._replace(fold=fold_index) for fold_index, fold in enumerate(folds) for result in fold]
    calibrations = {
        fold: _calibrate_on_results([result for result in results if result.fold != fold]) for fold in range(len(folds))
    }
    by_shift: dict[str, list[PhaseResult]] = defaultdict(list)
    for result in results:
        by_shift[result.shift].append(result)
    unshifted = by_shift.pop(NO_SHIFT)
    unshifted_labels = {result.scan_id: _get_predicted_label(result) for result in unshifted}

    def is_accepted(result: PhaseResult) -> bool:
        return not result.needs_review and bool(calibrations[result.fold].is_accepted(np.array(result.scores)))

    def build_outcomes(group: Sequence[PhaseResult]) -> list[Outcome]:
        return [
            Outcome(result.phase or "", _get_predicted_label(result), is_accepted(result), str(result.fold))
            for result in group
        ]

    def count_unchanged(group: Sequence[PhaseResult]) -> int:
        return sum(_get_predicted_label(result) == unshifted_labels[result.scan_id] for result in group)

    shifted_groups = {name: group for name, group in by_shift.items() if group[0].phase}
    non_torso_groups = {name: group for name, group in by_shift.items() if not group[0].phase}
    return {
        **compute_metrics(build_outcomes(unshifted), PHASES),
        "calibration": _calibrate_on_results(results)._asdict(),
        "shifts": {
            name: {**count_outcomes(build_outcomes(group)), "unchanged": count_unchanged(group)}
            for name, group in shifted_groups.items()
        },
        "not_torsos": {
            name: {"scans": len(group), "ok": sum(map(is_accepted, group))} for name, group in non_torso_groups.items()
        },
    }


def _calibrate_on_results(results: Sequence[PhaseResult]) -> Calibration:
    """Fit a calibration on `results`, including shifted scans, because the unshifted ones contain too few errors.

    Results with `needs_review` are excluded from the fit, since no threshold affects them, but count against the review
    budget.
    """
    scored = [
        (result.scores, PHASES.index(result.phase))
        for result in results
        if result.phase and result.scores and not result.needs_review
    ]
    review_budget = max(
        REVIEW_BUDGET - float(np.mean([result.needs_review for result in results if result.phase] or [False])), 0.0
    )
    return fit_calibration(
        np.array([scores for scores, _ in scored]), np.array([label_index for _, label_index in scored]), review_budget
    )


def _get_predicted_label(result: PhaseResult) -> str | None:
    return PHASES[int(np.argmax(result.scores))] if result.scores else None
