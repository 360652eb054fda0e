"""The `ct-phase` command: argument parsing and exit statuses."""

import argparse
import io
import logging
import os
import sqlite3
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from ct_phase.cli import commands
from ct_phase.errors import (
    DEBUG_VARIABLE,
    UsageError,
    describe_internal_error,
    describe_system_error,
    print_debug_traceback,
)
from ct_phase.utils.progress import log_to_stderr
from ct_phase.version import VERSION
from ct_phase.workers.processes import prestart_worker_process

EXIT_USAGE_ERROR, EXIT_INTERRUPTED = 2, 130

logger = logging.getLogger(__name__)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the subcommand in `arguments` (default: `sys.argv[1:]`) and return its exit status."""
    options = build_parser().parse_args(arguments)
    if options.debug:
        os.environ[DEBUG_VARIABLE] = "1"
    log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file name may not be encodable
    needs_workers = options.command in (commands.demo, commands.predict, commands.sort)
    try:
        with prestart_worker_process(commands.import_worker_dependencies) if needs_workers else nullcontext():
            return options.command(options)
    except UsageError as error:
        logger.error("ct-phase: %s", error)
        return EXIT_USAGE_ERROR
    except BrokenPipeError:  # for example with `| head`; redirect stdout, or the flush at exit fails again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, sqlite3.OperationalError) as error:
        print_debug_traceback(error)
        logger.error("ct-phase: %s", describe_system_error(error))
        return 1
    except KeyboardInterrupt:
        logger.error("ct-phase: interrupted")
        return EXIT_INTERRUPTED
    except Exception as error:
        logger.error("ct-phase: %s", describe_internal_error(error))
        return 1


class _StoreOnce(argparse.Action):
    """An action that rejects a second, different value, so that a value such as a corrections file is never ignored."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: object, option: str | None = None
    ) -> None:
        if (previous := getattr(namespace, self.dest)) not in (None, value):
            parser.error(f"{option} takes one value; got {previous} and {value}")
        setattr(namespace, self.dest, value)


