"""Strategies for running the model: in each worker, or in this process."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

from ct_phase.errors import UsageError
from ct_phase.inference import tasks
from ct_phase.runtimes.runtime import ModelInfo, Runtime
from ct_phase.runtimes.selection import ModelSpec
from ct_phase.workers.pool import Pool, Task, WorkerLostError

_PENDING_ITEMS_PER_WORKER = 32  # so that one slow series does not idle the other workers


class Executor(Protocol):
    """Determines which process runs the model."""

    @property
    def runtime(self) -> Runtime:
        """The model in this process, for inputs in memory and for saliency."""

    @property
    def worker_model(self) -> ModelSpec | None:
        """The model that workers load; None if they only preprocess."""

    def load_model_info(self, pool: Pool) -> ModelInfo: ...

    def get_max_pending(self, pool: Pool) -> int:
        """Return how many items may be submitted before the first result is taken."""


@dataclass
class WorkerExecutor:
    """Each worker runs its own copy of the model: an ONNX model is small, and a cluster shares no memory."""

    worker_model: ModelSpec

    @cached_property
    def runtime(self) -> Runtime:
        return self.worker_model.load_runtime()

    def load_model_info(self, pool: Pool) -> ModelInfo:
        load_info = partial(tasks.load_model_info, self.worker_model)
        try:
            return pool.submit(Task(load_info, initializer=load_info)).result()
        except WorkerLostError:
            raise UsageError(f"the model {self.worker_model.name} cannot be loaded: the worker process died") from None

    def get_max_pending(self, pool: Pool) -> int:
        return pool.worker_count * _PENDING_ITEMS_PER_WORKER


@dataclass
class InProcessExecutor:
    """Workers only preprocess; one model in this process classifies all scans."""

    runtime: Runtime
    worker_model = None

    def load_model_info(self, pool: Pool) -> ModelInfo:
        return self.runtime.info

    def get_max_pending(self, pool: Pool) -> int:
        return pool.worker_count + 1  # the preprocessed slices that workers return are large
