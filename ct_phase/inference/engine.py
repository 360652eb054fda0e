"""Classifies items with a model and a pool of workers. Every interface of ct-phase uses this engine."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self, TypedDict

from ct_phase.filesystem.walking import PathLike
from ct_phase.inference import record_builder, tasks
from ct_phase.inference.executors import Executor, InProcessExecutor, WorkerExecutor
from ct_phase.inference.prediction import ScanPrediction
from ct_phase.inference.tasks import ItemProcessor, ScanHook, WorkerResult
from ct_phase.records.record import Record
from ct_phase.records.stamps import Stamp
from ct_phase.runtimes.runtime import Runtime
from ct_phase.runtimes.selection import BUNDLED_MODEL, ModelSpec
from ct_phase.scans.scan import Origin, Rejection, Scan
from ct_phase.sources.entries import Item
from ct_phase.utils.prefetch import submit_with_prefetch
from ct_phase.utils.progress import create_progress_bar
from ct_phase.workers.cluster import DaskPool
from ct_phase.workers.local import LocalPool
from ct_phase.workers.pool import DEFAULT_TIMEOUT_S, Pool, Task, WorkerLostError

WorkItem = Item | list[Scan | Rejection]  # an item of an index, or the volumes of an input in memory


class VolumeResult(NamedTuple):
    """The engine's result for one volume."""

    record: Record
    prediction: ScanPrediction | None  # None unless the model ran in this process
    hook_result: Any  # what the caller's `scan_hook` returned for the scan


class EngineOptions(TypedDict, total=False):
    """The keyword arguments of `Engine`."""

    model: PathLike | Runtime | None
    device: str | None
    workers: int | None
    scheduler: str | None
    timeout_s: float
    progress: bool


class Engine:
    """A model and its worker pool. Call `close` when done, or use it as a context manager.

    `model` is a directory, a Hub id or a loaded runtime; the default is the bundled model. `scheduler` is the address
    of a Dask scheduler. A series that takes longer than `timeout_s` gets the status `error`.
    """

    def __init__(
        self,
        model: PathLike | Runtime | None = None,
        device: str | None = None,
        workers: int | None = None,
        scheduler: str | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        progress: bool = False,
    ) -> None:
        self.shows_progress = progress
        self._executor = _select_executor(model, device, uses_cluster=bool(scheduler))
        self.pool: Pool = DaskPool(scheduler, timeout_s) if scheduler else LocalPool(workers, timeout_s)
        try:
            self.model_info = self._executor.load_model_info(self.pool)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.pool.close()

    @property
    def runtime(self) -> Runtime:
        """The model in this process. If the workers run the model, it is loaded here on first use."""
        return self._executor.runtime

    def classify_items(
        self, items: Iterable[WorkItem], *, total: int | None = None, scan_hook: ScanHook | None = None
    ) -> Iterator[list[VolumeResult]]:
        """Yield the results of each of `items`, in order.

        `total` is the item count, for the progress bar. `scan_hook` is called on each scan while it is open.
        """
        processor = ItemProcessor(self.model_info, self._executor.worker_model, scan_hook)
        get_max_pending = partial(self._executor.get_max_pending, self.pool)
        with create_progress_bar("Classifying", "series", total, self.shows_progress) as progress_bar:
            for item, future in submit_with_prefetch(partial(self._submit_item, processor), items, get_max_pending):
                results = list(map(self._build_volume_result, self._get_results(item, future)))
                if isinstance(item, Item):
                    for result in results:
                        result.record["stamp"] = str(Stamp.from_item(item, len(results)))
                yield results
                progress_bar.update(bool(results))

    def _submit_item(self, processor: ItemProcessor, item: WorkItem) -> Future[list[WorkerResult]]:
        if isinstance(item, Item):
            return self.pool.submit(
                Task(partial(processor.process_item, item), initializer=processor.initialize_worker)
            )
        future: Future[list[WorkerResult]] = Future()
        future.set_result([replace(processor, model_spec=None).process_scan(scan, stays_open=True) for scan in item])
        return future

    def _get_results(self, item: WorkItem, future: Future[list[WorkerResult]]) -> list[WorkerResult]:
        try:
            return future.result()
        except WorkerLostError as error:
            assert isinstance(item, Item)
            rejection = Rejection(Origin(item.key, item.source), error.cause)
            return [WorkerResult(record_builder.build_rejection_record(rejection, self.model_info))]

    def _build_volume_result(self, result: WorkerResult) -> VolumeResult:
        """Convert `result` to a `VolumeResult`, running the model first if the worker only preprocessed the scan."""
        record, prediction = (
            tasks.classify_prepared_scan(result.prepared_scan, self.runtime)
            if result.prepared_scan
            else (result.record, None)
        )
        assert record is not None
        return VolumeResult(record, prediction, result.hook_result)


def _select_executor(model: PathLike | Runtime | None, device: str | None, uses_cluster: bool) -> Executor:
    if not (model is None or isinstance(model, str | os.PathLike)):
        return InProcessExecutor(model)
    spec = ModelSpec(os.fspath(model or BUNDLED_MODEL), device)
    return WorkerExecutor(spec) if uses_cluster or spec.uses_onnx else InProcessExecutor(spec.load_runtime())
