"""Runs tasks in worker processes, so that a decoder that crashes or hangs fails only one task.

Each worker is a new interpreter that communicates through pipes. Unlike multiprocessing, this needs no `__main__` guard
in the caller, works inside Dask's daemon workers, and identifies the task that crashed a worker.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ct_phase.errors import UsageError, is_debug_enabled, print_debug_traceback
from ct_phase.findings import ErrorCode, Finding
from ct_phase.workers.pool import Task, WorkerLostError

INITIALIZATION_TIMEOUT_S = 3600.0  # long enough to download a large model

# The worker processes provide the parallelism, so each one is limited to a single thread.
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class _Reply(NamedTuple):
    value: Any = None
    error: Exception | None = None


class _WorkerProcess:
    """A subprocess that runs `run_worker_loop`, and the parent's ends of its pipes."""

    def __init__(self, warm_up: Callable[[], object] | None = None) -> None:
        self._parent_pid = os.getpid()
        # A killed worker cannot delete its temporary files, which may contain scans, so the parent deletes them.
        self._temporary_directory = tempfile.mkdtemp(prefix="ct-phase-")
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import run_worker_loop; run_worker_loop()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Decoders write to stderr, and may quote header values.
            stderr=None if is_debug_enabled() else subprocess.DEVNULL,
            env=os.environ
            | _SINGLE_THREAD_ENVIRONMENT
            | {"PYTHONPATH": search_path, "TMPDIR": self._temporary_directory},
        )
        self._send_message(warm_up)

    @property
    def is_usable(self) -> bool:
        """Whether the worker is running and was started by this process. A fork of the parent must not use it."""
        return self._parent_pid == os.getpid() and self._process.poll() is None

    def run_task[Value](self, task: Task[Value], working_directory: str, timeout_s: float) -> Value:
        # Interpreter startup, imports and model loading do not count toward the timeout of a series.
        self._request_reply((working_directory, task), INITIALIZATION_TIMEOUT_S)
        return self._request_reply(None, timeout_s)

    def _send_message(self, message: object) -> None:
        assert self._process.stdin
        pickle.dump(message, self._process.stdin, pickle.HIGHEST_PROTOCOL)
        self._process.stdin.flush()

    def _request_reply(self, request: object, timeout_s: float) -> Any:
        """Send `request` unless it is None, and return the value of the next reply or raise its exception.

        Raises `WorkerLostError` if the worker exits, or does not reply within `timeout_s`.
        """
        assert self._process.stdout
        deadline = time.monotonic() + timeout_s
        timer = threading.Timer(timeout_s, self._process.kill)
        timer.daemon = True
        timer.start()
        try:
            if request is not None:
                self._send_message(request)
            reply: _Reply = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            timed_out = time.monotonic() >= deadline
            self.close()
            if timed_out:
                raise WorkerLostError(
                    Finding(ErrorCode.TIMED_OUT, f"reading it took more than {timeout_s:g} s")
                ) from None
            raise WorkerLostError(Finding(ErrorCode.CRASHED, "the decoder crashed on it")) from None
        finally:
            timer.cancel()
        if reply.error:
            raise reply.error
        return reply.value

    def kill_process(self) -> None:
        """Kill the worker and delete its temporary directory. Safe while another thread waits for a reply."""
        if self._parent_pid == os.getpid():
            self._process.kill()
            self._process.wait()
            shutil.rmtree(self._temporary_directory, ignore_errors=True)

    def close(self) -> None:
        """Kill the worker and close its pipes."""
        if self._parent_pid == os.getpid():
            with suppress(OSError), self._process:  # closes the pipes
                self.kill_process()

    __del__ = close


_prestarted_workers: list[_WorkerProcess] = []


@contextmanager
def prestart_worker_process(warm_up: Callable[[], object]) -> Iterator[None]:
    """Start a worker process now, for the first task in the block, and stop it on exit if it was not used.

    The worker runs `warm_up` concurrently with the imports of the calling process.
    """
    _prestarted_workers.append(_WorkerProcess(warm_up))
    try:
        yield
    finally:
        while _prestarted_workers:
            _prestarted_workers.pop().close()


class WorkerProcessGroup:
    """A set of worker processes, one per concurrent caller. They are started on demand and then reused."""

    def __init__(self) -> None:
        self._idle_workers: list[_WorkerProcess] = []
        self._busy_workers: set[_WorkerProcess] = set()

    def run_task[Value](self, task: Task[Value], working_directory: str, timeout_s: float) -> Value:
        """Run `task` in a worker process whose current directory is `working_directory`, and return its result.

        Re-raises the task's exception. Raises `WorkerLostError` if the worker crashes or exceeds `timeout_s`.
        """
        worker = self._acquire_worker()
        self._busy_workers.add(worker)
        try:
            return worker.run_task(task, working_directory, timeout_s)
        finally:
            self._idle_workers.append(worker)
            self._busy_workers.discard(worker)

    def kill_processes(self) -> None:
        """Kill all busy and idle worker processes."""
        for worker in [*self._busy_workers.copy(), *self._idle_workers]:
            worker.kill_process()
        self._idle_workers.clear()

    def _acquire_worker(self) -> _WorkerProcess:
        """Return an idle or prestarted worker that is still usable, or start a new one."""
        while True:
            try:
                worker = (self._idle_workers or _prestarted_workers).pop()
            except IndexError:
                return _WorkerProcess()
            if worker.is_usable:
                return worker


def run_worker_loop() -> None:
    """Run the tasks received on stdin until the pipe closes, which also happens when the parent process exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # redirect stdout to stderr, so that library output cannot corrupt the replies

    def send_reply(reply: _Reply) -> None:
        replies.write(pickle.dumps(reply, pickle.HIGHEST_PROTOCOL))
        replies.flush()

    try:
        with suppress(Exception):  # the first task raises the same error and reports it
            if warm_up := pickle.load(requests):
                warm_up()
        while requests.peek(1):
            working_directory, task = pickle.load(requests)
            try:
                os.chdir(working_directory)
                if task.initializer:
                    task.initializer()
                send_reply(_Reply())
                send_reply(_Reply(task.run()))
            except Exception as error:
                if not isinstance(error, UsageError):
                    print_debug_traceback(error)  # pickling drops the traceback
                send_reply(_Reply(error=error))
    finally:
        with suppress(OSError):
            os.rmdir(os.environ["TMPDIR"])  # a killed parent cannot remove this directory
