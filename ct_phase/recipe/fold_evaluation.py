"""Evaluation of a fold's model on its held-out patients, through the public pipeline."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from transformers import pipeline

from ct_phase.phases import PHASES
from ct_phase.recipe.anatomy_evaluation import ExtentResult, OrganResult, evaluate_extents, evaluate_organs
from ct_phase.recipe.corpus import Corpus
from ct_phase.recipe.shifts import (
    Volume,
    generate_blank_and_noise_volumes,
    generate_domain_shifts,
    generate_plastic_phantoms,
    pad_to_torso_field,
)
from ct_phase.utils.atomic import write_atomically
from ct_phase.utils.progress import iter_with_progress_log

NO_SHIFT = "as stored"


class PhaseResult(NamedTuple):
    """The prediction for one scan under one domain shift."""

    scan_id: str
    phase: str | None  # None if no prediction should be accepted
    shift: str
    scores: list[float] | None  # uncalibrated; None if there was no prediction
    needs_review: bool  # the status is not `ok`, regardless of the score
    fold: int = 0


class FoldResults(NamedTuple):
    """All evaluation results of one fold."""

    phases: list[PhaseResult]
    organs: list[OrganResult]
    extents: list[ExtentResult]


def evaluate_fold(corpus: Corpus, patients: Sequence[str], model_directory: Path) -> FoldResults:
    """Evaluate the model on the scans of `patients`. Results are cached in trials.json next to `model_directory`."""
    if not (cache_path := model_directory.with_name("trials.json")).exists():
        classify = pipeline("ct-phase", model=str(model_directory))
        phases = []
        for scan_id, phase, shift, pipeline_input in iter_with_progress_log(
            _iter_test_inputs(corpus, patients), "evaluating phases"
        ):
            (record,) = classify(pipeline_input)
            scores = record["scores"] and [record["scores"][label] for label in PHASES]
            phases.append(PhaseResult(scan_id, phase, shift, scores, needs_review=record["status"] != "ok"))
        scans = [scan for scan in corpus.volumes if scan.patient in patients]
        organs = list(iter_with_progress_log(evaluate_organs(corpus, scans, classify), "evaluating organs"))
        extents = list(iter_with_progress_log(evaluate_extents(corpus, scans, classify), "evaluating regions"))
        write_atomically(cache_path, json.dumps(FoldResults(phases, organs, extents)))
    cached = FoldResults(*json.loads(cache_path.read_text()))
    return FoldResults(
        phases=[PhaseResult(*fields) for fields in cached.phases],
        organs=[OrganResult(*fields) for fields in cached.organs],
        extents=[ExtentResult(*fields) for fields in cached.extents],
    )


def _iter_test_inputs(corpus: Corpus, patients: Sequence[str]) -> Iterator[tuple[str, str | None, str, Any]]:
    """Yield `(scan_id, expected_phase, shift, pipeline_input)`; the phase is None for inputs that are not torsos."""
    non_torso_volumes = {
        scan.id: Volume.from_scan(scan.open_scan()) for scan in corpus.non_torso_scans if scan.patient in patients
    }
    sorted_by_bone_fraction = sorted(
        non_torso_volumes.values(), key=lambda volume: (volume.array > 500).mean()
    )  # limbs first, heads last
    for scan in corpus.volumes:
        if scan.patient in patients:
            yield scan.id, scan.phase, NO_SHIFT, scan.open_scan()
            limb_and_head = sorted_by_bone_fraction[:1] + sorted_by_bone_fraction[-1:]
            for shift, volume in generate_domain_shifts(
                Volume.from_scan(scan.open_scan()), scan.phase, scan.cells.get("region", ""), limb_and_head
            ):
                yield scan.id, scan.phase, shift, volume._asdict()
    for name, volume in non_torso_volumes.items():
        yield name, None, "head or limb", volume._asdict()
        yield name, None, "head or limb, padded", pad_to_torso_field(volume)._asdict()
    for name, volume in generate_blank_and_noise_volumes():
        yield name, None, "blank or noise", volume._asdict()
    for name, volume in generate_plastic_phantoms():
        yield name, None, "plastic phantom", volume._asdict()
