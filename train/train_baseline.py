"""Cross-validate one of the paper's 3D baselines, on the same folds as train_phase.py."""

from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ct_phase import CTPhase3DConfig, CTPhase3DModel, Preprocessing
from ct_phase.cli import parse_positive_int
from ct_phase.data.downloads import read_labeled_scans
from ct_phase.models.modeling_3d import ARCHITECTURES
from ct_phase.training.cross_validation import CrossValidation
from ct_phase.training.loop import Schedule
from ct_phase.training.scan_loading import read_pixels, read_scan_metadata
from ct_phase.training.scripts import (
    add_fold_arguments,
    add_schedule_arguments,
    apply_schedule_overrides,
    create_script_parser,
    log_excluded_scans,
    run_script,
)

if TYPE_CHECKING:
    from accelerate import Accelerator

CUBE_SIDE_MM = 384.0
PRESETS = {  # (cube side length in voxels, schedule)
    "paper": (240, Schedule(epochs=20, batch_size=4, learning_rate=1e-5, workers=8)),
    "small": (32, Schedule(epochs=12, batch_size=4, learning_rate=3e-4, warmup_epochs=1, cosine_decay=True)),
}


def main(options: Namespace, accelerator: "Accelerator") -> int:
    size, schedule = PRESETS[options.preset]
    if options.preset == "paper" and options.architecture == "r2plus1d_18":
        schedule = replace(schedule, batch_size=2)
    schedule = apply_schedule_overrides(schedule, options)
    preprocessing = Preprocessing(
        **CTPhase3DConfig.build_cube_preprocessing(options.size or size, CUBE_SIDE_MM / (options.size or size))
    )

    readable_scans, scan_metadata, listed_scans = [], [], read_labeled_scans(Path(options.data))
    for labeled_scan, result in zip(
        listed_scans, read_scan_metadata(listed_scans, preprocessing, accelerator, schedule.workers), strict=True
    ):
        if isinstance(result, str):
            log_excluded_scans([result])
        else:
            readable_scans.append(labeled_scan)
            scan_metadata.append(result)
    cross_validation = CrossValidation(
        scan_metadata, options.folds, schedule, options.output, accelerator, options.select_on_reported_fold
    )
    config = CTPhase3DConfig(
        name=options.architecture,
        architecture=options.architecture,
        preprocessing=preprocessing.to_dict(),
        id2label=dict(enumerate(cross_validation.labels)),
    )
    read_scan = partial(read_pixels, readable_scans, preprocessing)
    networks, calibration, summary = cross_validation.train_ensemble(
        lambda _: CTPhase3DModel(config), "pixel_values", read_scan, lengths=None
    )
    if accelerator.is_main_process:
        CTPhase3DModel.from_members(networks, **calibration._asdict()).save_pretrained(options.output)
        print(summary)
    return int(len(readable_scans) < len(listed_scans))


if __name__ == "__main__":
    parser = create_script_parser(__doc__, "a manifest, or a VinDr Multiphase or WAW-TACE download")
    parser.add_argument("--architecture", choices=ARCHITECTURES, default=ARCHITECTURES[0])
    parser.add_argument(
        "--size", type=parse_positive_int, help="voxels along each side of the 384 mm cube; default: from the preset"
    )
    add_fold_arguments(parser)
    add_schedule_arguments(parser)
    run_script(parser, main)
