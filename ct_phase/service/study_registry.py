"""Assigns study keys, and tracks which studies are still receiving instances."""

import time
from collections import Counter

from ct_phase.service.instances import InstanceIdentity
from ct_phase.utils.hashing import compute_digest


class StudyRegistry:
    """The key and the last arrival time of each study. Not thread-safe: the lock of `Spool` guards it."""

    def __init__(self) -> None:
        self._keys_by_study_patient: dict[object, str] = {}
        self._study_patients_by_key: dict[str, object] = {}
        self._last_arrival_times_s: dict[str, float] = {}  # time.monotonic() values, by open study
        self._transfer_counts: Counter[str] = Counter()

    @property
    def open_study_count(self) -> int:
        return len(self._last_arrival_times_s)

    def register_key(self, study: str, identity: InstanceIdentity) -> None:
        """Associate the key `study` with the study UID and the patient of `identity`."""
        self._keys_by_study_patient[identity.study_patient_key] = study
        self._study_patients_by_key[study] = identity.study_patient_key

    def assign_key(self, identity: InstanceIdentity) -> str:
        """Return the key of the study of `identity`, creating the key if necessary.

        The key appears in logs and results, so it is not derived from any patient tag.
        """
        if identity.study_patient_key not in self._keys_by_study_patient:
            study = compute_digest(identity.study_uid or identity.key)
            while study in self._study_patients_by_key:  # another patient has this study UID
                study = compute_digest(study, identity.key)
            self.register_key(study, identity)
        return self._keys_by_study_patient[identity.study_patient_key]

    def remove_key(self, study: str) -> None:
        self._keys_by_study_patient.pop(self._study_patients_by_key.pop(study, None), None)

    def open_study(self, study: str) -> None:
        """Mark `study` as receiving instances, and restart its idle timer."""
        self._last_arrival_times_s[study] = time.monotonic()

    def is_open(self, study: str) -> bool:
        return study in self._last_arrival_times_s

    def update_active_transfer(self, previous_study: str | None, study: str | None) -> None:
        """Record that an association is now sending `study`, and no longer `previous_study`."""
        self._transfer_counts += Counter(filter(None, [study]))
        self._transfer_counts -= Counter(filter(None, [previous_study]))

    def close_idle_studies(self, settle_s: float, incomplete_settle_s: float) -> dict[str, float]:
        """Close the studies that have been idle for `settle_s`, and return their monotonic last arrival times.

        A study that an open association was last sending must have been idle for `incomplete_settle_s`.
        """
        now_s = time.monotonic()
        idle_studies = [
            study
            for study, last_arrival_s in self._last_arrival_times_s.items()
            if now_s - last_arrival_s >= (incomplete_settle_s if study in self._transfer_counts else settle_s)
        ]
        return {study: self._last_arrival_times_s.pop(study) for study in idle_studies}
