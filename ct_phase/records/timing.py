"""Intervals and ordering checks that use the acquisition times of one study's volumes."""

from collections.abc import Sequence

from ct_phase.phases import PHASES
from ct_phase.records.record import Record

_DAY_S = 86_400
_SAME_PASS_TOLERANCE_S = 5.0  # maximum time difference between reconstructions of one pass


def compute_phase_interval_s(records: Sequence[Record], start_phase: str, end_phase: str) -> float | None:
    """Return the seconds from the earliest volume of `start_phase` to the earliest volume of `end_phase`.

    Return None if either phase has no volume with an acquisition time.
    """
    timed_records = list(zip(records, compute_time_offsets_s(records), strict=True))
    start_times_s, end_times_s = (
        [time for record, time in timed_records if record["label"] == phase and time is not None]
        for phase in (start_phase, end_phase)
    )
    return round(min(end_times_s) - min(start_times_s), 1) if start_times_s and end_times_s else None


def compute_time_offsets_s(records: Sequence[Record]) -> list[float | None]:
    """Return the acquisition time of each record in seconds after the earliest one; None where it is unknown."""
    times = [record["acquisition_time_s"] for record in records]
    if not (known_times := [time for time in times if time is not None]):
        return times
    min_offset_s = min(_compute_elapsed_s(known_times[0], time) for time in known_times)
    return [None if time is None else _compute_elapsed_s(known_times[0], time) - min_offset_s for time in times]


def find_out_of_order_ids(records: Sequence[Record]) -> set[str]:
    """Return the ids of volumes that were acquired after a subsequent phase, or before a preceding one."""
    timed_records = [
        (record["id"], PHASES.index(record["label"]), time)
        for record, time in zip(records, compute_time_offsets_s(records), strict=True)
        if time is not None and record["label"] in PHASES
    ]
    ids: set[str] = set()
    for split_index in range(1, len(PHASES)):
        preceding = {volume_id: time for volume_id, phase_index, time in timed_records if phase_index < split_index}
        subsequent = {volume_id: time for volume_id, phase_index, time in timed_records if phase_index >= split_index}
        if preceding and subsequent:
            last_preceding_s, first_subsequent_s = max(preceding.values()), min(subsequent.values())
            ids.update(
                volume_id for volume_id, time in preceding.items() if time > first_subsequent_s + _SAME_PASS_TOLERANCE_S
            )
            ids.update(
                volume_id for volume_id, time in subsequent.items() if time < last_preceding_s - _SAME_PASS_TOLERANCE_S
            )
    return ids


def _compute_elapsed_s(start_s: float, end_s: float) -> float:
    """Return the signed difference of two times of day, in seconds. A study may span midnight."""
    return (end_s - start_s + _DAY_S / 2) % _DAY_S - _DAY_S / 2
