"""One function per subcommand, named after it. Each takes the parsed options and returns the exit status.

Imports are local to each function, so that a subcommand loads only the libraries that it uses.
"""

import logging
import sys
import tempfile
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from ct_phase.errors import UsageError, require_extra

if TYPE_CHECKING:
    from ct_phase.inference.engine import Engine
    from ct_phase.records.summary import Summary

logger = logging.getLogger(__name__)

_SERVICE_PLATFORMS = ("linux", "darwin")


def demo(options: Namespace) -> int:
    """Generate a synthetic four-phase study, classify it and print the records."""
    from ct_phase.batch.runs import predict
    from ct_phase.cli.tables import print_records
    from ct_phase.phases import PHASES
    from ct_phase.records.summary import Summary
    from ct_phase.synthetic.demo_study import write_demo_study

    if options.save and options.save.exists() and (options.save.is_file() or any(options.save.iterdir())):
        raise UsageError(f"--save must be a new or empty directory; got {options.save}")
    logger.info("A synthetic study, not a patient. It was painted in this order: %s.", ", ".join(PHASES))
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_demo_study(study_directory := options.save or Path(temporary_directory))
        records = list(predict(study_directory))
    print_records(records)
    return _report_summary(Summary.from_records(records))


def predict(options: Namespace) -> int:
    """Classify the volumes under `options.paths`, and print the records or write them to `options.output`."""
    from ct_phase.batch.runs import update_results
    from ct_phase.batch.tagging import add_tags_to_records, parse_tag_keywords
    from ct_phase.inference.indexing import open_index
    from ct_phase.inference.inputs import classify_index
    from ct_phase.records.summary import Summary
    from ct_phase.results.serializers import create_serializer
    from ct_phase.sources.study_dates import parse_date_range

    if options.output and options.format == "table":
        raise UsageError("--output requires --format csv or jsonl; to save a table, redirect stdout with >")
    tags, study_dates = parse_tag_keywords(options.tags), parse_date_range(options.study_date)
    with _create_engine(options) as engine:
        if options.output:
            return _report_summary(
                update_results(engine, options.paths, options.output, options.format, tags, study_dates)
            )
        with open_index(engine.pool, options.paths, engine.shows_progress, study_dates) as index:
            if options.format in (None, "table"):
                from ct_phase.cli.tables import print_records

                print_records(records := list(add_tags_to_records(classify_index(engine, index), tags)), tags)
                return _report_summary(Summary.from_records(records, index.ignored_file_count))
            serializer = create_serializer(options.format, engine.model_info.labels, tags)
            summary = Summary(passed_over=index.ignored_file_count)
            print(serializer.header, end="")
            for record in add_tags_to_records(classify_index(engine, index), tags):
                summary.add_record(record)
                print(serializer.serialize_row(record), end="", flush=True)
            return _report_summary(summary)


def explain(options: Namespace) -> int:
    """Classify the volumes under `options.path`, and save their saliency figures in `options.output`."""
    require_extra("explain")
    from ct_phase.cli.tables import print_records
    from ct_phase.explain.explanations import iter_explanations
    from ct_phase.explain.figures import save_figure
    from ct_phase.inference.engine import Engine
    from ct_phase.inference.indexing import open_index
    from ct_phase.records.summary import Summary
    from ct_phase.runtimes.selection import BUNDLED_MODEL
    from ct_phase.runtimes.torch_runtime import TorchRuntime, load_model

    # Saliency requires gradients, which ONNX Runtime does not provide.
    runtime = TorchRuntime(load_model(options.model or BUNDLED_MODEL, options.device))
    records = []
    with (
        Engine(runtime, progress=True) as engine,
        open_index(engine.pool, options.path, engine.shows_progress) as index,
    ):
        for record, preview in iter_explanations(engine, index):
            records.append(record)
            if preview and record["saliency"]:
                logger.info("Wrote %s", save_figure(record, preview, options.output))
        print_records(records)
        return _report_summary(Summary.from_records(records, index.ignored_file_count))


