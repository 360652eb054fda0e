"""The `sort` command: classifies and selects volumes, plans the output, validates the plan, and only then writes."""

import logging
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple, Unpack

from ct_phase.batch.cache import ResultCache
from ct_phase.batch.tagging import add_tags_to_records, parse_tag_keywords
from ct_phase.errors import UsageError
from ct_phase.filesystem.walking import PathLike, Paths, convert_paths_to_strings
from ct_phase.inference.engine import Engine, EngineOptions
from ct_phase.inference.indexing import map_items, open_index
from ct_phase.records.matching import VolumeMatcher, get_item_key
from ct_phase.records.ordering import parse_anatomy, parse_phases
from ct_phase.records.record import Record
from ct_phase.records.summary import Summary
from ct_phase.results.correction_migration import migrate_corrections
from ct_phase.results.corrections import Corrections, MatchedCorrections
from ct_phase.results.reader import read_results
from ct_phase.sorting import conversion, safety
from ct_phase.sorting.file_writer import write_planned_file
from ct_phase.sorting.locking import lock_output
from ct_phase.sorting.plan import Placement, PlannedFile, needs_conversion, plan_files, plan_placements
from ct_phase.sorting.selection import SelectionCriteria
from ct_phase.sorting.sort_index import read_index, write_index
from ct_phase.sorting.summary_tables import SummaryTableWriter, reject_unrecognized_tables
from ct_phase.sources.entries import Item
from ct_phase.sources.index import Index
from ct_phase.sources.registry import find_source
from ct_phase.utils.progress import create_progress_bar
from ct_phase.workers.pool import Pool, WorkerLostError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SortOptions:
    """The options of `sort`; see `sort_studies`."""

    results: PathLike | None = None
    corrections: PathLike | None = None
    ignore_unmatched: bool = False
    phase: str | Sequence[str] | None = None
    covers: str | Sequence[str] = ()
    convert: Literal["nifti"] | None = None
    tags: str | Sequence[str] = ()
    link: bool = False
    dry_run: bool = False


class SortResult(NamedTuple):
    """The result of `sort_with_engine`."""

    placements: list[Placement]
    exclusion_reasons: dict[str, str]  # by volume id
    failures: dict[str, str]  # the entries of `exclusion_reasons` for selected volumes whose conversion failed
    summary: Summary


def sort_studies(
    paths: Paths,
    output: PathLike,
    *,
    results: PathLike | None = None,
    corrections: PathLike | None = None,
    ignore_unmatched: bool = False,
    phase: str | Sequence[str] | None = None,
    covers: str | Sequence[str] = (),
    convert: Literal["nifti"] | None = None,
    tags: str | Sequence[str] = (),
    link: bool = False,
    dry_run: bool = False,
    **options: Unpack[EngineOptions],
) -> list[Placement]:
    """Copy, link or convert each volume to `output`/study/phase/volume, and list the volumes in three tables.

    Current records in the file `results` are not classified again, and `corrections` override the model. A correction
    that matches no volume raises UsageError before anything is written, unless `ignore_unmatched` is set. With `phase`
    (one or several), only each study's best volume of each phase is written. `covers` names required anatomy: liver,
    chest, abdomen or pelvis. `tags` are DICOM keywords.
    """
    sort_options = SortOptions(
        results=results,
        corrections=corrections,
        ignore_unmatched=ignore_unmatched,
        phase=phase,
        covers=covers,
        convert=convert,
        tags=tags,
        link=link,
        dry_run=dry_run,
    )
    with Engine(**options) as engine:
        return sort_with_engine(engine, paths, Path(output), sort_options).placements


def sort_with_engine(engine: Engine, paths: Paths, output_directory: Path, options: SortOptions) -> SortResult:
    """Run `sort_studies` with an existing `engine`, and also return the exclusion reasons and the summary."""
    # Validate the arguments before the slow classification.
    if remote_names := [
        source.name for source in map(find_source, convert_paths_to_strings(paths)) if not source.has_local_files
    ]:
        raise UsageError(
            f"sort copies local files, so it takes no {remote_names[0]} location; export the studies first"
        )
    safety.reject_nested_paths(convert_paths_to_strings(paths), output_directory)
    if options.convert not in (None, "nifti"):
        raise UsageError(f'convert must be "nifti"; got {options.convert!r}')
    with nullcontext() if options.dry_run else lock_output(output_directory):
        return _sort_into_output(engine, paths, output_directory, options)


