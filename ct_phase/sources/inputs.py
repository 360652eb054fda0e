"""Opens the scans in a single input, for callers that need pixels instead of records."""

import os

from ct_phase.errors import UsageError
from ct_phase.findings import ErrorCode
from ct_phase.scans.scan import Rejection, Scan
from ct_phase.sources.discovery import find_scans
from ct_phase.sources.in_memory import open_in_memory


def open_scans(value: object) -> list[Scan]:
    """Return the scans in `value`, a path or an in-memory input such as a nibabel image.

    Non-CT objects such as localizers are excluded. Raises UsageError if anything is unreadable, or if there is no scan.
    """
    volumes = list(find_scans(value)) if isinstance(value, str | os.PathLike) else open_in_memory(value)
    scans = [volume for volume in volumes if isinstance(volume, Scan)]
    for rejection in (volume for volume in volumes if isinstance(volume, Rejection)):
        if isinstance(rejection.cause.code, ErrorCode) or not scans:
            raise UsageError(f"{rejection.origin.source} contains no usable CT volume: {rejection.reason}")
    if not scans:
        raise UsageError(f"{value} contains no scan")
    return scans
