"""The transformers pipeline that `pipeline("ct-phase")` returns."""

import os
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Pipeline

from ct_phase.errors import UsageError
from ct_phase.explain.explanations import attach_saliency, check_explainable
from ct_phase.hub.onnx_resolver import OnnxModelResolver
from ct_phase.inference.engine import Engine, VolumeResult
from ct_phase.inference.inputs import classify_inputs
from ct_phase.inference.tasks import read_pixel_values
from ct_phase.models.preprocessing import Preprocessing
from ct_phase.records.record import Record
from ct_phase.runtimes.torch_runtime import TorchRuntime
from ct_phase.scans.scan import Rejection, Scan
from ct_phase.sources.in_memory import is_dicom_list
from ct_phase.workers.local import count_available_cores

TASK_NAME = "ct-phase"
MAX_DEFAULT_WORKERS = 8
OPTION_NAMES = ("spacing", "top_k", "explain", "embeddings")


class CTPhasePipeline(Pipeline):
    """A pipeline that predicts the contrast phase of every volume in an input.

    It returns a list of records for one input, a list of such lists for several inputs, and an iterator of such lists
    for an iterator. Files are read in `num_workers` worker processes, which keeps the model busy and isolates decoder
    crashes.
    """

    _load_processor = _load_image_processor = _load_feature_extractor = _load_tokenizer = False
    _load_video_processor = False

    def __init__(self, *args: Any, num_workers: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._runtime = TorchRuntime(self.model)
        if self.image_processor is not None:
            preprocessing = Preprocessing(**self.image_processor.preprocessing)
            self._runtime.info = replace(self._runtime.info, preprocessing=preprocessing)
        self._worker_count = num_workers
        self._options = {name: kwargs[name] for name in OPTION_NAMES if name in kwargs}
        self._check_options(self._options)
        self._engines: dict[tuple[int, Path | None, int], Engine] = {}
        self._onnx_resolver = OnnxModelResolver(self.model)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without engines, so that it is picklable and its `datasets` hash is unchanged by use."""
        return vars(self) | {"_engines": {}, "_onnx_resolver": OnnxModelResolver(self.model)}

    def __call__(
        self, inputs: Any, *, num_workers: int | None = None, batch_size: int | None = None, **options: Any
    ) -> Any:
        """Classify `inputs` and return their records.

        `spacing` is the voxel size of array inputs. `top_k` limits `scores` to that many entries, highest first.
        `explain=True` adds `saliency` to each record, and `embeddings=True` adds the slice `embeddings`. `batch_size`
        is accepted but ignored, because the slices of a scan already form a batch.
        """
        self._sanitize_parameters(**options)
        self._check_options(options := self._options | options)
        if hasattr(inputs, "column_names") and isinstance(inputs, Iterable):
            inputs = _get_path_column(inputs)
        if _is_single_input(inputs):
            return self._forward(inputs, num_workers, **options)
        results = self._iter_records_by_input(inputs, num_workers, **options)
        return list(results) if isinstance(inputs, Sized) else results

    def get_engine(self, workers: int | None = None, requires_torch: bool = True) -> Engine:
        """Return the engine that runs this pipeline's model. It is closed when the pipeline is garbage collected.

        Unless `requires_torch` is true, as it must be for gradients, the workers run the equivalent ONNX model if there
        is one.
        """
        workers = workers or self._worker_count or min(count_available_cores(), MAX_DEFAULT_WORKERS)
        onnx_directory = None if requires_torch else self._onnx_resolver.find_model_directory(self._runtime.info)
        if (key := (workers, onnx_directory, os.getpid())) not in self._engines:  # threads do not survive a fork
            self._engines[key] = Engine(onnx_directory or self._runtime, workers=workers, progress=True)
            weakref.finalize(self, self._engines[key].close)
        return self._engines[key]

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        """Save only the model to `save_directory`."""
        # The base class method writes `custom_pipelines`, which would require every user to pass trust_remote_code.
        self.model.save_pretrained(save_directory, **kwargs)

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> Any:
        """Upload only the model to `repo_id`."""
        return self.model.push_to_hub(repo_id, **kwargs)

    # transformers requires separate preprocess, forward and postprocess steps. The engine runs all three in `_forward`.

    def _sanitize_parameters(self, **options: Any) -> tuple[dict, dict, dict]:
        if unknown_options := options.keys() - set(OPTION_NAMES):
            raise TypeError(f"the ct-phase pipeline takes {', '.join(OPTION_NAMES)}; got {sorted(unknown_options)}")
        return {}, options, {}

    def preprocess(self, input_: Any) -> Any:
        return input_

    def _forward(self, input_: Any, workers: int | None = None, **options: Any) -> list[Record]:
        (records,) = self._iter_records_by_input([input_], workers, **options)
        return records

    def postprocess(self, records: list[Record]) -> list[Record]:
        return records

    def _check_options(self, options: Mapping[str, Any]) -> None:
        if options.get("explain"):
            check_explainable(self._runtime)
        if options.get("embeddings") and not hasattr(self.model, "embed"):
            raise UsageError("embeddings=True is not supported: a 3D baseline has no slice embeddings")
        if (top_k := options.get("top_k")) is not None and not (isinstance(top_k, int | np.integer) and top_k >= 1):
            raise UsageError(f"top_k must be an integer of at least 1, or None; got {top_k!r}")

    def _iter_records_by_input(
        self,
        inputs: Iterable[Any],
        workers: int | None,
        spacing: Sequence[float] | None = None,
        top_k: int | None = None,
        explain: bool = False,
        embeddings: bool = False,
    ) -> Iterator[list[Record]]:
        def build_record(result: VolumeResult) -> Record:
            record = attach_saliency(result, self._runtime) if explain else result.record
            if top_k and (scores := record["scores"]):
                record["scores"] = dict(Counter(scores).most_common(top_k))
            if embeddings:
                record["embeddings"] = (
                    None if result.hook_result is None else self._compute_embeddings(result.hook_result)
                )
            return record

        engine = self.get_engine(workers, requires_torch=explain or embeddings)
        for results in classify_inputs(engine, inputs, spacing, scan_hook=read_pixel_values if embeddings else None):
            yield list(map(build_record, results))

    @torch.no_grad()
    def _compute_embeddings(self, pixel_values: np.ndarray) -> np.ndarray:
        return self.model.embed(torch.from_numpy(pixel_values).to(self.model.device)).float().cpu().numpy()


def _is_single_input(value: Any) -> bool:
    if isinstance(value, str | bytes | os.PathLike | Mapping | Scan | Rejection) or hasattr(value, "affine"):
        return True
    if is_dicom_list(value) or is_dicom_list([value]):
        return True
    if hasattr(value, "ndim"):
        return value.ndim != 1  # a 1D array is a sequence of paths
    return not (isinstance(value, Iterable) or hasattr(value, "__getitem__"))


def _get_path_column(dataset: Any) -> Any:
    """Return the "path" column of `dataset`, or its only column."""
    column_names = dataset.column_names or ["path"]
    if "path" not in column_names and len(column_names) > 1:
        raise UsageError(f'pass one column of the dataset, or add a column "path"; its columns are {column_names}')
    return dataset["path" if "path" in column_names else column_names[0]]
