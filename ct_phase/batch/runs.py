"""Classifies all volumes under the given paths, into an iterator or into a result file."""

import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Unpack

from ct_phase.batch.cache import ResultCache
from ct_phase.batch.reconciliation import reconcile_rows
from ct_phase.batch.tagging import TaggedRows, add_tags_to_records, add_tags_to_rows, parse_tag_keywords
from ct_phase.errors import UsageError
from ct_phase.filesystem.walking import PathLike, Paths, convert_paths_to_strings
from ct_phase.inference.engine import Engine, EngineOptions
from ct_phase.inference.indexing import open_index, update_index
from ct_phase.inference.inputs import classify_index
from ct_phase.records.record import Record
from ct_phase.records.summary import Summary
from ct_phase.results.writer import ResultWriter
from ct_phase.sources.index import Index
from ct_phase.sources.study_dates import DateRange, parse_date_range


def predict(
    paths: Paths, *, tags: str | Sequence[str] = (), study_date: str | None = None, **options: Unpack[EngineOptions]
) -> Iterator[Record]:
    """Yield the record of every volume under `paths`, as `ct-phase predict` does.

    `tags` are DICOM keywords to add. `study_date`, such as "20240101-20240630", restricts DICOMweb URLs.
    """
    keywords, study_dates = parse_tag_keywords(tags), parse_date_range(study_date)
    with Engine(**options) as engine, open_index(engine.pool, paths, engine.shows_progress, study_dates) as index:
        yield from add_tags_to_records(classify_index(engine, index), keywords)


def predict_to_file(
    paths: Paths,
    output: PathLike,
    *,
    tags: str | Sequence[str] = (),
    study_date: str | None = None,
    **options: Unpack[EngineOptions],
) -> Summary:
    """Update the .csv or .jsonl file `output` to match the volumes under `paths`, reusing rows that are current.

    `tags` and `study_date` are as for `predict`.
    """
    keywords, study_dates = parse_tag_keywords(tags), parse_date_range(study_date)
    with Engine(**options) as engine:
        return update_results(engine, paths, Path(output), keywords=keywords, study_dates=study_dates)


def update_results(
    engine: Engine,
    paths: Paths,
    output: Path,
    format: str | None = None,
    keywords: Sequence[str] = (),
    study_dates: DateRange | None = None,
) -> Summary:
    """Update the result file `output` to match the volumes under `paths`, with a column for each of `keywords`.

    New rows are appended as they finish, and outdated rows are removed only at the end, so that a killed process loses
    no row.
    """
    # Reject an unrecognized output file before creating the index next to it.
    ResultWriter(output, format, engine.model_info).read_rows()
    output.parent.mkdir(parents=True, exist_ok=True)
    index_path = output.with_name(f".{output.name}.ct-phase-index")
    with _open_locked_index(index_path) as index:
        writer = ResultWriter(output, format, engine.model_info, keywords)
        writer.create_file()
        update_index(engine.pool, index, paths, engine.shows_progress, study_dates)
        current_ids = _append_missing_rows(engine, index, writer)
        rows = writer.read_rows()
        reconciled = reconcile_rows(
            rows, current_ids, convert_paths_to_strings(paths), is_filtered=study_dates is not None
        )
        tagged = (
            add_tags_to_rows(writer, reconciled.rows, keywords, engine.pool, index)
            if keywords
            else TaggedRows(reconciled.rows, [])
        )
        writer.save_removed_rows([*reconciled.unmatched_rows, *tagged.overwritten_rows])
        if tagged.rows != rows or keywords:
            writer.rewrite_rows(tagged.rows)
        summary = Summary.from_records((row.record for row in tagged.rows), index.ignored_file_count)
        summary.unlisted_count = reconciled.unlisted_count
    index_path.unlink()
    return summary


def _append_missing_rows(engine: Engine, index: Index, writer: ResultWriter) -> set[str]:
    """Append the records of `index` that are not yet in the file, and return the ids of all current records."""
    cache = ResultCache(row.record for row in writer.read_rows())
    current_ids: set[str] = set()
    for records in cache.iter_current_records(engine, index, needs_origins=False):
        writer.append_records([record for record in records if not cache.has_record(record)])
        current_ids.update(record["id"] for record in records)
    return current_ids


def _open_locked_index(path: Path) -> Index:
    try:
        return Index(path)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        raise UsageError(
            f"index {path} is locked by another run of ct-phase; wait until it exits, or change --output"
        ) from None
