"""Train each network type twice in bf16, and print the output dtype of its last linear layer."""

import sys
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from tiny_models import build_head, build_mae_config

from ct_phase import CTMAEForPreTraining, CTPhase3DConfig, CTPhase3DModel
from ct_phase.data.slices import PretrainingSlices
from ct_phase.training.examples import ScanExamples
from ct_phase.training.loop import Schedule, fit_model
from ct_phase.training.pretraining import SliceExamples

row_indices = np.arange(2)


def build_scan_examples(input_name, *shape):
    return ScanExamples(input_name, lambda row: np.full(shape, row, np.float16), row_indices, row_indices)


slice_examples = SliceExamples(
    PretrainingSlices(["a", "b"], lambda row: np.zeros((32, 32), np.float32), file_versions_digest=""),
    row_indices,
    build_mae_config(),
    is_training=True,
)
cases = [
    (build_head(), build_scan_examples("inputs_embeds", 3, 16)),
    (
        CTPhase3DModel(CTPhase3DConfig(preprocessing=CTPhase3DConfig.build_cube_preprocessing(8, 48))),
        build_scan_examples("pixel_values", 5, 1, 8, 8),
    ),
    (CTMAEForPreTraining(build_mae_config()), slice_examples),
]
accelerator = Accelerator(cpu=True, mixed_precision="bf16")
for case_index, (model, examples) in enumerate(cases):
    last_layer = [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1]
    last_layer.register_forward_hook(lambda module, inputs, output: print(output.dtype))
    for run_name in "ab":
        fit_model(
            model,
            examples,
            Schedule(epochs=1, batch_size=2, learning_rate=1e-3),
            Path(sys.argv[1], f"{case_index}{run_name}"),
            accelerator,
        )
