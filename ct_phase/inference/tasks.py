"""Tasks that workers run on one item. The readers are imported lazily, so that the parent process stays small."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ct_phase.errors import UsageError, convert_error_to_finding, print_debug_traceback
from ct_phase.inference import record_builder
from ct_phase.inference.prediction import NonFiniteOutputError, ScanPrediction, predict_scan
from ct_phase.inference.preparation import PreparedScan, prepare_scan
from ct_phase.models.preprocessing import Preprocessing
from ct_phase.records.record import Record
from ct_phase.runtimes.runtime import ModelInfo, Runtime
from ct_phase.runtimes.selection import ModelSpec
from ct_phase.scans.scan import Origin, Rejection, Scan
from ct_phase.sources.entries import BatchEntries, FileBatch, Item
from ct_phase.sources.registry import open_item

# Computes an additional result, such as preview images, from a scan while it is open. It must be picklable.
ScanHook = Callable[[Scan, Preprocessing], Any]


@dataclass(frozen=True)
class WorkerResult:
    """A worker's result for one volume: either a `record`, or a `prepared_scan` that is not yet classified."""

    record: Record | None
    prepared_scan: PreparedScan | None = None  # None if the worker runs the model itself
    hook_result: Any = None  # the return value of the `ScanHook`


@dataclass(frozen=True)
class ItemProcessor:
    """The processing that a worker applies to each item."""

    model_info: ModelInfo
    model_spec: ModelSpec | None  # None if the caller runs the model
    scan_hook: ScanHook | None = None

    def initialize_worker(self) -> None:
        """Import the readers and load the model. Raises UsageError if the model differs from `model_info`."""
        import_readers()
        if self.model_spec and _load_cached_runtime(self.model_spec).info != self.model_info:
            raise UsageError(f"the model {self.model_spec.name} was changed during the run")

    def process_item(self, item: Item) -> list[WorkerResult]:
        return [self.process_scan(scan, stays_open=self.model_spec is not None) for scan in open_item(item)]

    def process_scan(self, scan: Scan | Rejection, stays_open: bool) -> WorkerResult:
        """Prepare `scan`, call `scan_hook`, and classify it if `model_spec` is set. See `prepare_scan`."""
        prepared = prepare_scan(scan, self.model_info.preprocessing, stays_open)
        if isinstance(prepared, Rejection):
            return WorkerResult(record_builder.build_rejection_record(prepared, self.model_info))
        try:
            hook_result = (
                self.scan_hook(scan, self.model_info.preprocessing)
                if self.scan_hook and isinstance(scan, Scan)
                else None
            )
        except Exception as error:
            rejection = Rejection(scan.origin, convert_error_to_finding(error), prepared.extent)
            return WorkerResult(record_builder.build_rejection_record(rejection, self.model_info))
        if self.model_spec:
            record, _ = classify_prepared_scan(prepared, _load_cached_runtime(self.model_spec))
            return WorkerResult(record, hook_result=hook_result)
        return WorkerResult(None, prepared, hook_result)


def classify_prepared_scan(scan: PreparedScan, runtime: Runtime) -> tuple[Record, ScanPrediction | None]:
    """Return the record and the prediction for `scan`; an `error` record and None if the model fails."""
    try:
        prediction = predict_scan(scan, runtime)
    except NonFiniteOutputError:
        return record_builder.build_model_failure_record(scan, "the model's output is not a number", runtime.info), None
    except Exception as error:
        print_debug_traceback(error)
        return record_builder.build_model_failure_record(
            scan, f"the model failed on it ({type(error).__name__})", runtime.info
        ), None
    return record_builder.build_prediction_record(prediction, runtime.info), prediction


@lru_cache(maxsize=2)  # two runs may share a cluster
def _load_cached_runtime(model: ModelSpec) -> Runtime:
    return model.load_runtime()


def load_model_info(model: ModelSpec) -> ModelInfo:
    return _load_cached_runtime(model).info


def read_pixel_values(scan: Scan, preprocessing: Preprocessing) -> np.ndarray:
    """Return all slices of `scan` that an embedding table uses, as float16. This is a `ScanHook`."""
    return preprocessing.read(scan, np.float16)


def import_readers() -> None:
    import ct_phase.formats.dicom.series
    import ct_phase.sources.discovery  # noqa: F401


def read_batch_headers(batch: FileBatch) -> BatchEntries:
    from ct_phase.sources.detection import read_batch_entries

    return read_batch_entries(batch)


def read_item_origins(item: Item) -> list[Origin]:
    return [scan.origin for scan in open_item(item)]
