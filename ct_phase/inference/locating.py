"""Locates the scan of a stored record by reading the headers under its source."""

from collections.abc import Callable
from functools import lru_cache, partial
from threading import Lock

from ct_phase.errors import UsageError
from ct_phase.inference import tasks
from ct_phase.inference.indexing import update_index
from ct_phase.records.matching import get_item_key
from ct_phase.records.record import Record, find_record_volume
from ct_phase.scans.scan import Scan
from ct_phase.sources.entries import Item
from ct_phase.sources.index import Index
from ct_phase.sources.registry import has_location, open_item
from ct_phase.workers.pool import Pool, Task, WorkerLostError

_INDEX_CACHE_SIZE = 16  # a flat export is one source for all its series, and must be indexed only once


class ScanLocator:
    """Runs functions on the scans of stored records, in the workers of `pool`. Thread-safe."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._lock = pool, Lock()
        self._get_index = lru_cache(_INDEX_CACHE_SIZE)(self._build_index)
        for _ in range(pool.worker_count):  # start the workers now, so that the first scan does not wait
            pool.submit(Task(tasks.import_readers, initializer=tasks.import_readers))

    def apply_to_scan[Value](self, function: Callable[[Scan], Value], record: Record) -> Value:
        """Return `function(scan)` for the scan of `record`, computed in a worker.

        Raises UsageError if the scan cannot be found or read.
        """
        if not has_location(record["source"]):
            raise UsageError(f"{record['source']} cannot be found: it was deleted, or predict ran in another directory")
        with self._lock:
            index = self._get_index(record["source"])
            item = index.find_item(get_item_key(record["id"]))
            items = [item] if item else list(index)
        task = Task(partial(_apply_to_record_scan, function, items, Record(record)), initializer=tasks.import_readers)
        try:
            return self._pool.submit(task).result()
        except WorkerLostError as error:
            raise UsageError(f"{record['source']} cannot be read: {error}") from None

    def _build_index(self, source: str) -> Index:
        update_index(self._pool, index := Index(), source)
        return index


def _apply_to_record_scan[Value](function: Callable[[Scan], Value], items: list[Item], record: Record) -> Value:
    volume = find_record_volume(record, [volume for item in items for volume in open_item(item)])
    if not isinstance(volume, Scan):
        raise UsageError(f"{record['source']} cannot be read: {volume.reason}")
    return function(volume)
