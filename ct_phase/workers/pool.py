"""The interface between the engine and local or remote workers."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from ct_phase.findings import Finding

DEFAULT_TIMEOUT_S = 300.0


class Task[Value](NamedTuple):
    """A unit of work for a worker process. Both callables must be picklable."""

    run: Callable[[], Value]
    initializer: Callable[[], object] | None = None  # runs before `run`, and does not count toward the task timeout


class WorkerLostError(Exception):
    """The worker process crashed or timed out. The only argument is the `Finding` that describes the failure."""

    @property
    def cause(self) -> Finding:
        return self.args[0]

    def __str__(self) -> str:
        return self.cause.text


class Pool(Protocol):
    """An executor that runs each task in a worker process."""

    @property
    def worker_count(self) -> int:
        """The current number of workers."""

    def submit[Value](self, task: Task[Value]) -> Future[Value]:
        """Schedule `task`. The future raises `WorkerLostError` if the worker process crashes or times out."""

    def close(self) -> None: ...
