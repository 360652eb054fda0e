"""Digests for ids, directory names and cache keys."""

import hashlib
from collections.abc import Iterable


def compute_digest(*parts: object) -> str:
    """Return the first 16 hex digits of the SHA-256 of `ascii(parts)`.

    The digest is the same in every run. It is unsalted, so a short value such as a PatientID can be recovered from it
    by trying all candidates: never store or show the digest of a patient tag.
    """
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def compute_digest_sum(values: Iterable[object]) -> int:
    """Return an order-independent checksum of `values`. Checksums of several collections can be added."""
    return sum(int(compute_digest(value)[:10], 16) for value in values)
