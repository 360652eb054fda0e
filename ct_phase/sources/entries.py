"""The entries that input sources list, and the items that the index groups them into."""

import json
from collections.abc import Sequence
from typing import NamedTuple, Self

from ct_phase.filesystem.files import File
from ct_phase.findings import Finding
from ct_phase.formats.dicom.frames import Frame, GroupingKeys, load_frames
from ct_phase.utils.hashing import compute_digest, compute_digest_sum

# The other kinds are the names of volume formats and of input sources.
DICOM_KIND, PROBLEM_KIND = "dicom", "problem"


class IndexEntry(NamedTuple):
    """What one batch of files, or one listing, contributes to one item."""

    key: str | None  # None for DICOM files, whose key is the checksum of their complete series
    kind: str
    source: str
    payload: str  # the data that the source needs to open the item
    series_number: int = 0
    frame_count: int = 0
    # Sums of per-file digests, so that they do not depend on batch boundaries.
    content_sum: int = 0
    location_sum: int = 0
    sample: str = ""  # with `digest_sum`, the parts of the item's checksum
    digest_sum: int = 0
    study_uid: str | None = None
    first_file: str | None = None  # the location, as JSON, of a file from which `grouping_keys` can be read again
    grouping_keys: GroupingKeys | None = None

    @classmethod
    def from_problem(cls, file: File, normalized_location: str, cause: Finding) -> Self:
        """Return the entry of a location that cannot be read, which becomes an `error` record."""
        key = compute_digest(normalized_location, cause.text)
        return cls(key, PROBLEM_KIND, str(file), json.dumps([file.location, *cause]), sample=key)

    @classmethod
    def from_remote(cls, key: str, kind: str, location: str, payload: str, server: str) -> Self:
        """Return the entry of an item that has no local files. `key` must change when its content does."""
        return cls(
            key,
            kind,
            location,
            payload,
            content_sum=compute_digest_sum([key]),
            location_sum=compute_digest_sum([server]),
            sample=key,
        )


class BatchEntries(NamedTuple):
    """The entries of one batch of files, or of one listing."""

    entries: Sequence[IndexEntry]
    ignored_count: int = 0  # files that belong to no entry


class FileBatch(NamedTuple):
    """A batch of files whose headers a worker reads."""

    files: list[File]
    is_explicit_input: bool = False  # if true, unrecognized files are reported instead of ignored
    is_unlisted_archive: bool = False  # if true, `files` is one archive, which the worker also lists
    key: str = ""  # assigned by the index


class Item(NamedTuple):
    """The unit of work. The id of each of its records is `key`, alone or with a hyphen and a suffix."""

    key: str
    kind: str
    source: str
    payloads: list[str]
    content_digest: str  # changes with the item's files, and with the release that reads them
    location_digest: str  # changes when the files move
    checksum: str  # equal for any copy of its files, in any release
    grouping_keys: list[GroupingKeys]  # for DICOM files, one for each payload
    legacy_key: str  # the key in releases up to 0.3.0, which for DICOM files depended on PatientID; never stored
    study_qualifier: str  # empty, unless another patient's items have the same study UID

    def load_frames(self) -> list[Frame]:
        """Return the frames of an item of DICOM files, or none for another kind."""
        payloads = zip(self.payloads, self.grouping_keys, strict=True) if self.kind == DICOM_KIND else ()
        return [frame for payload, keys in payloads for frame in load_frames(payload, keys)]
