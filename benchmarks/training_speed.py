"""Benchmark of the paper's networks on random inputs: `python benchmarks/training_speed.py`. Needs 20 GB.

On a GPU everything runs at the paper's size. `SIZES` holds the reduced sizes that are used on a CPU.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from measuring import measure_seconds
from transformers import ViTMAEConfig, ViTMAEModel, pipeline

from ct_phase import CTMAEConfig, CTMAEEncoder, CTPhase3DConfig, CTPhase3DModel, CTPhaseBertConfig, CTPhaseModel
from ct_phase import CTPhaseBertForSequenceClassification as Head
from ct_phase.models.modeling_3d import ARCHITECTURES
from ct_phase.synthetic.phantom import BOTTOM_MM, TOP_MM, Phantom
from ct_phase.training.embedding import embed_slices
from ct_phase.training.examples import ScanExamples
from ct_phase.training.loop import Schedule, fit_model


class Sizes(NamedTuple):
    """The workload sizes of the benchmarks."""

    epoch_scans: int
    epoch_head: dict[str, Any]
    batches_3d: tuple[int, ...]  # in the order of ARCHITECTURES
    steps: int
    embedded_slices: int


HAS_GPU = torch.cuda.is_available()
# With attention dropout, a CPU materializes each attention matrix and a GPU does not, which would favor short batches.
ONE_LAYER_CONFIG = {"num_hidden_layers": 1, "attention_probs_dropout_prob": 0.0}
SIZES = Sizes(1188, {}, (4, 4, 2), 5, 330) if HAS_GPU else Sizes(320, ONE_LAYER_CONFIG, (1, 1, 1), 1, 4)
HEAD_BATCH_SIZE, MEAN_SLICE_COUNT, VOLUME_SIZE = 20, 330, 240


def sample_vindr_lengths(scan_count: int) -> np.ndarray:
    """Return `scan_count` slice counts from 50 to 1,500 with a mean of about 330, as in VinDr."""
    return np.random.default_rng(0).lognormal(np.log(262), 0.7, scan_count).clip(50, 1500).astype(int)


def build_random_examples(input_name: str, lengths: np.ndarray, shape: tuple[int, ...]) -> ScanExamples:
    """Return one random scan per entry of `lengths`, with slices of `shape`, for the model input `input_name`."""
    values = np.random.default_rng(0).random((lengths.max(), *shape), np.float32).astype(np.float16)
    rows = np.arange(len(lengths))
    return ScanExamples(input_name, lambda row: values[: lengths[row]], rows, rows % 4, lengths)


def measure_epoch_seconds(model: Any, examples: ScanExamples, batch_size: int, precision: str) -> float:
    """Time the second epoch of `fit_model`, which excludes startup and checkpointing."""
    epoch_end_times = []

    def record_epoch_end(model: Any) -> float:
        epoch_end_times.append(time.perf_counter())
        return 0.0

    with tempfile.TemporaryDirectory() as run_directory:
        schedule = Schedule(epochs=2, batch_size=batch_size, learning_rate=1e-5, checkpoint_seconds=float("inf"))
        fit_model(
            model, examples, schedule, Path(run_directory), Accelerator(mixed_precision=precision), record_epoch_end
        )
    return epoch_end_times[1] - epoch_end_times[0]


def benchmark_batching(precision: str) -> str:
    """Report the head's epoch time with batches grouped by length and with random padded batches."""
    config, lengths = CTPhaseBertConfig(**SIZES.epoch_head), sample_vindr_lengths(SIZES.epoch_scans)
    examples = build_random_examples("inputs_embeds", lengths, (config.embedding_size,))
    bucketed_s, padded_s = (
        measure_epoch_seconds(Head(config), variant, HEAD_BATCH_SIZE, precision)
        for variant in (examples, replace(examples, lengths=None))
    )
    return (
        f"an epoch of {len(lengths)} scans, {lengths.min()}-{lengths.max()} slices, mean {lengths.mean():.0f}: "
        f"{bucketed_s:.1f} s batched on length, "
        f"{padded_s:.1f} s padded to a random batch's longest: {padded_s / bucketed_s:.1f}x"
    )


