"""`ct-phase finetune`: reads the corrected scans, cross-validates, fits on all of them, and writes the model."""

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from ct_phase.errors import UsageError
from ct_phase.evaluation.schema import Outcome, write_metrics
from ct_phase.finetuning.comparison import ModelComparison
from ct_phase.finetuning.examples import generate_phantom_inputs, iter_prepared_scans, select_rehearsal_records
from ct_phase.finetuning.last_layers import HeadFeatures, LastLayers, compute_adjusted_logits, fit_weight_delta
from ct_phase.hub.cards import write_card
from ct_phase.inference import record_builder
from ct_phase.inference.prediction import ScanPrediction, predict_scan
from ct_phase.records.matching import VolumeMatcher
from ct_phase.records.record import OK, REVIEW, Record
from ct_phase.results.correction_migration import migrate_corrections
from ct_phase.results.corrections import Corrections
from ct_phase.results.reader import read_results
from ct_phase.runtimes import onnx_runtime
from ct_phase.runtimes.runtime import ModelInfo
from ct_phase.runtimes.selection import BUNDLED_MODEL
from ct_phase.runtimes.torch_runtime import load_model
from ct_phase.utils.atomic import replace_atomically
from ct_phase.utils.progress import create_progress_bar

logger = logging.getLogger(__name__)

MIN_SCANS, MIN_PATIENTS, MAX_FOLDS = 10, 3, 10
NAME_SUFFIX = "-tuned"


class TrainingExample(NamedTuple):
    """One corrected or rehearsal scan, with the base model's prediction and features."""

    phase: str | None  # the corrected phase, or None for a rehearsal scan
    patient_key: str
    prediction: ScanPrediction  # with the pixel data removed
    head_features: HeadFeatures


def finetune_model(
    results_path: Path,
    corrections_path: Path,
    output_directory: Path,
    base_directory: Path | None = None,
    show_progress: bool = False,
) -> ModelComparison:
    """Fine-tune the model in `base_directory` (default: the bundled model) and write it to `output_directory`.

    `results_path` is an output file of `predict`, and `corrections_path` is its corrections file. Returns the
    cross-validated comparison with the base model. Raises `UsageError` if `output_directory` is not empty, the base
    model is unsupported, or the corrections cover fewer than `MIN_SCANS` scans or `MIN_PATIENTS` patients.
    """
    if output_directory.exists() and (output_directory.is_file() or any(output_directory.iterdir())):
        raise UsageError(f"--output must be a new or empty directory; got {output_directory}")
    base_directory = base_directory or BUNDLED_MODEL
    model = load_model(base_directory, "cpu").float()
    if not (
        onnx_runtime.has_current_onnx_model(base_directory) and (model.config.head_config or {}).get("reads_organs")
    ):
        raise UsageError(
            f"--model must be the bundled model or an output of finetune or build_bundled.py; got {base_directory}"
        )
    runtime, layers = onnx_runtime.OnnxRuntime(base_directory), LastLayers(model)
    info = runtime.info

    records = read_results(results_path)
    migrate_corrections(corrections_file := Corrections(corrections_path), records)
    matched_corrections = corrections_file.match_volumes(VolumeMatcher(records))
    if matched_corrections.unmatched_rows:
        logger.warning("%s", matched_corrections.describe_unmatched_rows())
    corrected_records = [
        record
        for record in records
        if matched_corrections.by_id.get(record["id"]) in info.labels and record["status"] in (OK, REVIEW)
    ]
    _require_min_count(len(corrected_records), MIN_SCANS, "scans with a phase")
    selected_records = [*corrected_records, *select_rehearsal_records(records, matched_corrections)]
    examples = []
    with create_progress_bar("Reading", "scans", len(selected_records), show_progress) as bar:
        for record, scan in iter_prepared_scans(selected_records, info.preprocessing):
            prediction = predict_scan(scan, runtime)
            head_features = layers.extract_features(torch.from_numpy(prediction.scan.compute_pixel_values()))
            prediction = replace(prediction, scan=replace(prediction.scan, images=[], additional_slices={}))
            examples.append(
                TrainingExample(
                    matched_corrections.by_id.get(record["id"]),
                    _get_patient_key(record, prediction),
                    prediction,
                    head_features,
                )
            )
            bar.update()
    phantoms = [
        layers.extract_features(torch.from_numpy(pixels)) for pixels in generate_phantom_inputs(info.preprocessing)
    ]

    comparison = _cross_validate(examples, phantoms, info)
    layers.apply_weight_delta(_fit_examples(examples, phantoms, info))
    _write_model(model, base_directory, output_directory, comparison)
    return comparison


