"""The range of study dates to which an audit is restricted."""

import re
from contextlib import suppress
from datetime import date
from typing import NamedTuple

from ct_phase.errors import UsageError

_DATE_PATTERN = r"\d{8}|\d{4}-\d\d-\d\d"
_RANGE_PATTERN = re.compile(rf"(?P<first>{_DATE_PATTERN})?\s*(?P<separator>-?)\s*(?P<last>{_DATE_PATTERN})?")
_MIN_DATE, _MAX_DATE = "19000101", "29991231"


class DateRange(NamedTuple):
    """An inclusive range of dates in the format YYYYMMDD."""

    start_date: str
    end_date: str

    def __str__(self) -> str:
        return f"{self.start_date}-{self.end_date}"

    def is_date_outside(self, study_date: str) -> bool:
        """Return whether `study_date` is known to be out of range. A server may ignore the query's range."""
        return bool(re.fullmatch(r"\d{8}", study_date)) and not self.start_date <= study_date <= self.end_date


def parse_date_range(text: str | None) -> DateRange | None:
    """Parse one date, or FROM-TO in which either end may be omitted. Raises UsageError for other text."""
    if text is None:
        return None
    match = _RANGE_PATTERN.fullmatch(text.strip())
    if match and (match["first"] or match["last"]) and (match["separator"] or not match["last"]):
        start_date = match["first"] or _MIN_DATE
        end_date = match["last"] or (_MAX_DATE if match["separator"] else start_date)
        with suppress(ValueError):  # not a valid calendar date
            dates = DateRange(*(f"{date.fromisoformat(bound):%Y%m%d}" for bound in (start_date, end_date)))
            if dates.start_date <= dates.end_date:
                return dates
    raise UsageError(f"--study-date takes one date or FROM-TO, such as 20240101-20240630 or 20240101-; got {text!r}")
