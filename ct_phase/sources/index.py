"""Groups the files under given paths into items, each a series or a volume file. SQLite keeps memory use constant."""

import json
import os
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from ct_phase.filesystem.files import File
from ct_phase.formats.dicom.frames import GroupingKeys
from ct_phase.sources import index_schema
from ct_phase.sources.entries import DICOM_KIND, PROBLEM_KIND, BatchEntries, FileBatch, IndexEntry, Item
from ct_phase.sources.input_source import InputSource
from ct_phase.sources.registry import find_source
from ct_phase.sources.study_dates import DateRange
from ct_phase.utils.hashing import compute_digest
from ct_phase.version import VERSION

BatchReader = Callable[[Iterable[FileBatch]], Iterable[tuple[FileBatch, BatchEntries]]]


class Index:
    """The SQLite index of input items.

    With a `path`, the headers that were read persist after an interrupted run. Without one, the database is temporary.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._database = sqlite3.connect(path or "", timeout=0, check_same_thread=False)
        self._database.create_function("digest", -1, compute_digest, deterministic=True)
        self._database.executescript(index_schema.OPEN_DATABASE)
        if self._database.execute("PRAGMA user_version").fetchone()[0] != index_schema.SCHEMA_VERSION:
            self._database.executescript(index_schema.DROP_TABLES)
        self._database.executescript(index_schema.CREATE_TABLES)
        self._is_persistent = path is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._database.close()

    def update_items(
        self, paths: Sequence[str], read_batches: BatchReader, study_dates: DateRange | None = None
    ) -> None:
        """Update the index to the current content of `paths`, passing only new files to `read_batches`.

        `study_dates` restricts the listing of DICOMweb URLs, and raises UsageError with any other path.
        """
        # Read failed batches again, because the failure may have been transient.
        self._delete_batches(f"SELECT batch FROM batch_entries WHERE kind = '{PROBLEM_KIND}'")
        if self._is_persistent:
            self._restore_grouping_keys(read_batches)
        for batch, entries in read_batches(self._iter_new_batches(paths, study_dates)):
            self._store_batch(batch.key, entries)
        self._delete_batches("SELECT key FROM read_batches WHERE key NOT IN current_batches")
        self._database.executescript(index_schema.BUILD_ITEMS)

    @property
    def ignored_file_count(self) -> int:
        """The number of files that are neither a scan nor an error, such as text files and pictures."""
        return max(int(self._database.execute("SELECT total(ignored_count) FROM read_batches").fetchone()[0]), 0)

    def __len__(self) -> int:
        return self._database.execute("SELECT count(*) FROM items").fetchone()[0]

    def __iter__(self) -> Iterator[Item]:
        return map(self._load_item, self._database.execute(f"{index_schema.SELECT_ITEMS} ORDER BY rowid"))

    def find_item(self, key: str) -> Item | None:
        """Return the item whose `key` or `legacy_key` is `key`."""
        query = f"{index_schema.SELECT_ITEMS} WHERE key = ?"
        row = self._database.execute(query, (key,)).fetchone()
        if row is None and key in self.keys_by_legacy_key:
            return self.find_item(self.keys_by_legacy_key[key])
        return row and self._load_item(row)

    @cached_property
    def keys_by_legacy_key(self) -> dict[str, str]:
        """The current key of each DICOM file item, by its `Item.legacy_key`."""
        return dict(self._database.execute("SELECT digest(item, frame_count), key FROM items WHERE frame_count > 0"))

    def _load_item(self, row: tuple) -> Item:
        group_key, key, kind, source, frame_count, content_sum, location_sum, checksum, study_qualifier = row
        entries = self._database.execute(index_schema.SELECT_PAYLOADS, (group_key,)).fetchall()
        return Item(
            key,
            kind,
            os.fsdecode(source),
            payloads=[payload for payload, *_ in entries],
            content_digest=compute_digest(VERSION, content_sum),
            location_digest=compute_digest(location_sum)[:8],
            checksum=checksum,
            grouping_keys=[GroupingKeys(*keys) for _, *keys in entries if kind == DICOM_KIND],
            legacy_key=compute_digest(group_key, frame_count) if kind == DICOM_KIND else key,
            study_qualifier=study_qualifier,
        )

    def _restore_grouping_keys(self, read_batches: BatchReader) -> None:
        """Read one header of each entry that an interrupted run saved, because grouping keys are never saved."""
        batches = (
            FileBatch(list(map(File.from_location, json.loads(locations))), key=key)
            for key, locations in self._database.execute(index_schema.SELECT_FIRST_FILES).fetchall()
        )
        for _, entries in read_batches(batches):
            self._store_grouping_keys(entries.entries)
        self._delete_batches(index_schema.SELECT_BATCHES_WITHOUT_KEYS)

    def _iter_new_batches(self, paths: Sequence[str], study_dates: DateRange | None) -> Iterator[FileBatch]:
        """Store the entries that the sources list, and yield the batches of files that have not been read yet."""
        locations: dict[InputSource, list[str]] = defaultdict(list)
        for path in paths:
            locations[find_source(path)].append(path)
        for batch in (batch for source in locations for batch in source.list_entries(locations[source], study_dates)):
            versions = (
                [file.version for file in batch.files] if isinstance(batch, FileBatch) and self._is_persistent else None
            )
            if not self._register_batch(key := compute_digest(VERSION, os.getcwd(), batch, versions)):
                continue
            if isinstance(batch, FileBatch):
                yield batch._replace(key=key)
            else:
                self._store_batch(key, batch)

    def _register_batch(self, key: str) -> bool:
        """Register the batch `key` as part of this run, and return whether the batch still has to be read."""
        if not self._database.execute("INSERT OR IGNORE INTO current_batches VALUES (?)", (key,)).rowcount:
            return False  # the same path was given twice
        return not self._database.execute("SELECT 1 FROM read_batches WHERE key = ?", (key,)).fetchone()

    def _store_batch(self, batch_key: str, entries: BatchEntries) -> None:
        # Store `source` as bytes, because a file name need not be valid Unicode.
        rows = [
            (batch_key, os.fsencode(source), key, kind, *columns) for key, kind, source, *columns, _ in entries.entries
        ]
        with self._database:
            self._database.execute("INSERT INTO read_batches VALUES (?, ?)", (batch_key, entries.ignored_count))
            self._database.executemany(f"INSERT INTO batch_entries VALUES ({', '.join('?' * 13)})", rows)
            self._store_grouping_keys(entries.entries)

    def _store_grouping_keys(self, entries: Iterable[IndexEntry]) -> None:
        rows = [(entry.first_file, *entry.grouping_keys) for entry in entries if entry.grouping_keys]
        self._database.executemany("INSERT OR REPLACE INTO grouping_keys VALUES (?, ?, ?, ?)", rows)

    def _delete_batches(self, batches_query: str) -> None:
        with self._database:
            self._database.execute(f"DELETE FROM read_batches WHERE key IN ({batches_query})")
            self._database.execute("DELETE FROM batch_entries WHERE batch NOT IN (SELECT key FROM read_batches)")
