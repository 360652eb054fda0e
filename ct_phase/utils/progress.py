"""Progress bars and logging for long jobs. The library only logs; the CLI and the scripts install the handlers."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from tqdm import tqdm


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)  # prints above any active progress bar


_HANDLER = _StderrHandler()
_PROGRESS_INTERVAL_S = 30.0
_progress_logger = logging.getLogger("ct_phase.progress")


def log_to_stderr(level: int = logging.INFO) -> None:
    """Write the messages of the `ct_phase` logger at `level` or higher to stderr."""
    logger = logging.getLogger("ct_phase")
    logger.addHandler(_HANDLER)
    logger.setLevel(level)
    _HANDLER.setLevel(level)
    logger.propagate = False


def add_progress_log_file(path: Path) -> None:
    """Append the messages of `iter_with_progress_log` to `path`. On a terminal, progress bars replace them."""
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S"))
    _progress_logger.addHandler(handler)
    _progress_logger.setLevel(logging.DEBUG)


def iter_with_progress_log[Step](
    steps: Iterable[Step], job_name: str, total: int | None = None, completed_count: int = 0
) -> Iterator[Step]:
    """Yield `steps`, and log the progress of `job_name` at the first step and then every 30 seconds.

    Counting starts after `completed_count`, for a resumed job. A step that is a float is logged as the loss.
    """
    next_log_time = time.monotonic()
    for step_count, step in enumerate(steps, completed_count + 1):
        if time.monotonic() >= next_log_time:
            loss = f", loss {step:.3f}" if isinstance(step, float) else ""
            _progress_logger.debug("%s: %d%s%s", job_name, step_count, f" of {total}" if total else "", loss)
            next_log_time = time.monotonic() + _PROGRESS_INTERVAL_S
        yield step


def create_progress_bar(description: str, unit: str, total: int | None = None, is_enabled: bool = True) -> tqdm:
    """Return a progress bar that is shown only on a terminal, and only after one second."""
    return tqdm(
        desc=description, unit=f" {unit}", total=total, delay=1, leave=False, disable=None if is_enabled else True
    )
