"""A `Pool` on a Dask cluster. Each Dask worker runs tasks in subprocesses, exactly as a local run does."""

import math
import os
import time
from concurrent.futures import Future
from functools import partial
from uuid import uuid4

from ct_phase.errors import UsageError, require_extra
from ct_phase.workers.pool import Task
from ct_phase.workers.processes import WorkerProcessGroup

_WORKER_COUNT_REFRESH_S = 1.0
_worker_processes = WorkerProcessGroup()  # belongs to the Dask worker that imports this module


def _run_in_worker_process[Value](task: Task[Value], working_directory: str, timeout_s: float) -> Value:
    return _worker_processes.run_task(task, working_directory, timeout_s)


class DaskPool:
    """A `Pool` that submits tasks to the Dask scheduler at `address`, with a timeout of `timeout_s` per task.

    The Dask workers need ct-phase installed, and must see the inputs and the working directory under the same paths as
    the client.
    """

    def __init__(self, address: str, timeout_s: float) -> None:
        require_extra("cluster")
        from distributed import Client

        try:
            self._client = Client(address, timeout=15, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot connect to a Dask scheduler at {address}; check --scheduler") from error
        self._timeout_s = timeout_s
        self._client.wait_for_workers(1)
        self._worker_count, self._last_refresh_time = 1, -math.inf

    @property
    def worker_count(self) -> int:
        """The number of Dask worker threads, at least 1. It changes as a batch system starts and stops workers."""
        if time.monotonic() - self._last_refresh_time > _WORKER_COUNT_REFRESH_S:
            self._worker_count, self._last_refresh_time = (
                max(sum(self._client.nthreads().values()), 1),
                time.monotonic(),
            )
        return self._worker_count

    def submit[Value](self, task: Task[Value]) -> Future[Value]:
        # Bind the arguments into one callable, because Dask would otherwise search them for Dask tasks.
        call = partial(_run_in_worker_process, task, os.getcwd(), self._timeout_s)
        return self._client.submit(call, key=f"ct-phase-{uuid4().hex}")

    def close(self) -> None:
        self._client.close()
