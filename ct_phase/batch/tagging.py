"""Adds user-requested DICOM header fields to records and to result files."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ct_phase.inference.indexing import read_origins
from ct_phase.records.record import Record
from ct_phase.results.serializers import ResultRow
from ct_phase.results.writer import ResultWriter
from ct_phase.sources.index import Index
from ct_phase.workers.pool import Pool


class TaggedRows(NamedTuple):
    """The result of `add_tags_to_rows`."""

    rows: list[ResultRow]
    overwritten_rows: list[ResultRow]  # the original rows in which a tag replaced a different value


def parse_tag_keywords(names: str | Sequence[str]) -> list[str]:
    """Return the DICOM keywords that `names` specify."""
    if not names:
        return []
    from ct_phase.sources.requested_tags import resolve_keywords  # without tags, this process needs no pydicom

    return resolve_keywords([names] if isinstance(names, str) else names)


def add_tags_to_records(records: Iterable[Record], keywords: Sequence[str]) -> Iterator[Record]:
    """Yield `records`, each updated in place with the header values of `keywords`."""
    for record in records:
        if keywords:
            from ct_phase.sources.requested_tags import read_tags

            record.update(read_tags(record.origin, keywords))
        yield record


def add_tags_to_rows(
    writer: ResultWriter, rows: Sequence[ResultRow], keywords: Sequence[str], pool: Pool, index: Index
) -> TaggedRows:
    """Return `rows` with the header values of `keywords` as user columns, read again for every volume in `index`."""
    from ct_phase.sources.requested_tags import read_tags

    tags_by_id = {
        origin.id: read_tags(origin, keywords) for _, origins in read_origins(pool, index) for origin in origins
    }
    tagged = TaggedRows([], [])
    for row in rows:
        tags = {
            keyword: writer.escape_user_cell(value)
            for keyword, value in tags_by_id.get(row.record["id"], {}).items()
            if value
        }
        if any(row.user_columns.get(keyword) not in (None, value) for keyword, value in tags.items()):
            tagged.overwritten_rows.append(row)
        tagged.rows.append(ResultRow(row.record, dict.fromkeys(keywords) | row.user_columns | tags))
    return tagged
