"""Evaluate models on an external dataset: write predictions for each, and one report that compares them."""

import argparse
from pathlib import Path

from ct_phase.batch.runs import update_results
from ct_phase.cli import EXIT_USAGE_ERROR
from ct_phase.data.downloads import read_labeled_scans
from ct_phase.errors import UsageError, require_extra
from ct_phase.evaluation.predictions import check_labels, parse_mapping, read_predictions
from ct_phase.inference.engine import Engine
from ct_phase.utils.progress import log_to_stderr


def main(options: argparse.Namespace) -> None:
    require_extra("evaluate")
    from ct_phase.evaluation.report import format_metrics_summary, write_report

    scans, mapping, result_paths = read_labeled_scans(options.data), parse_mapping(options.map), []
    for model in options.model or [None]:
        with Engine(model, options.device, progress=True) as engine:
            check_labels(
                {scan.phase for scan in scans}, engine.model_info.labels, mapping, model or "the bundled model"
            )
            result_paths.append(options.output / f"{engine.model_info.identity.replace('@', '-')}.csv")
            update_results(engine, [scan.path.absolute() for scan in scans], result_paths[-1])
    print(format_metrics_summary(write_report(read_predictions(result_paths, options.data, mapping), options.output)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="a manifest, or a VinDr Multiphase or WAW-TACE download"
    )
    parser.add_argument(
        "--model", action="append", help="a directory or a Hub id; repeat to compare models. Default: the bundled model"
    )
    parser.add_argument("--map", action="append", default=[], metavar="TRUE=MODEL", help="such as delayed=other")
    parser.add_argument("--device")
    parser.add_argument("--output", type=Path, required=True, help="output directory; reuse it to resume a run")
    log_to_stderr()
    try:
        main(parser.parse_args())
    except UsageError as error:
        parser.exit(EXIT_USAGE_ERROR, f"{parser.prog}: {error}\n")
