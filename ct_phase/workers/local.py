"""A `Pool` on the local machine."""

import os
from concurrent.futures import Future, ThreadPoolExecutor

from ct_phase.workers.pool import DEFAULT_TIMEOUT_S, Task
from ct_phase.workers.processes import WorkerProcessGroup


class LocalPool:
    """A `Pool` of `workers` local processes (default: one per core), with a timeout of `timeout_s` per task."""

    def __init__(self, workers: int | None = None, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        self.worker_count, self._timeout_s = workers or count_available_cores(), timeout_s
        self._worker_processes = WorkerProcessGroup()
        self._threads = ThreadPoolExecutor(self.worker_count)

    def submit[Value](self, task: Task[Value]) -> Future[Value]:
        return self._threads.submit(self._worker_processes.run_task, task, os.getcwd(), self._timeout_s)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._worker_processes.kill_processes()


def count_available_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
