"""Computes records with their saliency and previews in one pass over an index."""

from collections.abc import Iterator
from typing import NamedTuple

from ct_phase.errors import UsageError, require_extra
from ct_phase.explain.previews import ScanPreview, create_scan_preview
from ct_phase.inference import record_builder
from ct_phase.inference.engine import Engine, VolumeResult
from ct_phase.records.record import Record
from ct_phase.runtimes.runtime import Runtime
from ct_phase.runtimes.torch_runtime import TorchRuntime
from ct_phase.sources.index import Index


class Explanation(NamedTuple):
    """The record of one volume, and the preview of its scan."""

    record: Record  # with the key `saliency`
    preview: ScanPreview | None  # None if the status is `skipped` or `error`


def iter_explanations(engine: Engine, index: Index) -> Iterator[Explanation]:
    """Classify the items of `index`, and yield an explanation for each volume."""
    check_explainable(engine.runtime)
    for results in engine.classify_items(index, total=len(index), scan_hook=create_scan_preview):
        yield from (Explanation(attach_saliency(result, engine.runtime), _get_preview(result)) for result in results)


def _get_preview(result: VolumeResult) -> ScanPreview | None:
    return (
        result.hook_result.attach_organ_masks(result.prediction)
        if result.hook_result and result.prediction
        else result.hook_result
    )


def check_explainable(runtime: Runtime) -> None:
    """Raise UsageError if the `explain` extra is missing, or the model of `runtime` has no slice embeddings."""
    require_extra("explain")
    if not (isinstance(runtime, TorchRuntime) and hasattr(runtime.model, "heads")):
        raise UsageError("saliency requires slice embeddings, which a 3D baseline does not have")


def attach_saliency(result: VolumeResult, runtime: Runtime) -> Record:
    """Return the record of `result` with the key `saliency`, which is None if the record has no label.

    If the computation fails, return a model failure record instead.
    """
    from ct_phase.explain.saliency import compute_saliency  # Captum is an optional dependency

    assert isinstance(runtime, TorchRuntime)
    record, label = result.record, result.record["label"]
    if not (result.prediction and label):
        record["saliency"] = None
        return record
    try:
        record["saliency"] = compute_saliency(runtime.model, result.prediction.scan, label)
    except Exception as error:  # for example, GPU memory suffices for inference but not for gradients
        record = record_builder.build_model_failure_record(
            result.prediction.scan, f"explaining it failed ({type(error).__name__})", runtime.info
        )
        record["saliency"] = None
    return record