def review(options: Namespace) -> int:
    """Serve the review page for `options.results`."""
    from ct_phase.apps.review_server import serve_review

    serve_review(options.results, options.corrections, options.port, open_browser=not options.no_browser)
    return 0


def sort(options: Namespace) -> int:
    """Sort the studies under `options.paths` into `options.output`, and print the directory of each volume."""
    from ct_phase.cli.tables import print_placements
    from ct_phase.sorting.studies import SortOptions, sort_with_engine

    sort_options = SortOptions(**{field.name: getattr(options, field.name) for field in fields(SortOptions)})
    with _create_engine(options) as engine:
        result = sort_with_engine(engine, options.paths, options.output, sort_options)
    print_placements(result.placements, result.exclusion_reasons)
    sorted_count = sum(placement.folder is not None for placement in result.placements)
    logger.info(
        "%s %s volume(s) into %s", "Would sort" if options.dry_run else "Sorted", f"{sorted_count:,}", options.output
    )
    if result.failures:
        logger.error(
            "%s volume(s) could not be converted; see studies.csv or the table above for the reasons",
            len(result.failures),
        )
    return _report_summary(result.summary) or int(bool(result.failures))


def finetune(options: Namespace) -> int:
    """Fine-tune a model on `options.corrections`, and print its comparison with the base model."""
    require_extra("torch")
    from ct_phase.finetuning.finetuning import finetune_model

    print(finetune_model(options.results, options.corrections, options.output, options.model, show_progress=True))
    return 0


def serve(options: Namespace) -> int:
    """Run the DICOM routing service until it is stopped."""
    if sys.platform not in _SERVICE_PLATFORMS:
        raise UsageError(
            f"serve runs on Linux and macOS, where it can lock and sync its spool; this is {sys.platform}. "
            "Use WSL, or deploy/Containerfile"
        )
    require_extra("pacs")
    from ct_phase.inference.engine import Engine
    from ct_phase.service.server import run_service
    from ct_phase.service.settings import read_settings

    overrides = {key: getattr(options, key) for key in ("host", "dicom_port", "http_port", "results", "report_to")}
    overrides |= {"settle_s": options.settle, "senders": options.allow, "report_only": options.report_only or None}
    settings = read_settings(options.config, overrides, options.forward)
    with Engine(options.model, options.device, options.workers) as engine:
        return run_service(options.spool, settings, engine)


def evaluate(options: Namespace) -> int:
    """Evaluate the predictions in `options.files`, and write metrics.json and report.html to `options.output`."""
    require_extra("evaluate")
    from ct_phase.evaluation.predictions import parse_mapping, read_predictions
    from ct_phase.evaluation.report import format_metrics_summary, write_report

    predictions = read_predictions(options.files, options.labels, parse_mapping(options.map))
    print(format_metrics_summary(write_report(predictions, options.output)))
    logger.info("Wrote %s and %s", options.output / "metrics.json", options.output / "report.html")
    return 0


def publish(options: Namespace) -> int:
    """Upload `options.directory` to the Hub, and print the URL."""
    require_extra("torch")
    from ct_phase.hub.publish import publish_directory

    print(publish_directory(options.directory, options.repo_id, private=not options.public))
    return 0


def import_worker_dependencies() -> None:
    """Import the readers and ONNX Runtime, to warm up a worker process."""
    from ct_phase.inference.tasks import import_readers
    from ct_phase.runtimes.onnx_runtime import import_onnxruntime

    import_readers()
    import_onnxruntime()


def _create_engine(options: Namespace) -> "Engine":
    from ct_phase.inference.engine import Engine

    return Engine(
        options.model,
        device=options.device,
        workers=options.workers,
        scheduler=options.scheduler,
        timeout_s=options.timeout,
        progress=True,
    )


def _report_summary(summary: "Summary") -> int:
    """Log `summary` and return the exit status: 1 if it reports a failure, otherwise 0."""
    logger.info("%s", summary)
    return int(summary.failed)