def _sort_into_output(engine: Engine, paths: Paths, output_directory: Path, options: SortOptions) -> SortResult:
    phases, covers, tags = (
        parse_phases(options.phase or ()),
        parse_anatomy(options.covers),
        parse_tag_keywords(options.tags),
    )
    previous_files = read_index(output_directory)
    reject_unrecognized_tables(output_directory, tags)
    corrections_file = Corrections(Path(options.corrections)) if options.corrections else None
    stored_records = read_results(options.results) if options.results else []

    with open_index(engine.pool, paths, engine.shows_progress) as index:
        current = ResultCache(stored_records).iter_current_records(engine, index, needs_origins=True)
        uncorrected_records = list(add_tags_to_records(chain.from_iterable(current), tags))
        corrections = _match_corrections(
            corrections_file, index, uncorrected_records, stored_records, options.ignore_unmatched
        )
        records = list(map(corrections.apply_to_record, uncorrected_records))
        criteria = SelectionCriteria(phases, covers, corrections)
        eligible = [record for record in records if not criteria.get_exclusion_reason(record)]
        converted_ids = {record["id"] for record in eligible if options.convert and needs_conversion(record)}
        exclusion_reasons = criteria.find_excluded_volumes(
            records, _find_unconvertible_volumes(engine.pool, index, converted_ids)
        )
        placements, failures = plan_placements(records, exclusion_reasons, converted_ids), {}
        if not options.dry_run:
            plan = list(plan_files(placements, converted_ids))
            safety.reject_crossing_symlinks(plan, output_directory)
            _apply_changes(
                safety.plan_changes(plan, previous_files, output_directory, index.keys_by_legacy_key), output_directory
            )
            write_index(plan, output_directory)
            if failures := _execute_plan(
                plan, engine.pool, index, output_directory, options.link, engine.shows_progress
            ):
                exclusion_reasons |= failures
                placements = plan_placements(records, exclusion_reasons, converted_ids)
                write_index(plan := list(plan_files(placements, converted_ids)), output_directory)
            SummaryTableWriter(placements, exclusion_reasons, criteria, tags).write_tables(plan, output_directory)
        return SortResult(
            placements, exclusion_reasons, failures, Summary.from_records(records, index.ignored_file_count)
        )


def _match_corrections(
    file: Corrections | None, index: Index, records: list[Record], stored_records: list[Record], ignore_unmatched: bool
) -> MatchedCorrections:
    """Match the rows of `file` to `records`. Raises UsageError for an unmatched row, unless `ignore_unmatched`.

    That is the default because such a row may exclude a volume that now has another identity.
    """
    if file is None:
        return MatchedCorrections()
    file.add_checksums(index)
    migrate_corrections(file, records, stored_records)
    corrections = file.match_volumes(VolumeMatcher(records))
    if corrections.unmatched_rows and not ignore_unmatched:
        raise UsageError(
            f"{file.path}: {corrections.describe_unmatched_rows()}\n"
            "Nothing was delivered. Review those volumes again; or, "
            "if they are deleted or lie under other paths, pass --ignore-unmatched"
        )
    if corrections.unmatched_rows:
        logger.warning("%s", corrections.describe_unmatched_rows())
    return corrections


def _find_unconvertible_volumes(pool: Pool, index: Index, ids: Collection[str]) -> dict[str, str]:
    reasons: dict[str, str] = {}
    for _, outcome in map_items(pool, lambda item: conversion.find_unconvertible_volumes, _select_items(index, ids)):
        if not isinstance(outcome, WorkerLostError):  # otherwise the conversion also fails, and reports the error
            reasons |= {volume_id: reason for volume_id, reason in outcome.items() if volume_id in ids}
    return reasons


def _execute_plan(
    plan: Sequence[PlannedFile], pool: Pool, index: Index, output_directory: Path, link: bool, shows_progress: bool
) -> dict[str, str]:
    """Copy, link or convert the files of `plan`, and return the reasons of failed conversions by volume id."""
    targets: dict[str, dict[str, Path]] = {}  # by item key, then by volume id
    for planned in plan:
        record = planned.placement.record
        if planned.target_path and planned.is_converted:
            targets.setdefault(get_item_key(record["id"]), {})[record["id"]] = (
                output_directory.absolute() / planned.target_path
            )
        elif planned.target_path:
            write_planned_file(planned, output_directory / planned.target_path, link)
    failures: dict[str, str] = {}
    items = (item for item in index if item.key in targets)
    with create_progress_bar("Converting", "series", len(targets), shows_progress) as progress_bar:
        for item, outcome in map_items(pool, lambda item: partial(conversion.convert_item, targets[item.key]), items):
            if isinstance(outcome, WorkerLostError):
                outcome = dict.fromkeys(targets[item.key], f"it cannot be converted: {outcome}")
            failures |= outcome
            progress_bar.update()
    return failures


def _select_items(index: Index, ids: Collection[str]) -> list[Item]:
    keys = set(map(get_item_key, ids))
    return [item for item in index if item.key in keys] if keys else []


def _apply_changes(changes: safety.OutputChanges, output_directory: Path) -> None:
    for source, target in changes.moves.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
    for file in changes.redundant_files:
        file.unlink()
    removed_paths = [*changes.moves, *changes.redundant_files]
    directories = {
        output_directory / directory
        for file in removed_paths
        for directory in file.relative_to(output_directory).parents[:-1]
    }
    for directory in sorted(directories, reverse=True):
        with suppress(OSError):  # it is not empty
            directory.rmdir()
