"""The training loop of every script: seeded, distributed, mixed-precision and resumable."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, gather_object
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from ct_phase.errors import UsageError
from ct_phase.training.batching import Examples, MicroBatch, iter_micro_batches, load_micro_batches, plan_epoch_batches
from ct_phase.utils.atomic import replace_atomically
from ct_phase.utils.progress import iter_with_progress_log

CHECKPOINT_FILE = "checkpoint.pt"


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The hyperparameters and execution settings of a training run."""

    epochs: int
    batch_size: int  # per step, over all ranks and accumulation passes
    learning_rate: float
    warmup_epochs: float = 0.0
    cosine_decay: bool = False
    weight_decay: float = 0.0
    max_gradient_norm: float | None = None
    seed: int = 0
    # These affect how a run executes, not its result, so they may differ when it resumes.
    accumulation: int = field(default=1, compare=False)
    workers: int = field(default=0, compare=False)
    checkpoint_seconds: float = field(default=120.0, compare=False)

    def get_hyperparameters(self) -> dict[str, object]:
        """Return the fields that affect the trained weights, and therefore must match when a run resumes."""
        return {setting.name: getattr(self, setting.name) for setting in fields(self) if setting.compare}

    def compute_learning_rate(self, epoch: float) -> float:
        """Return the learning rate at the fractional `epoch`: linear warmup, then constant or cosine decay."""
        if epoch < self.warmup_epochs:
            return self.learning_rate * epoch / self.warmup_epochs
        progress = (epoch - self.warmup_epochs) / max(self.epochs - self.warmup_epochs, 1e-9)
        return self.learning_rate * ((1 + math.cos(math.pi * progress)) / 2 if self.cosine_decay else 1)


@dataclass
class _Progress:
    step: int = 0
    loss_sum: float = 0.0  # over the steps of the current epoch
    history: list[dict[str, float]] = field(default_factory=list)
    best_weights: dict[str, torch.Tensor] | None = None


def fit_model(
    model: Any,
    examples: Examples,
    schedule: Schedule,
    run_directory: Path,
    accelerator: Accelerator,
    validate: Callable[[Any], float] | None = None,
    identity: str = "",
) -> list[dict[str, float]]:
    """Train `model` in place, and return the losses of each epoch.

    `validate` returns the validation loss; if it is given, the model ends with the weights of its best epoch. A second
    call with the same `run_directory` resumes from the checkpoint. `identity` is a digest of the data and the model:
    resuming raises `UsageError` if it or a hyperparameter has changed.
    """
    run = _TrainingRun(model, schedule, run_directory, accelerator, identity)
    progress, steps_per_epoch = run.progress, math.ceil(len(examples) / schedule.batch_size)
    show_progress = accelerator.is_local_main_process
    with tqdm(
        desc=run_directory.name,
        total=steps_per_epoch * schedule.epochs,
        initial=progress.step,
        disable=None if show_progress else True,
    ) as bar:
        for epoch in range(len(progress.history), schedule.epochs):
            batches = plan_epoch_batches(examples, schedule.batch_size, np.random.default_rng([schedule.seed, epoch]))
            rank, rank_count = accelerator.process_index, accelerator.num_processes
            plan = [
                micro_batch
                for step in range(progress.step, (epoch + 1) * steps_per_epoch)
                for micro_batch in iter_micro_batches(
                    step, batches[step % steps_per_epoch], rank, rank_count, schedule.accumulation
                )
            ]
            losses = run.run_steps(examples, plan, steps_per_epoch)
            for loss in iter_with_progress_log(
                losses,
                f"{run_directory.parent.name}/{run_directory.name}",
                steps_per_epoch * schedule.epochs,
                progress.step,
            ):
                bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
                bar.update()
            run.finish_epoch(steps_per_epoch, validate)
    run.finish_training()
    return progress.history


