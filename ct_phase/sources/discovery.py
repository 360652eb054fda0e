"""Finds the scans under given paths in the current process, without workers."""

from collections.abc import Iterator

from ct_phase.filesystem.walking import PathLike, convert_paths_to_strings
from ct_phase.scans.scan import Rejection, Scan
from ct_phase.sources.detection import read_batch_entries
from ct_phase.sources.entries import Item
from ct_phase.sources.index import Index
from ct_phase.sources.registry import open_item


def find_scans(*paths: PathLike) -> Iterator[Scan | Rejection]:
    """Yield every volume under `paths`, or a `Rejection` if it is unreadable or not CT. No pixels are decoded."""
    for item in find_items(*paths):
        yield from open_item(item)


def find_items(*paths: PathLike) -> Iterator[Item]:
    """Yield the items under `paths`, using a temporary index."""
    with Index() as index:
        index.update_items(
            convert_paths_to_strings(paths), lambda batches: ((batch, read_batch_entries(batch)) for batch in batches)
        )
        yield from index
