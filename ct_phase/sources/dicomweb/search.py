"""Pages through a QIDO-RS search (PS3.18 8.3.4.4), and detects servers whose paging is incomplete."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

from pydicom.datadict import keyword_dict

from ct_phase.sources.dicomweb.client import JsonDataset, RequestError, RetryPolicy, get_json

PAGE_SIZE = 200  # Azure's DICOM service rejects a higher limit
IGNORES_OFFSET = "it ignores offset"  # the single page may be either complete or capped

_MAX_SEARCH_ATTEMPTS = 3
# Warning 299 also reports harmless conditions, such as no fuzzy matching. Older editions of PS3.18 say "exceeded".
_MORE_RESULTS_WARNING = re.compile(r"\b299\b.*(additional|more|exceed|truncat|maximum|limit|incomplete)", re.IGNORECASE)


class SearchResult(NamedTuple):
    """The matches of all pages of a search."""

    matches: list[JsonDataset]  # distinct
    truncation_reason: str | None  # the evidence, if any, that the server has more


def search_all_pages(url: str, query: Mapping[str, Any], retry: RetryPolicy = RetryPolicy.ALWAYS) -> SearchResult:
    """Return every match that paging reaches. A server may still cap a search without any sign of it."""
    matches: dict[tuple[str, ...], JsonDataset] = {}
    for _ in range(_MAX_SEARCH_ATTEMPTS):
        row_count, truncation_reason = _read_pages(url, query, retry, matches)
        # Pages overlap, and so may skip matches, if the server's order changes between requests.
        if truncation_reason or len(matches) >= row_count:
            return SearchResult(list(matches.values()), truncation_reason)
    return SearchResult(list(matches.values()), "its pages overlap, so their order is not stable")


def has_match_at_offset(url: str, query: Mapping[str, Any], offset: int) -> bool | None:
    """Return whether the search has a match at index `offset`, or None if the server does not offer the search."""
    with suppress(RequestError):
        return bool(get_json(url, {**query, "limit": 1, "offset": offset}, RetryPolicy.ONCE).datasets)
    return None


def get_text(dataset: JsonDataset, keyword: str) -> str:
    """Return the values of an attribute, joined with backslashes; empty if it is missing."""
    values = dataset.get(f"{keyword_dict[keyword]:08X}", {}).get("Value") or []
    return "\\".join(str(value) for value in values if value is not None).strip("\0 ")


def get_uid(dataset: JsonDataset, keyword: str) -> str:
    """Return a UID as one segment of a URL."""
    return quote(get_text(dataset, keyword), safe="")


def get_count(dataset: JsonDataset, keyword: str) -> int | None:
    return int(text) if (text := get_text(dataset, keyword)).isdecimal() else None


def _read_pages(
    url: str, query: Mapping[str, Any], retry: RetryPolicy, matches: dict[tuple[str, ...], JsonDataset]
) -> tuple[int, str | None]:
    """Add the pages to `matches`. Return the number of rows, and the evidence of truncation."""
    seen_keys: set[tuple[str, ...]] = set()
    offset, has_more = 0, False
    while True:  # a short page is not the end, because the server may have a smaller page size
        try:
            page, warning = get_json(url, {**query, "limit": PAGE_SIZE, "offset": offset}, retry)
        except RequestError as error:
            if not offset:
                raise
            return offset, f"at offset {offset:,}, {error}"
        keys = [tuple(get_uid(row, f"{level}InstanceUID") for level in ("Study", "Series", "SOP")) for row in page]
        if not page:
            has_more |= bool(_MORE_RESULTS_WARNING.search(warning))
            return offset, "it warns of more results, but does not return them" if has_more else None
        if seen_keys.issuperset(keys):
            return offset, IGNORES_OFFSET
        offset += len(set(keys))
        has_more = bool(_MORE_RESULTS_WARNING.search(warning))
        seen_keys.update(keys)
        matches.update(zip(keys, page, strict=True))
