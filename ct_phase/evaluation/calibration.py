"""Calibration of every trained model's temperature and review threshold on its out-of-fold scores."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

REVIEW_BUDGET = 0.08  # the fraction of scans that may be sent to review only as a precaution
MAX_ACCEPTED_ERROR_RATE = 0.05  # among the predictions that would get the status `ok`
# A few dozen scans cannot justify a lower threshold, and only observed errors justify a higher one.
BASE_THRESHOLD_RANGE = (0.8, 0.9)
_TEMPERATURE_BOUNDS = (1.0, 4.0)  # at least 1, so that calibration never increases confidence
_MIN_SCORE = 1e-6  # records round scores to six decimal places


class Calibration(NamedTuple):
    """A temperature and a review threshold. The field names match those of `CTClassifierConfig`."""

    temperature: float
    review_threshold: float

    def compute_confidences(self, scores: np.ndarray) -> np.ndarray:
        """Return the calibrated top probability of each row of the uncalibrated probabilities `scores`."""
        return special.softmax(_convert_to_logits(scores) / self.temperature, axis=-1).max(-1)

    def is_accepted(self, scores: np.ndarray) -> np.ndarray:
        """Return, for each row of `scores`, whether its calibrated top probability reaches `review_threshold`."""
        return self.compute_confidences(scores) >= self.review_threshold


def fit_calibration(scores: np.ndarray, true_indices: np.ndarray, review_budget: float = REVIEW_BUDGET) -> Calibration:
    """Fit the temperature and review threshold to the probabilities `scores` (scans, labels) and `true_indices`.

    The temperature minimizes the log loss. The threshold starts at the `review_budget` quantile of the confidences,
    clipped to `BASE_THRESHOLD_RANGE`. It rises until at most `MAX_ACCEPTED_ERROR_RATE` of the accepted predictions are
    wrong, so a model with many confident errors accepts fewer predictions.
    """
    if not len(true_indices):
        return Calibration(temperature=1.0, review_threshold=BASE_THRESHOLD_RANGE[1])

    def compute_log_loss(temperature: float) -> float:
        return -special.log_softmax(_convert_to_logits(scores) / temperature, axis=1)[
            np.arange(len(true_indices)), true_indices
        ].mean()

    temperature = round(float(optimize.minimize_scalar(compute_log_loss, bounds=_TEMPERATURE_BOUNDS).x), 2)
    confidences = Calibration(temperature, review_threshold=0.0).compute_confidences(scores)
    base_threshold = np.clip(np.quantile(confidences, review_budget), *BASE_THRESHOLD_RANGE)
    is_incorrect = scores.argmax(1) != true_indices
    for percent in range(round(100 * base_threshold), 100):
        is_accepted = confidences >= percent / 100
        if is_incorrect[is_accepted].sum() <= MAX_ACCEPTED_ERROR_RATE * is_accepted.sum():
            return Calibration(temperature, review_threshold=percent / 100)
    return Calibration(temperature, review_threshold=1.0)


def _convert_to_logits(scores: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(scores, _MIN_SCORE))
