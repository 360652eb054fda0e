"""Discovery of the scans to embed, with or without phase labels."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ct_phase.data.downloads import NoLabelsError, read_labeled_scans
from ct_phase.data.manifests import UNLABELED, LabeledScan
from ct_phase.data.slices import read_source_table
from ct_phase.errors import UsageError
from ct_phase.findings import ErrorCode
from ct_phase.scans.scan import Scan
from ct_phase.sources.discovery import find_items
from ct_phase.sources.registry import open_item
from ct_phase.utils.csv_tables import read_rows

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

logger = logging.getLogger(__name__)


def read_scans_to_embed(data_path: Path) -> list[LabeledScan]:
    """Return the labeled scans at `data_path` or, if it has no labels, all of its volumes with the phase `UNLABELED`.

    `data_path` is a scan, a directory or a table of paths. Raises `UsageError` if there is no CT volume.
    """
    is_table = data_path.suffix.lower() in _TABLE_SUFFIXES and not data_path.is_dir()
    try:
        if is_table or data_path.is_dir():
            return read_labeled_scans(data_path)
    except NoLabelsError:
        if is_table and "phase" in read_rows(data_path, ("path",))[0].cells:
            raise
    sources = read_source_table(data_path) if is_table else [(data_path, None)]
    scans = {scan.id: scan for path, patient in sources for scan in _iter_volumes(path, patient)}
    if not scans:
        raise UsageError(f"{data_path} contains no CT volume")
    logger.info("No phases were given, so every scan gets the phase %r", UNLABELED)
    return list(scans.values())


def _iter_volumes(path: Path, patient: str | None) -> Iterator[LabeledScan]:
    """Yield the volumes under `path`. If `patient` is None, each volume's study is used as its patient."""
    item_counts = Counter(item.source for item in find_items(path))
    for item in find_items(path):
        for candidate in open_item(item):
            origin = candidate.origin
            if isinstance(candidate, Scan):
                is_only_item = item_counts[item.source] == 1 and origin.source == item.source
                yield LabeledScan(
                    Path(origin.source),
                    patient or origin.study,
                    UNLABELED,
                    origin.series_uid,
                    origin.part,
                    item=None if is_only_item else item,
                )
            elif isinstance(candidate.cause.code, ErrorCode):
                logger.warning("Excluded: %s: %s", origin.source, candidate.reason)