def benchmark_network(name: str, precision: str) -> str:
    """Report the training time per scan and the peak memory of `name`: "head" or one of `ARCHITECTURES`."""
    if name == "head":
        batch_size, model = HEAD_BATCH_SIZE, Head(CTPhaseBertConfig())
        examples = build_random_examples(
            "inputs_embeds", np.full(batch_size * SIZES.steps, MEAN_SLICE_COUNT), (model.config.embedding_size,)
        )
    else:
        batch_size, model = (
            SIZES.batches_3d[ARCHITECTURES.index(name)],
            CTPhase3DModel(CTPhase3DConfig(architecture=name)),
        )
        examples = build_random_examples(
            "pixel_values", np.full(batch_size * SIZES.steps, VOLUME_SIZE), (1, VOLUME_SIZE, VOLUME_SIZE)
        )
    seconds_per_scan = measure_epoch_seconds(model, examples, batch_size, precision) / len(examples)
    peak_bytes = (
        torch.cuda.max_memory_allocated() if HAS_GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
    return f"{seconds_per_scan:.3g} s per scan, and {peak_bytes / 1e9:.1f} GB at batch {batch_size}"


@torch.no_grad()
def benchmark_embedding(precision: str) -> str:
    """Report the slices per second of `CTMAEEncoder` and of the stock float32 ViTMAE."""
    device, slices = "cuda" if HAS_GPU else "cpu", torch.rand(SIZES.embedded_slices, 1, 512, 512).half()
    encoder = CTMAEEncoder(CTMAEConfig()).to(device, torch.bfloat16 if precision == "bf16" else torch.float32).eval()
    large_config = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
    stock_encoder = (
        ViTMAEModel(ViTMAEConfig(image_size=512, num_channels=1, mask_ratio=0.0, **large_config)).to(device).eval()
    )

    def embed_with_stock_encoder() -> None:
        torch.cat([stock_encoder(batch.to(device).float()).last_hidden_state[:, 0] for batch in slices.split(64)]).cpu()

    encoder_rate, stock_rate = (
        len(slices) / measure_seconds(function)
        for function in (lambda: embed_slices(encoder, slices), embed_with_stock_encoder)
    )
    return f"{encoder_rate:.3g} slices/s, and stock fp32 ViTMAE {stock_rate:.3g}: {encoder_rate / stock_rate:.1f}x"


def benchmark_prediction(precision: str) -> str:
    """Report the pipeline's time for one phantom volume with the paper's model."""
    embedded_in = "bfloat16" if precision == "bf16" else None
    model = CTPhaseModel.from_parts(CTMAEEncoder(CTMAEConfig()), [Head(CTPhaseBertConfig())], embedded_in=embedded_in)
    classify = pipeline("ct-phase", model=model)
    hu = Phantom().render_volume("venous", np.linspace(BOTTOM_MM, TOP_MM, max(SIZES.embedded_slices, 5)), 512)
    duration_s = measure_seconds(lambda: classify(hu, spacing=(10, 0.75, 0.75)))
    return f"{duration_s:.2f} s for {len(hu)} slices through the pipeline"


if __name__ == "__main__":
    benchmarks = {"batching": benchmark_batching, "embedding": benchmark_embedding, "predicting": benchmark_prediction}
    names = ["head", *ARCHITECTURES, *benchmarks]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=names)
    parser.add_argument("--mixed-precision", choices=("bf16", "no"), default="bf16")
    options = parser.parse_args()
    if name := options.only:
        precision = options.mixed_precision
        print(f"{name}: {benchmarks[name](precision) if name in benchmarks else benchmark_network(name, precision)}")
    else:
        print(torch.cuda.get_device_name() if HAS_GPU else f"CPU, {torch.get_num_threads()} threads", flush=True)
        for name in names:  # one process per benchmark, to measure its peak memory separately
            subprocess.run([sys.executable, *sys.argv, "--only", name], check=True)
