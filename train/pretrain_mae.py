"""Pretrain a CTMAEEncoder as a masked autoencoder."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ct_phase import CTMAEConfig, CTMAEEncoder, CTMAEForPreTraining
from ct_phase.cli import parse_positive_int
from ct_phase.data.slices import open_slices
from ct_phase.errors import UsageError
from ct_phase.training.loop import Schedule
from ct_phase.training.pretraining import pretrain_encoder
from ct_phase.training.scripts import add_schedule_arguments, apply_schedule_overrides, create_script_parser, run_script
from ct_phase.utils.csv_tables import read_rows

if TYPE_CHECKING:
    from accelerate import Accelerator

PRESETS = {
    "paper": Schedule(epochs=400, batch_size=128, learning_rate=5e-3, warmup_epochs=40, cosine_decay=True, workers=8),
    "small": Schedule(
        epochs=250,
        batch_size=16,
        learning_rate=1e-3,
        warmup_epochs=5,
        cosine_decay=True,
        weight_decay=0.05,
        max_gradient_norm=1.0,
    ),
}


def main(options: Namespace, accelerator: "Accelerator") -> None:
    schedule = apply_schedule_overrides(PRESETS[options.preset], options)
    config = CTMAEConfig.from_preset(options.preset)
    size = options.size or config.get_preprocessing().size
    config.preprocessing = replace(config.get_preprocessing(), size=size).to_dict()
    config.patch_size = options.patch_size or config.patch_size
    torch.manual_seed(schedule.seed)
    initial_encoder = options.start and CTMAEEncoder.from_checkpoint(options.start, preprocessing=config.preprocessing)
    model = CTMAEForPreTraining(initial_encoder.config if initial_encoder else config)
    if initial_encoder:
        model.vit.load_state_dict(initial_encoder.vit.state_dict())
    if size % model.config.patch_size:
        raise UsageError(f"--size must be a multiple of the patch size, {model.config.patch_size}; got {size}")

    excluded_patients = {cells["patient"] for table in options.exclude for _, cells in read_rows(table, ("patient",))}
    with accelerator.main_process_first():
        slices = open_slices(
            Path(options.data),
            config.get_preprocessing(),
            options.output,
            include_context=options.context,
            needs_patients=bool(excluded_patients),
        )
    metrics = pretrain_encoder(model, slices, excluded_patients, schedule, options.output, accelerator)
    accelerator.print(
        "Trained on {training_slices:,} slices of {training_patients:,} patients; {excluded_patients:,} were excluded. "
        "Held-out loss {held_out_loss:.4f}; predicting the mean gives {mean_image_loss:.4f}".format(**metrics)
    )


if __name__ == "__main__":
    parser = create_script_parser(
        __doc__, "a DeepLesion download, a directory of DICOM or NIfTI files, or a CSV with path and patient"
    )
    parser.add_argument(
        "--exclude",
        type=Path,
        action="append",
        default=[],
        metavar="CSV",
        help="exclude the patients that this CSV lists",
    )
    parser.add_argument(
        "--context", action="store_true", help="use DeepLesion's context slices, not only its key slices"
    )
    parser.add_argument("--start", metavar="CHECKPOINT", help="timm/<name of a ViT>, or a ViTMAE checkpoint")
    parser.add_argument("--size", type=parse_positive_int, help="input side length in pixels; default: from the preset")
    parser.add_argument(
        "--patch-size", type=parse_positive_int, help="in pixels; default: from the preset; ignored with --start"
    )
    add_schedule_arguments(parser)
    run_script(parser, main)
