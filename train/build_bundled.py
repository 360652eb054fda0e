"""Build a model with the bundled model's recipe: cross-validate it, calibrate it, and train it on all data."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ct_phase.cli import parse_positive_int
from ct_phase.errors import UsageError
from ct_phase.evaluation.schema import write_metrics
from ct_phase.hub.cards import write_card
from ct_phase.recipe.build import Recipe
from ct_phase.recipe.corpus import Corpus
from ct_phase.recipe.run import TrainingJob, run_jobs
from ct_phase.recipe.validation import summarize_folds
from ct_phase.runtimes.export import export_bundle
from ct_phase.runtimes.selection import BUNDLED_MODEL
from ct_phase.runtimes.torch_runtime import load_model
from ct_phase.training.scripts import create_script_parser, run_script

if TYPE_CHECKING:
    from accelerate import Accelerator


def main(options: Namespace, accelerator: "Accelerator") -> None:
    if accelerator.num_processes > 1:
        raise UsageError("this recipe does not run on several ranks; use --jobs")
    corpus = Corpus.from_path(Path(options.data), annotations_directory=options.notes)
    if not (corpus.label_maps or options.start):
        raise UsageError("--data has no label maps in anatomy/ to train the organs on; add --start to fine-tune")
    recipe = Recipe(slices=options.slices, seed=options.seed)
    (work_directory := options.output / "training").mkdir(parents=True, exist_ok=True)
    final_job = TrainingJob("final", options.exclude, corpus, recipe, options.start, work_directory, is_fold=False)
    fold_jobs = [
        replace(final_job, name=f"fold-{fold_index}", excluded_patients=patients, is_fold=True)
        for fold_index, patients in enumerate(corpus.split_patients(options.folds, options.hospital, options.seed))
    ]
    final_result, *fold_outputs = run_jobs([final_job, *fold_jobs], options.jobs, accelerator.mixed_precision)
    recipe_metadata = {
        "data": corpus.describe_training_data(options.exclude),
        "fine_tuned": bool(options.start),
        "hospital": options.hospital,
    }
    fold_results = [fold.fold_results for fold in fold_outputs if fold.fold_results]
    metrics = summarize_folds(fold_results) | {"recipe": recipe_metadata}

    model = load_model(final_result.model_directory, "cpu")
    model.config.update(metrics["calibration"])
    export_bundle(model, options.output)
    write_metrics(metrics, options.output)
    write_card(model, options.output, metrics)
    print("{right} of {scans} right; {not_ok} not ok, {wrong_and_ok} wrong and ok".format(**metrics))


if __name__ == "__main__":
    parser = create_script_parser(
        __doc__, "a manifest, or a directory with labels.csv and any of slices.csv, unlabelled.csv, anatomy/"
    )
    parser.add_argument(
        "--start",
        nargs="?",
        const=BUNDLED_MODEL,
        metavar="MODEL",
        help="fine-tune MODEL; without a value, the bundled model",
    )
    parser.add_argument("--hospital", metavar="COLLECTION", help="make one fold of all rows with this `collection`")
    parser.add_argument("--exclude", nargs="+", default=[], metavar="PATIENT", help="exclude from the final model")
    parser.add_argument("--folds", type=parse_positive_int, default=3)
    parser.add_argument(
        "--slices", type=parse_positive_int, default=Recipe.slices, help="number of training slices per encoder"
    )
    parser.add_argument(
        "--notes", type=Path, default=Path(__file__).parent, help="directory with landmarks.csv and marks.csv"
    )
    parser.add_argument("--jobs", type=parse_positive_int, default=1, help="number of models to train in parallel")
    parser.add_argument("--seed", type=int, default=0)
    run_script(parser, main)
