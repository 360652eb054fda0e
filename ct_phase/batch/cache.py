"""Reuses the rows of a previous run whose files have not changed, and classifies the rest."""

import logging
from collections.abc import Iterable, Iterator

from ct_phase.findings import WarningCode
from ct_phase.inference.engine import Engine
from ct_phase.inference.indexing import read_origins
from ct_phase.records.matching import MatchKey, VolumeIdentity, VolumeMatcher, replace_item_key
from ct_phase.records.record import ERROR, Record
from ct_phase.records.stamps import Stamp
from ct_phase.scans.scan import Origin
from ct_phase.sources.entries import Item
from ct_phase.sources.index import Index
from ct_phase.sources.registry import has_location

logger = logging.getLogger(__name__)


class ResultCache:
    """The `records` of a previous run. If several have the same id, the last one is used."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._records_by_id = {record["id"]: record for record in records}
        self._matcher = VolumeMatcher(self._records_by_id.values())

    def has_record(self, record: Record) -> bool:
        """Return whether the cache contains a record equal to `record`."""
        return self._records_by_id.get(record["id"]) == record

    def iter_current_records(self, engine: Engine, index: Index, needs_origins: bool) -> Iterator[list[Record]]:
        """Yield the records of each item in `index`, classifying only items that are new, changed or were errors.

        Without `needs_origins`, an item that has not moved is not opened, so its records have no `origin` yet.
        """
        unclassified_keys, records_to_locate = set(), {}
        for item in index:
            if not (records := self._find_reusable_records(item)):
                unclassified_keys.add(item.key)
            elif needs_origins or _has_moved(item, records):
                records_to_locate[item.key] = records
            else:
                yield records
        for item, origins in read_origins(engine.pool, (item for item in index if item.key in records_to_locate)):
            if records := _update_record_locations(records_to_locate[item.key], item, origins):
                yield records
            else:
                unclassified_keys.add(item.key)
        if self._records_by_id and unclassified_keys:
            logger.info("Classifying %s series that are new, changed, or were errors", f"{len(unclassified_keys):,}")
        unclassified = (item for item in index if item.key in unclassified_keys)
        for results in engine.classify_items(unclassified, total=len(unclassified_keys)):
            yield [result.record for result in results]

    def _find_reusable_records(self, item: Item) -> list[Record]:
        """Return the records of the files of `item`, at any previous location; empty if it must be classified."""
        current = VolumeIdentity.from_item(item)

        def find_unchanged_records(key: MatchKey) -> list[Record]:
            records = self._matcher.find_item(current, [key])
            return [record for record in records if current.has_same_files(VolumeIdentity.from_row(record))]

        # The id of a volume file changes when it moves.
        records = find_unchanged_records(MatchKey.ID) or [
            r for r in find_unchanged_records(MatchKey.CONTENT) if not has_source(r)
        ]
        is_complete = all(_get_stamp(record).record_count == len(records) for record in records)
        return records if is_complete and not any(map(_is_retryable, records)) else []


def has_source(record: Record) -> bool:
    """Return whether the record's `source` exists, as seen from the current working directory."""
    return not VolumeIdentity.from_row(record).is_relative_to_other_directory and has_location(record["source"])


def _has_moved(item: Item, records: list[Record]) -> bool:
    has_same_location = all(
        (record["id"], _get_stamp(record).location_digest)
        == (replace_item_key(record["id"], item.key), item.location_digest)
        for record in records
    )
    # A spreadsheet corrupts a source with characters that its encoding lacks.
    return not (has_same_location and all(map(has_source, records)))


def _update_record_locations(records: list[Record], item: Item, origins: list[Origin]) -> list[Record]:
    """Return `records` with the ids and sources of `origins`; an empty list if those are other volumes."""
    records_by_id = {replace_item_key(record["id"], item.key): record for record in records}
    if records_by_id.keys() != {origin.id for origin in origins}:
        return []
    stamp = {"stamp": str(Stamp.from_item(item, len(origins)))}
    return [Record.from_origin(origin, records_by_id[origin.id] | stamp) for origin in origins]


def _get_stamp(record: Record) -> Stamp:
    stamp = Stamp.from_string(record["stamp"])
    assert stamp
    return stamp


def _is_retryable(record: Record) -> bool:
    """Return whether `record` may result from a transient outage, which causes an error or missing slices."""
    return record["status"] == ERROR or WarningCode.DAMAGED_SLICES in record["codes"]