def build_parser() -> argparse.ArgumentParser:
    """Build the argument parser. Each subcommand is named after its function in `commands`."""
    parser = argparse.ArgumentParser(
        prog="ct-phase", description="Predicts the contrast phase of CT scans from their pixels. Not a medical device."
    )
    parser.add_argument("--version", action="version", version=f"ct-phase {VERSION}")
    debug_help = "print tracebacks of unexpected errors; they may contain DICOM header values"
    parser.add_argument("--debug", action="store_true", help=debug_help)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(handler: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(handler.__name__, help=summary, description=summary)
        subparser.set_defaults(command=handler)
        subparser.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help=debug_help)
        return subparser

    demo = add_command(commands.demo, "generate a synthetic four-phase study and classify it")
    demo.add_argument(
        "--save", type=Path, metavar="DIR", help="save the study's DICOM files to a new or empty directory"
    )

    predict = add_command(commands.predict, "predict the phase of every CT volume under the paths")
    _add_run_arguments(predict)
    predict.add_argument(
        "--format", choices=("table", "jsonl", "csv"), help="default: table, or inferred from the suffix of --output"
    )
    predict.add_argument(
        "--output", type=Path, metavar="FILE", help="write to this .csv or .jsonl file; run again to resume"
    )
    predict.add_argument(
        "--study-date",
        action=_StoreOnce,
        metavar="FROM-TO",
        help="date range for a DICOMweb URL, such as 20240101-20240630",
    )

    explain = add_command(commands.explain, "plot the slices and regions that determined the predicted phase")
    explain.add_argument("path", metavar="PATH")
    explain.add_argument("--output", type=Path, required=True, metavar="DIR")
    _add_model_arguments(explain)

    review = add_command(commands.review, "review and correct predictions in a local web page")
    _add_correction_arguments(review)
    review.add_argument("--port", type=parse_positive_int, metavar="N", help="default: any free port")
    review.add_argument("--no-browser", action="store_true", help="print the URL without opening a browser")

    sort = add_command(commands.sort, "sort studies into directories by phase, in reading order")
    _add_run_arguments(sort)
    sort.add_argument("--output", type=Path, required=True, metavar="DIR")
    sort.add_argument("--phase", action="append", help="select only each study's best volume of this phase; repeatable")
    sort.add_argument(
        "--covers",
        action="append",
        default=[],
        metavar="PART",
        help="required anatomy: liver, chest, abdomen or pelvis",
    )
    sort.add_argument("--convert", type=str.lower, choices=("nifti",), help="write each volume as one file")
    sort.add_argument(
        "--results",
        action=_StoreOnce,
        type=Path,
        metavar="FILE",
        help="output of predict; volumes in it are not classified again",
    )
    sort.add_argument(
        "--corrections",
        action=_StoreOnce,
        type=Path,
        metavar="FILE",
        help="output of review; corrections override predictions",
    )
    sort.add_argument("--ignore-unmatched", action="store_true", help="continue even if a correction matches no volume")
    sort.add_argument("--link", action="store_true", help="create symbolic links instead of copies")
    sort.add_argument("--dry-run", action="store_true", help="print the directory layout without writing files")

    finetune = add_command(commands.finetune, "fine-tune the bundled model on your corrections")
    _add_correction_arguments(finetune)
    finetune.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="new or empty directory for the model"
    )
    finetune.add_argument("--model", type=Path, metavar="DIR", help="base model directory; default: the bundled model")

    serve = add_command(commands.serve, "receive studies by DICOM, and forward each phase to its destinations")
    serve.add_argument(
        "--spool",
        type=Path,
        required=True,
        metavar="DIR",
        help="directory that stores studies until they are delivered",
    )
    serve.add_argument(
        "--config",
        action=_StoreOnce,
        type=Path,
        metavar="FILE",
        help="TOML settings file; command-line options override its keys",
    )
    serve.add_argument(
        "--forward",
        action="append",
        default=[],
        metavar="PHASE=AET@HOST:PORT",
        help="forward a phase to this destination; PHASE may also be review",
    )
    serve.add_argument(
        "--report-to",
        action=_StoreOnce,
        metavar="AET@HOST:PORT",
        help="send a structured report on each study to this destination",
    )
    serve.add_argument(
        "--results", action=_StoreOnce, type=Path, metavar="FILE", help="default: results.csv in the spool"
    )
    serve.add_argument(
        "--report-only", action="store_true", help="forward nothing; instances are classified and deleted"
    )
    serve.add_argument(
        "--settle",
        type=float,
        metavar="SECONDS",
        help="idle time after which a study is considered complete; default: 30",
    )
    serve.add_argument("--host", metavar="ADDRESS", help="address to listen on; default: 127.0.0.1")
    serve.add_argument(
        "--allow",
        action="append",
        metavar="AET@ADDRESS",
        help="allowed sender; required unless --host is a loopback address",
    )
    serve.add_argument("--dicom-port", type=int, metavar="N", help="default: 11112")
    serve.add_argument("--http-port", type=int, metavar="N", help="port for uploads, health and metrics; default: none")
    serve.add_argument(
        "--workers", type=parse_positive_int, metavar="N", help="number of worker processes; default: one per core"
    )
    _add_model_arguments(serve)

    evaluate = add_command(commands.evaluate, "evaluate predictions, and write metrics.json and report.html")
    evaluate.add_argument("files", nargs="+", type=Path, metavar="FILE", help="predictions, or the output of predict")
    evaluate.add_argument(
        "--labels",
        action=_StoreOnce,
        type=Path,
        metavar="MANIFEST",
        help="ground truth labels for the output of predict",
    )
    evaluate.add_argument("--output", type=Path, required=True, metavar="DIR")
    evaluate.add_argument(
        "--map",
        action="append",
        default=[],
        metavar="TRUE=MODEL",
        help="map a true label to a model label, such as delayed=other",
    )

    publish = add_command(
        commands.publish, "upload a model, an embedding table or the Space to the Hub; private by default"
    )
    publish.add_argument("directory", type=Path, metavar="DIR")
    publish.add_argument("repo_id", metavar="REPO_ID")
    publish.add_argument("--public", action="store_true", help="create a public repository")
    return parser


def _add_correction_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, metavar="RESULTS", help="the .csv or .jsonl file that predict wrote")
    parser.add_argument(
        "--corrections",
        action=_StoreOnce,
        type=Path,
        required=True,
        metavar="FILE",
        help="CSV file with the columns id and phase",
    )


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="ID", help="model directory or Hub id; default: the bundled model")
    parser.add_argument("--device", metavar="D", help="a torch device, such as cpu or cuda")


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="DICOM, NIfTI, NRRD, MetaImage, zip, tar; for predict, a DICOMweb URL"
    )
    _add_model_arguments(parser)
    parser.add_argument(
        "--tags",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="DICOM keywords to add as columns, such as PatientID",
    )
    parser.add_argument(
        "--workers", type=parse_positive_int, metavar="N", help="number of worker processes; default: one per core"
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler's workers")
    parser.add_argument(
        "--timeout",
        type=parse_positive_int,
        default=300,
        metavar="S",
        help="timeout per series in seconds; default: 300",
    )


def parse_positive_int(text: str) -> int:
    """Parse `text` as an integer of at least 1, for use as an argparse `type`."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1; got {text}")
    return int(text)
