"""A record's `stamp`, which lets a rerun detect whether the record is still current."""

import os
from typing import NamedTuple

from ct_phase.sources.entries import Item
from ct_phase.sources.registry import is_absolute_location
from ct_phase.utils.hashing import compute_digest


class Stamp(NamedTuple):
    """The state of an item's files when its records were computed."""

    content_digest: str
    location_digest: str
    working_directory_digest: str  # of the directory that a relative source is resolved against
    record_count: int  # of the item, so that a missing row is detectable
    checksum: str = ""  # equal for any copy of the item's files; empty in stamps of releases up to 0.3.0

    @classmethod
    def from_item(cls, item: Item, record_count: int) -> "Stamp":
        return cls(
            item.content_digest, item.location_digest, hash_working_directory(item.source), record_count, item.checksum
        )

    @classmethod
    def from_string(cls, text: str | None) -> "Stamp | None":
        """Parse `text`. Return None if it is empty or malformed, as after a user edits the cell."""
        match (text or "").split("-"):
            case content, location, working_directory, record_count, *checksum if (
                record_count.isdecimal() and len(checksum) <= 1
            ):
                return cls(content, location, working_directory, int(record_count), *checksum)
        return None

    def __str__(self) -> str:
        return "-".join(map(str, self)).removesuffix("-")


def hash_working_directory(source: str) -> str:
    """Return a short digest of the working directory, or "0" if `source` is absolute."""
    return "0" if is_absolute_location(source) else compute_digest(os.getcwd())[:8]
