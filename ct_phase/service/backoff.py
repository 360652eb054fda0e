"""Exponential backoff."""

import time
from dataclasses import dataclass

INITIAL_DELAY_S, MAX_DELAY_S = 1.0, 60.0


@dataclass
class Backoff:
    """The retry state of one operation. The delay doubles from `INITIAL_DELAY_S` up to `MAX_DELAY_S`."""

    failure_count: int = 0
    delay_s: float = 0.0
    next_attempt_s: float = 0.0  # time.monotonic() value

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.next_attempt_s

    def record_failure(self) -> float:
        """Count a failure, schedule the next attempt, and return its delay in seconds."""
        self.failure_count += 1
        self.delay_s = min(max(2 * self.delay_s, INITIAL_DELAY_S), MAX_DELAY_S)
        self.next_attempt_s = time.monotonic() + self.delay_s
        return self.delay_s
