"""Resumable training jobs: one model per fold and a final model, each in a separate directory."""

from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
from accelerate import Accelerator

from ct_phase.errors import UsageError
from ct_phase.models.modeling_organs import CTOrganEncoder
from ct_phase.models.modeling_phase import CTPhaseModel
from ct_phase.recipe.build import (
    ENCODER_STAGES,
    FIRST_PASS_SLICE_COUNT,
    HEAD_SCAN_COUNT,
    MODEL_NAME,
    ORGAN_STAGE,
    Recipe,
    build_training_dataset,
    create_imagenet_encoder,
    train_encoder,
)
from ct_phase.recipe.corpus import Corpus
from ct_phase.recipe.fold_evaluation import FoldResults, evaluate_fold
from ct_phase.recipe.head import generate_embedded_scans, train_head
from ct_phase.recipe.pseudo_labels import map_tissues
from ct_phase.recipe.slice_dataset import SliceDataset
from ct_phase.runtimes.export import convert_weights_to_half
from ct_phase.runtimes.torch_runtime import load_model
from ct_phase.utils.atomic import replace_atomically
from ct_phase.utils.hashing import compute_digest
from ct_phase.utils.progress import add_progress_log_file
from ct_phase.workers.local import count_available_cores

LOG_FILE = "progress.log"


class TrainingResult(NamedTuple):
    """The directory of a trained model and, for a fold, its evaluation results."""

    model_directory: Path
    fold_results: FoldResults | None


@dataclass(frozen=True)
class TrainingJob:
    """One model to train. It loads its data lazily, so that it can be sent to another process."""

    name: str
    excluded_patients: Sequence[str]
    corpus: Corpus
    recipe: Recipe
    initial_model: Path | None  # a model to fine-tune
    work_directory: Path
    is_fold: bool = True  # if true, the model is evaluated on `excluded_patients`

    @cached_property
    def output_directory(self) -> Path:
        digest = compute_digest(
            self.recipe,
            self.excluded_patients,
            self._real_dataset.compute_fingerprint(),
            self._initial_encoder.fingerprint(),
        )
        return self.work_directory / f"{self.name}-{digest}"

    @cached_property
    def dataset(self) -> SliceDataset:
        return build_training_dataset(self._real_dataset, self.excluded_patients, self.recipe)

    def ensure_trained_model(self, accelerator: Accelerator) -> Path:
        """Train the model unless it is already saved, and return its directory.

        The model is uncalibrated and has a `review_threshold` of 0, so it never reports low confidence.
        """
        if not (model_directory := self.output_directory / "model").exists():
            encoder = self.ensure_trained_encoder(accelerator).to(memory_format=torch.channels_last)
            encoder.config.preprocessing |= {"first_look": FIRST_PASS_SLICE_COUNT}
            map_tissues(self.dataset, encoder)
            scans = generate_embedded_scans(
                self.dataset, encoder, self.recipe.scale_count(HEAD_SCAN_COUNT, minimum=32), self.recipe.seed
            )
            head = train_head(scans, encoder, self.recipe.seed, self.output_directory / "head", accelerator)
            model = CTPhaseModel.from_parts(encoder, [head], name=MODEL_NAME, review_threshold=0.0)
            _save_in_half_precision(model, model_directory)
        return model_directory

    def ensure_trained_encoder(self, accelerator: Accelerator) -> CTOrganEncoder:
        """Train the encoder unless it is already saved, and load it onto `accelerator.device`."""
        if not (encoder_directory := self.output_directory / "encoder").exists():
            stages = ENCODER_STAGES if self.initial_model else (ORGAN_STAGE, *ENCODER_STAGES)
            encoder = train_encoder(
                self.dataset, self._initial_encoder, stages, self.recipe, self.output_directory, accelerator
            )
            _save_in_half_precision(encoder, encoder_directory)
        return load_model(encoder_directory, accelerator.device)

    @cached_property
    def _real_dataset(self) -> SliceDataset:
        return self.corpus.load_slice_dataset(self.work_directory)

    @cached_property
    def _initial_encoder(self) -> CTOrganEncoder:
        if self.initial_model is None:
            return create_imagenet_encoder(self.recipe.seed)
        encoder = getattr(load_model(self.initial_model, "cpu"), "encoder", None)
        if not isinstance(encoder, CTOrganEncoder):
            raise UsageError(
                f"--start {self.initial_model} has no organ encoder; this recipe requires a model with a CTOrganEncoder"
            )
        return encoder


def _save_in_half_precision(model: CTOrganEncoder | CTPhaseModel, output_directory: Path) -> None:
    """Round the weights of `model` to half precision and save it, so that evaluation uses the released values."""
    model.load_state_dict(convert_weights_to_half(model))
    with replace_atomically(output_directory) as temporary_path:
        model.save_pretrained(temporary_path)


def run_jobs(jobs: Sequence[TrainingJob], process_count: int, precision: str) -> list[TrainingResult]:
    """Run `jobs` in `process_count` processes and return their results in order.

    Small networks train faster in parallel than sequentially on all cores. `precision` is Accelerate's
    `mixed_precision` setting.
    """
    add_progress_log_file(jobs[0].work_directory / LOG_FILE)
    jobs[0].corpus.load_slice_dataset(jobs[0].work_directory)  # fill the cache once for all processes
    run_job = partial(_run_job, precision=precision)
    if process_count == 1:
        return [run_job(replace(job)) for job in jobs]  # copy each job, so that its cached slices are freed
    initializer = partial(
        _initialize_process, jobs[0].work_directory, thread_count=max(count_available_cores() // process_count, 1)
    )
    with ProcessPoolExecutor(process_count, get_context("spawn"), initializer) as pool:
        return list(pool.map(run_job, jobs))


def _initialize_process(work_directory: Path, thread_count: int) -> None:
    torch.set_num_threads(thread_count)
    add_progress_log_file(work_directory / LOG_FILE)


def _run_job(job: TrainingJob, precision: str) -> TrainingResult:
    model_directory = job.ensure_trained_model(Accelerator(mixed_precision=precision))
    return TrainingResult(
        model_directory, evaluate_fold(job.corpus, job.excluded_patients, model_directory) if job.is_fold else None
    )
