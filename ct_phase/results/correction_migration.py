"""Identifies the volumes of corrections that have no checksum: rows typed by a user, or written by release 0.3.0."""

import logging
from collections.abc import Sequence

from ct_phase.filesystem.walking import is_existing_path
from ct_phase.records.matching import MatchKey, VolumeMatcher
from ct_phase.records.record import Record
from ct_phase.results.corrections import CorrectionRow, Corrections
from ct_phase.sources.registry import find_source

logger = logging.getLogger(__name__)


def migrate_corrections(corrections: Corrections, records: Sequence[Record], previous: Sequence[Record] = ()) -> bool:
    """Add checksums to rows that match none of `records` by id, by reading the headers of their volumes.

    `previous` are stored records, which may give the source of such an id. Return whether any row changed.
    """
    current_matcher, previous_matcher = VolumeMatcher(records), VolumeMatcher(previous)
    rows = [row for row in corrections.rows_with_correction if not row.has_checksum]
    matches = {row: current_matcher.find_candidates(row.identity, [MatchKey.ID]) for row in rows}

    def find_sources(row: CorrectionRow) -> list[str | None]:
        related = current_matcher.find_candidates(row.identity, [MatchKey.SERIES])
        related += previous_matcher.find_candidates(row.identity, [MatchKey.ID])
        return [row.identity.source, *(record["source"] for record in related)]

    sources_by_row = [find_sources(row) for row in rows if not matches[row]]
    sources = {source for sources in sources_by_row for source in sources}
    # An id without a source can belong to any series. But if any series id matches, the file is not from an older
    # release.
    has_current_ids = any(record["series_number"] is not None for records in matches.values() for record in records)
    if [None] in sources_by_row and not has_current_ids:
        sources |= {
            record["source"] for record in records if record["series_number"] is not None or record["study_uid"]
        }
    paths = sorted(
        source for source in sources if source and find_source(source).has_local_files and is_existing_path(source)
    )
    if not paths:
        return False

    from ct_phase.sources.discovery import find_items  # only a migration needs pydicom in this process

    logger.info("Reading headers under %s path(s), to match corrections that have no checksum", f"{len(paths):,}")
    return corrections.add_checksums(find_items(*paths))
