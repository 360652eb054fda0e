import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from ct_phase.evaluation.calibration import fit_calibration


@given(st.lists(st.tuples(st.floats(0.501, 0.995), st.booleans()), min_size=1))
@example([(0.85, True), (0.95, False)])
def test_threshold_bounds_accepted_error_rate_and_exceeds_base_range_only_for_errors(predictions):
    top_scores, is_incorrect = map(np.array, zip(*predictions, strict=True))
    scores = np.column_stack([top_scores, 1 - top_scores])
    calibration = fit_calibration(scores, is_incorrect.astype(int))
    is_accepted = calibration.is_accepted(scores)
    assert is_incorrect[is_accepted].sum() <= 0.05 * is_accepted.sum()
    assert calibration.temperature >= 1 and calibration.review_threshold >= 0.8
    is_accepted_at_lower_threshold = calibration.compute_confidences(scores) >= calibration.review_threshold - 0.0101
    assert calibration.review_threshold <= 0.9 or is_incorrect[is_accepted_at_lower_threshold].any()


def test_overconfident_scores_are_temperature_scaled():
    true_indices = (np.arange(100) < 10).astype(int)
    scores = np.tile([0.999, 0.001], (100, 1))
    assert round(fit_calibration(scores, true_indices).compute_confidences(scores)[0], 2) == 0.9