def _get_patient_key(record: Record, prediction: ScanPrediction) -> str:
    """Return the key derived from PatientID. Volume files have none, so they are grouped by study (directory)."""
    return prediction.scan.origin.patient_key or record["study"]


def _require_min_count(count: int, minimum: int, description: str) -> None:
    if count < minimum:
        raise UsageError(f"--corrections must cover at least {minimum} {description} for fine-tuning; got {count}")


def _fit_examples(
    examples: Sequence[TrainingExample], phantoms: Sequence[HeadFeatures], info: ModelInfo
) -> torch.Tensor:
    """Return the weight delta fitted to the corrected `examples`, with the others and `phantoms` as rehearsal data."""
    corrected = {index: example.phase for index, example in enumerate(examples) if example.phase}
    rehearsed = [example.head_features for example in examples if example.phase is None]
    phase_indices = [info.labels.index(phase) for phase in corrected.values()]
    return fit_weight_delta(
        [examples[index].head_features for index in corrected], phase_indices, [*phantoms, *rehearsed]
    )


def _cross_validate(
    examples: Sequence[TrainingExample], phantoms: Sequence[HeadFeatures], info: ModelInfo
) -> ModelComparison:
    """Compare the base model with fine-tuned models on the corrected `examples`, in folds grouped by patient."""
    corrected = [example for example in examples if example.phase]
    _require_min_count(len(corrected), MIN_SCANS, "scans that can be read")
    patients = sorted({example.patient_key for example in corrected})
    _require_min_count(len(patients), MIN_PATIENTS, "patients (for volume files, each directory counts as one patient)")
    fold_count = min(len(patients), MAX_FOLDS)
    base_outcomes, finetuned_outcomes = [], []
    for fold_index in range(fold_count):
        held_out = set(patients[fold_index::fold_count])
        weight_delta = _fit_examples(
            [example for example in examples if example.patient_key not in held_out], phantoms, info
        )
        for example in corrected:
            if example.patient_key in held_out:
                base_outcomes.append(_compute_outcome(example, example.head_features.logits, info))
                finetuned_outcomes.append(
                    _compute_outcome(example, compute_adjusted_logits(example.head_features, weight_delta), info)
                )
    return ModelComparison(base_outcomes, finetuned_outcomes, len(patients), fold_count)


def _compute_outcome(example: TrainingExample, logits: torch.Tensor, info: ModelInfo) -> Outcome:
    """Return the outcome that `predict` would give for `logits`, including the organ-based phase check."""
    scores = dict(zip(info.labels, logits.softmax(0).tolist(), strict=True))
    record = record_builder.build_prediction_record(replace(example.prediction, scores=scores), info)
    return Outcome(example.phase or "", record["label"], is_accepted=record["status"] == OK)


def _write_model(model: Any, base_directory: Path, output_directory: Path, comparison: ModelComparison) -> None:
    """Write the fine-tuned model. The ONNX file contains no weights, so that of the base model is reused."""
    model.config.name = model.config.name.removesuffix(NAME_SUFFIX) + NAME_SUFFIX
    with replace_atomically(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        for name in (onnx_runtime.ONNX_MODEL_FILE, onnx_runtime.DESCRIPTION_FILE, "preprocessor_config.json"):
            shutil.copyfile(base_directory / name, temporary_directory / name)
        config = json.loads((base_directory / onnx_runtime.CONFIG_FILE).read_bytes()) | {"name": model.config.name}
        (temporary_directory / onnx_runtime.CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
        weights = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
        save_file(weights, temporary_directory / onnx_runtime.WEIGHTS_FILE, metadata={"format": "pt"})
        shutil.copymode(temporary_directory / onnx_runtime.CONFIG_FILE, temporary_directory / onnx_runtime.WEIGHTS_FILE)
        write_metrics(comparison.compute_metrics(), temporary_directory)
        write_card(model, temporary_directory, comparison.compute_metrics())
