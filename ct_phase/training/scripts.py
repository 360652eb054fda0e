"""Code shared by the scripts in train/: common arguments, accelerator setup, publishing and the exit status."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from transformers.utils.logging import disable_progress_bar

from ct_phase.cli import EXIT_USAGE_ERROR, parse_positive_int
from ct_phase.errors import UsageError, describe_system_error
from ct_phase.hub.publish import publish_directory
from ct_phase.training.loop import Schedule
from ct_phase.utils.progress import log_to_stderr
from ct_phase.workers.local import count_available_cores

# The other ranks wait while rank 0 caches slices, which can exceed NCCL's default timeout of 10 minutes.
_PROCESS_GROUP_TIMEOUT = timedelta(days=1)

logger = logging.getLogger(__name__)


def create_script_parser(description: str | None, data_help: str) -> argparse.ArgumentParser:
    """Create a parser with the options that all training scripts have. `data_help` is the help text of `--data`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", required=True, help=data_help)
    parser.add_argument("--output", type=Path, required=True, help="output directory; reuse it to resume a run")
    parser.add_argument(
        "--mixed-precision", choices=("no", "bf16", "fp16"), help="default: bf16 on a GPU that supports it"
    )
    parser.add_argument("--push-to-hub", metavar="REPO_ID", help="upload the output to a private Hub repository")
    parser.add_argument("--public", action="store_true", help="with --push-to-hub: make the repository public")
    return parser


def add_schedule_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--preset` and the options that override it. Each override's `dest` must be a `Schedule` field name."""
    parser.add_argument("--preset", choices=("paper", "small"), default="small")
    overrides = parser.add_argument_group("overrides of the preset")
    overrides.add_argument("--epochs", type=parse_positive_int)
    overrides.add_argument(
        "--batch-size", type=parse_positive_int, help="per step, over all ranks and accumulation passes"
    )
    overrides.add_argument(
        "--accumulation", type=parse_positive_int, help="split each rank's batch into this many forward passes"
    )
    overrides.add_argument("--learning-rate", type=float)
    overrides.add_argument("--warmup-epochs", type=float)
    overrides.add_argument("--seed", type=int)
    overrides.add_argument("--workers", type=int, help="number of data loader processes per rank")
    overrides.add_argument("--checkpoint-seconds", type=float, help="interval between checkpoints; default: 120")


def add_fold_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the cross-validation options."""
    parser.add_argument("--folds", type=parse_positive_int, default=5)
    parser.add_argument(
        "--select-on-reported-fold",
        action="store_true",
        help="select the best epoch on the reported fold, as the paper does, not on an inner split; inflates metrics",
    )


def log_excluded_scans(scan_errors: Iterable[str]) -> None:
    for scan_error in scan_errors:
        logger.warning("Excluded: %s", scan_error)


def apply_schedule_overrides(preset: Schedule, options: argparse.Namespace) -> Schedule:
    """Return `preset` with its `workers` limited to the available cores, and then the given `options` applied."""
    overrides = {field.name: getattr(options, field.name, None) for field in fields(Schedule)}
    preset = replace(preset, workers=min(preset.workers, count_available_cores()))
    return replace(preset, **{name: value for name, value in overrides.items() if value is not None})


def run_script(parser: argparse.ArgumentParser, main: Callable[[argparse.Namespace, Accelerator], int | None]) -> None:
    """Parse the arguments, call `main`, publish the output if requested, and exit with the status from `main`."""
    options = parser.parse_args()
    disable_progress_bar()  # transformers shows one per save, which would obscure the training progress bar
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    # `accelerate launch` sets this variable to "no" by default.
    launcher_precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    precision = options.mixed_precision or ("bf16" if has_bf16 and launcher_precision == "no" else launcher_precision)
    accelerator = Accelerator(
        mixed_precision=precision, kwargs_handlers=[InitProcessGroupKwargs(timeout=_PROCESS_GROUP_TIMEOUT)]
    )
    log_to_stderr(logging.INFO if accelerator.is_main_process else logging.ERROR)
    logger.info("%d rank(s) on %s, mixed precision: %s", accelerator.num_processes, accelerator.device.type, precision)
    try:
        exit_status = main(options, accelerator)
        if options.push_to_hub and accelerator.is_main_process:
            print(publish_directory(options.output, options.push_to_hub, private=not options.public))
    except UsageError as error:
        parser.exit(EXIT_USAGE_ERROR, f"{parser.prog}: {error}\n")
    except OSError as error:
        parser.exit(1, f"{parser.prog}: {describe_system_error(error)}\n")
    accelerator.end_training()
    sys.exit(exit_status)
