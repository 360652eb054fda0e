"""Cross-validation splits, grouped by patient."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from ct_phase.errors import UsageError


def assign_folds(phases: Sequence[str], patients: Sequence[str], fold_count: int, seed: int = 0) -> np.ndarray:
    """Return the fold index of each scan, stratified by phase and grouped by patient.

    The result depends only on the arguments, so every model gets the same folds. Raises `UsageError` unless
    `fold_count` is between 2 and the number of patients.
    """
    if not 2 <= fold_count <= len(set(patients)):
        raise UsageError(f"the fold count must be from 2 to the patient count, {len(set(patients))}; got {fold_count}")
    # scikit-learn raises an error if every class has fewer scans than `fold_count`.
    strata = phases if np.unique(phases, return_counts=True)[1].max() >= fold_count else [""] * len(phases)
    fold_indices = np.zeros(len(phases), int)
    with warnings.catch_warnings(action="ignore"):  # `describe_rare_classes` reports the same condition
        splits = StratifiedGroupKFold(fold_count, shuffle=True, random_state=seed).split(fold_indices, strata, patients)
        for fold, (_, held_out) in enumerate(splits):
            fold_indices[held_out] = fold
    if len(set(fold_indices)) < fold_count:  # stratification produced an empty fold
        return np.unique(patients, return_inverse=True)[1] % fold_count
    return fold_indices


def describe_rare_classes(phases: Sequence[str], patients: Sequence[str], fold_count: int) -> list[str]:
    """Return a warning message for each phase that has fewer patients than `fold_count`."""
    patient_counts = {
        phase: len({p for p, c in zip(patients, phases, strict=True) if c == phase}) for phase in sorted(set(phases))
    }
    return [
        f"{phase} has {count} patient(s) for {fold_count} folds: folds without it are left out of its mean and SD"
        for phase, count in patient_counts.items()
        if count < fold_count
    ]