class _TrainingRun:
    """The state of one `fit_model` call: optimizer, progress, checkpoint and TensorBoard writer."""

    def __init__(
        self, model: Any, schedule: Schedule, run_directory: Path, accelerator: Accelerator, identity: str
    ) -> None:
        self.model, self.schedule, self.accelerator = model, schedule, accelerator
        self.checkpoint_path = run_directory / CHECKPOINT_FILE
        self.signature = schedule.get_hyperparameters() | {"data and model": identity}
        trainable = [parameter for parameter in model.to(accelerator.device).parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trainable if p.ndim > 1], "weight_decay": schedule.weight_decay},
            {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.wrapped_model, self.optimizer = accelerator.prepare(model, torch.optim.AdamW(groups, fused=True))
        self.progress = self._load_checkpoint() if self.checkpoint_path.exists() else _Progress()
        self.last_save_time = time.monotonic()
        accelerator.wait_for_everyone()
        # `purge_step` discards the events that an interrupted run logged after its last checkpoint.
        self.summary_writer = (
            SummaryWriter(run_directory / "logs", purge_step=self.progress.step + 1)
            if accelerator.is_main_process
            else None
        )

    def run_steps(self, examples: Examples, plan: list[MicroBatch], steps_per_epoch: int) -> Iterator[float]:
        """Train on the micro-batches of `plan`, and yield the loss of each optimizer step."""
        accelerator, schedule = self.accelerator, self.schedule
        self.wrapped_model.train()
        step_loss = torch.zeros((), device=accelerator.device)
        for micro_batch, inputs in load_micro_batches(
            examples, plan, accelerator.device, schedule.workers, schedule.seed
        ):
            # Seeding every pass makes a resumed run identical to an uninterrupted one, without saving RNG state.
            (seed,) = np.random.SeedSequence(
                [schedule.seed, micro_batch.step, micro_batch.index_in_step]
            ).generate_state(1)
            torch.manual_seed(int(seed))
            with nullcontext() if micro_batch.ends_step else accelerator.no_sync(self.wrapped_model):
                loss = self.wrapped_model(**inputs).loss * micro_batch.weight
                accelerator.backward(loss * accelerator.num_processes)  # the ranks' gradients are averaged
            step_loss += loss.detach()
            if micro_batch.ends_step:
                yield self._finish_step(
                    step_loss, schedule.compute_learning_rate((micro_batch.step + 0.5) / steps_per_epoch)
                )
                step_loss.zero_()

    def _finish_step(self, step_loss: torch.Tensor, learning_rate: float) -> float:
        if self.schedule.max_gradient_norm:
            self.accelerator.clip_grad_norm_(self.wrapped_model.parameters(), self.schedule.max_gradient_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        loss = float(self.accelerator.reduce(step_loss, "sum"))
        if not math.isfinite(loss):
            raise UsageError(f"the loss is {loss} at step {self.progress.step}; try a lower --learning-rate")
        self.progress.step += 1
        self.progress.loss_sum += loss
        self._log_scalars({"step_loss": loss, "learning_rate": learning_rate})
        self._save_checkpoint_if_due()
        return loss

    def finish_epoch(self, steps_per_epoch: int, validate: Callable[[Any], float] | None) -> None:
        """Record the epoch's losses, and copy the weights if their validation loss is the lowest so far."""
        progress = self.progress
        # Every rank must validate with the batch-norm statistics that rank 0 saves.
        broadcast(list(self.model.buffers()))
        losses = {"train_loss": progress.loss_sum / steps_per_epoch}
        if validate is not None:
            losses["validation_loss"] = validate(self.model)
            if all(losses["validation_loss"] < previous["validation_loss"] for previous in progress.history):
                progress.best_weights = {k: v.to("cpu", copy=True) for k, v in self.model.state_dict().items()}
        self._log_scalars(losses)
        progress.history.append({"epoch": len(progress.history) + 1} | losses)
        progress.loss_sum = 0.0
        self._save_checkpoint_if_due()

    def finish_training(self) -> None:
        """Restore the best weights, save the final checkpoint, and detach the model from the accelerator."""
        if self.progress.best_weights is not None:
            self.model.load_state_dict(self.progress.best_weights)
            self.progress.best_weights = None
        self._save_checkpoint(optimizer_state=None)
        if self.summary_writer:
            self.summary_writer.close()
        self.accelerator.wait_for_everyone()
        self.accelerator.unwrap_model(self.wrapped_model, keep_fp32_wrapper=False).zero_grad()
        self.accelerator.free_memory()
        # If this flag stayed set, the model's next run would silently get neither autocast nor DDP.
        # Accelerate has no public API to clear it.
        vars(self.model).pop("_is_accelerate_prepared", None)
        self.model.eval()

    def _log_scalars(self, values: dict[str, float]) -> None:
        if self.summary_writer:
            for name, value in values.items():
                self.summary_writer.add_scalar(name, value, self.progress.step)

    def _save_checkpoint_if_due(self) -> None:
        if time.monotonic() - self.last_save_time >= self.schedule.checkpoint_seconds:
            self._save_checkpoint(self.optimizer.state_dict())

    def _save_checkpoint(self, optimizer_state: dict | None) -> None:
        if self.accelerator.is_main_process:
            scaler = self.accelerator.scaler
            state = {"signature": self.signature, "progress": vars(self.progress), "model": self.model.state_dict()}
            state |= {"optimizer": optimizer_state, "scaler": scaler and scaler.state_dict()}
            with replace_atomically(self.checkpoint_path) as temporary_path, temporary_path.open("wb") as file:
                torch.save(state, file)
        self.last_save_time = time.monotonic()

    def _load_checkpoint(self) -> _Progress:
        state = torch.load(self.checkpoint_path, map_location="cpu", weights_only=True)
        if changed_keys := [key for key, value in self.signature.items() if state["signature"].get(key) != value]:
            raise UsageError(
                f"{self.checkpoint_path.parent} contains a run with different {', '.join(changed_keys)}; "
                "choose another --output"
            )
        self.model.load_state_dict(state["model"])
        if state["optimizer"]:
            self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"] and self.accelerator.scaler:
            self.accelerator.scaler.load_state_dict(state["scaler"])
        return _Progress(**state["progress"])


@torch.no_grad()
def compute_outputs(
    model: Any,
    examples: Examples,
    select_output: Callable[[Any], torch.Tensor],
    schedule: Schedule,
    accelerator: Accelerator,
) -> np.ndarray:
    """Return `select_output(model(...))` for all `examples`, in order, on every rank.

    The batches do not depend on the number of ranks.
    """
    order = np.arange(len(examples)) if examples.lengths is None else np.argsort(examples.lengths, kind="stable")
    batch_size = max(schedule.batch_size // schedule.accumulation, 1)
    batches = np.split(order, range(batch_size, len(order), batch_size))
    plan = [
        MicroBatch(step, index_in_step=0, example_indices=batch.tolist(), weight=1.0, ends_step=True)
        for step, batch in enumerate(batches)
    ]
    rank_plan = plan[accelerator.process_index :: accelerator.num_processes]
    model.to(accelerator.device).eval()
    results: list[tuple[int, Any]] = []
    for micro_batch, inputs in load_micro_batches(examples, rank_plan, accelerator.device, schedule.workers, seed=0):
        with accelerator.autocast():
            # Convert to lists: small tensors that outlive their batch would fragment the heap.
            results += zip(micro_batch.example_indices, select_output(model(**inputs)).tolist(), strict=True)
    return np.array([values for _, values in sorted(gather_object(results))], np.float32)
