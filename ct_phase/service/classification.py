"""Classifies each series of a spooled study that has new instances, using all of its retained instances."""

from collections.abc import Iterable, Set
from pathlib import Path

from ct_phase.filesystem.files import File
from ct_phase.inference.engine import Engine
from ct_phase.inference.indexing import open_index
from ct_phase.records.record import Record
from ct_phase.service.study_state import SeriesState, Volume
from ct_phase.sources.entries import Item


def classify_new_series(engine: Engine, study_directory: Path, new_files: Set[str]) -> list[SeriesState]:
    """Return the states of the series in `study_directory` that contain any of `new_files`."""
    with open_index(engine.pool, study_directory) as index:
        items = [item for item in index if not new_files.isdisjoint(_list_files(item))]
    series = [
        _build_series_state(item, [result.record for result in results], study_directory.name)
        for item, results in zip(items, engine.classify_items(items), strict=True)
    ]
    ignored_files = frozenset(new_files).difference(*(state.files for state in series))  # such as a DICOMDIR
    return [*series, SeriesState(ignored_files, ())] if ignored_files else series


def _build_series_state(item: Item, records: list[Record], study: str) -> SeriesState:
    item_files = _list_files(item)
    references = {frame.file.name: (frame.header.sop_class_uid, frame.instance_uid) for frame in item.load_frames()}
    volumes = []
    for record in records:
        files = _get_file_names(record.files) or item_files  # the record of a worker crash lists no files
        volume_references = sorted({references[name] for name in files & references.keys()})
        volumes.append(Volume(Record(record, study=f"study-{study[:12]}"), files, tuple(volume_references)))
    return SeriesState(item_files, tuple(volumes))


def _list_files(item: Item) -> frozenset[str]:
    return _get_file_names([frame.file for frame in item.load_frames()] or [File(item.source)])


def _get_file_names(files: Iterable[File]) -> frozenset[str]:
    return frozenset(file.name for file in files)
