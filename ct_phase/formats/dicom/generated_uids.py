"""The UIDs of the copies and reports that the service generates."""

import hashlib
import uuid

# The UIDs are UUIDs under the root 2.25 (PS3.5 B.2), of version 8, whose bits are custom (RFC 9562).
_UID_ROOT = "2.25."
_UUID_PREFIX = "c7f4a5e0-3b1d-8"


def generate_uid(*parts: object) -> str:
    """Return a UID that is deterministic in `parts`, so that a destination recognizes an instance sent twice."""
    digest = hashlib.sha256(ascii(parts).encode()).hexdigest()
    return f"{_UID_ROOT}{uuid.UUID(f'{_UUID_PREFIX}{digest[:3]}-8{digest[3:6]}-{digest[6:18]}').int}"


def is_generated_uid(uid: str) -> bool:
    """Return whether `uid` has the form that `generate_uid` returns."""
    uuid_digits = uid.removeprefix(_UID_ROOT)
    is_uuid = uid.startswith(_UID_ROOT) and uuid_digits.isdecimal() and int(uuid_digits) < 2**128
    return is_uuid and str(uuid.UUID(int=int(uuid_digits))).startswith(_UUID_PREFIX)
