"""Compares a fine-tuned model with its base model on the same scans."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb

from ct_phase.evaluation.schema import Outcome, count_outcomes

SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class ModelComparison:
    """The paired outcomes of the base model and of the cross-validated fine-tuned model."""

    base_outcomes: Sequence[Outcome]
    finetuned_outcomes: Sequence[Outcome]  # each from a fit that excluded the scan's patient
    patient_count: int
    fold_count: int

    def __str__(self) -> str:
        rows = [
            f"{name:<12}{counts['right']:>7}{counts['not_ok']:>11}{counts['wrong_and_ok']:>14}"
            for name, counts in (
                ("Before", count_outcomes(self.base_outcomes)),
                ("Fine-tuned", count_outcomes(self.finetuned_outcomes)),
            )
        ]
        return "\n".join(
            [
                f"{len(self.finetuned_outcomes)} scans of {self.patient_count} patients, "
                f"in {self.fold_count} folds by patient:",
                f"{'':<12}{'right':>7}{'to review':>11}{'wrong and ok':>14}",
                *rows,
                self.conclusion,
                "Reviewed scans are the difficult ones, so both models are more accurate on a complete export.",
            ]
        )

    @property
    def conclusion(self) -> str:
        """A sentence that states whether the fine-tuned model is better, based on a one-sided sign test.

        Outcomes rank from incorrect and `ok`, through `review`, to correct and `ok`. A scan whose rank increases is a
        gain.
        """
        rank_changes = [
            _rank_outcome(finetuned) - _rank_outcome(base)
            for base, finetuned in zip(self.base_outcomes, self.finetuned_outcomes, strict=True)
        ]
        gains, losses = sum(change > 0 for change in rank_changes), sum(change < 0 for change in rank_changes)
        counts = f"{gains} scan(s) gained and {losses} lost"
        if gains <= losses:
            return f"The new model is no better: {counts}. Keep the one that you have."
        finetuned_error_count = count_outcomes(self.finetuned_outcomes)["wrong_and_ok"] or 0
        base_error_count = count_outcomes(self.base_outcomes)["wrong_and_ok"] or 0
        if finetuned_error_count > base_error_count:
            return (
                f"The new model is no better: {counts}, but it is more often wrong and ok. Keep the one that you have."
            )
        p_value = sum(comb(gains + losses, count) for count in range(losses + 1)) / 2 ** (gains + losses)
        if p_value > SIGNIFICANCE_LEVEL:
            return f"The new model may be no better: {counts}, which could be chance. Review more scans first."
        return f"The new model is better on these scans: {counts}."

    def compute_metrics(self) -> dict[str, object]:
        """Return the content of metrics.json: the outcome counts of both models, and the conclusion."""
        metadata = {"patients": self.patient_count, "folds": self.fold_count, "verdict": self.conclusion}
        return {**count_outcomes(self.finetuned_outcomes), "before": count_outcomes(self.base_outcomes), **metadata}


def _rank_outcome(outcome: Outcome) -> int:
    """Return 1 for a correct accepted prediction, 0 for one that is not accepted, and -1 for an incorrect one."""
    if not outcome.is_accepted:
        return 0
    return 1 if outcome.predicted_label == outcome.phase else -1
