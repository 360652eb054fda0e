"""Parses and compares the acquisition times of frames (PS3.5 6.2: DA, TM and DT)."""

import re
from datetime import date
from functools import lru_cache

import numpy as np

from ct_phase.formats.dicom.frames import Frame
from ct_phase.formats.dicom.tags import Tags

SECONDS_PER_DAY = 86_400
VALID_DELAY_RANGE_S = (5, 3600)
_MAX_FILLED_TIME_COUNT = 10
# Old files have colons in times and dots in dates. A DT may end in a UTC offset, which is constant in a series.
_TIME_PATTERN = re.compile(r"([01]\d|2[0-3])(?::?([0-5]\d)(?::?([0-6]\d(?:[.,]\d*)?))?)?([+-]\d{4})?")


def parse_acquisition_datetime(tags: Tags) -> tuple[int | None, float | None]:
    """Return the date ordinal and the seconds since midnight. Each is None if it is unknown."""
    datetime_text = tags.get_ascii("FrameAcquisitionDateTime") or tags.get_ascii("AcquisitionDateTime")
    if (seconds := _parse_time_s(datetime_text[8:])) is not None:
        return _parse_date_ordinal(datetime_text[:8]), seconds
    return _parse_date_ordinal(tags.get_ascii("AcquisitionDate")), _parse_time_s(tags.get_ascii("AcquisitionTime"))


def parse_content_time_s(tags: Tags) -> float | None:
    """Return ContentTime in seconds since midnight, or None for a derived image, where it is the processing time."""
    return _parse_time_s(tags.get_ascii("ContentTime")) if tags.get_ascii("ImageType").startswith("ORIGINAL") else None


def compute_longest_pause_s(frames: list[Frame]) -> float:
    """Return the longest gap between acquisition times, or else content times, which anonymizers often retain."""
    times_s = [frame.acquisition_time_s for frame in frames if frame.acquisition_time_s is not None]
    times_s = times_s or [frame.content_time_s for frame in frames if frame.content_time_s is not None]
    gaps_s = np.diff(np.unique(times_s))
    return float(gaps_s.max(initial=0, where=gaps_s < SECONDS_PER_DAY / 2))  # a longer gap is a midnight rollover


def parse_injection_time_s(tags: Tags) -> float | None:
    """Return the bolus start in seconds since midnight, or None. For an enhanced object, use the first agent."""
    agent = tags.get_first_item("ContrastBolusAgentSequence")
    profile = agent and agent.get_first_item("ContrastAdministrationProfileSequence")
    return _parse_time_s((profile or tags).get_ascii("ContrastBolusStartTime")) or None  # zeros are a placeholder


def compute_start_time_s(frames: list[Frame]) -> float | None:
    """Return the first acquisition time in seconds since midnight, or None if it is missing or the placeholder 0.

    The date is omitted, because it would help to identify a patient.
    """
    start_s = min((frame.acquisition_time_s for frame in frames if frame.acquisition_time_s is not None), default=0.0)
    return round(start_s % SECONDS_PER_DAY, 1) or None


def compute_injection_delay_s(frames: list[Frame]) -> float | None:
    """Return the time from injection to the first frame, or None if it is unknown or outside `VALID_DELAY_RANGE_S`."""
    times_s = [frame.acquisition_time_s for frame in frames if frame.acquisition_time_s is not None]
    if not times_s or (injection_s := frames[0].header.injection_time_s) is None:
        return None
    delay_s = round((min(times_s) - injection_s) % SECONDS_PER_DAY, 1)
    return delay_s if VALID_DELAY_RANGE_S[0] <= delay_s <= VALID_DELAY_RANGE_S[1] else None


def unwrap_acquisition_times(frames: list[Frame]) -> list[Frame]:
    """Return `frames` with `acquisition_time_s` shifted by whole days, so that it keeps increasing past midnight."""
    frames = _fill_missing_times(frames)
    timed_frames = [frame for frame in frames if frame.acquisition_time_s is not None]
    date_ordinals = {frame.date_ordinal for frame in timed_frames}
    if len(date_ordinals) > 1 and None not in date_ordinals:
        return [_shift_acquisition_time(frame, SECONDS_PER_DAY * (frame.date_ordinal or 0)) for frame in frames]
    # The date is missing, or an anonymizer made it constant. Assume that the series starts after its longest gap.
    times_s = np.unique([frame.acquisition_time_s for frame in timed_frames])
    gaps_s = np.diff(times_s)
    if not len(gaps_s) or gaps_s.max() < SECONDS_PER_DAY / 2:
        return frames
    last_after_midnight_s = times_s[gaps_s.argmax()]
    return [
        _shift_acquisition_time(frame, SECONDS_PER_DAY)
        if (frame.acquisition_time_s or 0) <= last_after_midnight_s
        else frame
        for frame in frames
    ]


def _fill_missing_times(frames: list[Frame]) -> list[Frame]:
    """If few frames lack a time, copy it from the nearest instance, preferably of the same acquisition."""
    timed_frames = [frame for frame in frames if frame.acquisition_time_s is not None]
    if not 0 < len(frames) - len(timed_frames) <= _MAX_FILLED_TIME_COUNT < len(timed_frames):
        return frames

    def copy_nearest_time(frame: Frame) -> Frame:
        def compute_distance(other: Frame) -> tuple[bool, int]:
            instance_distance = abs((other.instance_number or 0) - (frame.instance_number or 0))
            return other.acquisition_key != frame.acquisition_key, instance_distance + abs(
                other.frame_index - frame.frame_index
            )

        nearest = min(timed_frames, key=compute_distance)
        return frame._replace(date_ordinal=nearest.date_ordinal, acquisition_time_s=nearest.acquisition_time_s)

    return [copy_nearest_time(frame) if frame.acquisition_time_s is None else frame for frame in frames]


def _shift_acquisition_time(frame: Frame, seconds: float) -> Frame:
    return (
        frame
        if frame.acquisition_time_s is None
        else frame._replace(acquisition_time_s=frame.acquisition_time_s + seconds)
    )


@lru_cache(maxsize=256)
def _parse_time_s(text: str) -> float | None:
    if not (match := _TIME_PATTERN.fullmatch(text)):
        return None
    hours, minutes, seconds = (float((part or "0").replace(",", ".")) for part in match.groups()[:3])
    return 3600 * hours + 60 * minutes + seconds


@lru_cache(maxsize=16)
def _parse_date_ordinal(text: str) -> int | None:
    try:
        return date.fromisoformat(text.replace(".", "")).toordinal()
    except ValueError:
        return None
