"""The interface of an input source."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from ct_phase.filesystem.files import File
from ct_phase.scans.scan import Rejection, Scan
from ct_phase.sources.entries import BatchEntries, FileBatch, Item
from ct_phase.sources.study_dates import DateRange

if TYPE_CHECKING:
    from ct_phase.formats.dicom.tags import Tags


class InputSource(Protocol):
    """A provider of input items. A location is what a user passes as a path, and what a record holds as its `source`.

    A source imports its readers inside its methods, because the parent process starts without pydicom and nibabel.
    """

    name: str
    has_local_files: bool

    def supports_location(self, location: str) -> bool:
        """Return whether this source handles `location`, based on the string alone."""

    def normalize_location(self, location: str) -> str:
        """Return the absolute form of `location`."""

    def has_location(self, location: str) -> bool:
        """Return whether `location` exists, as far as can be determined without a network request."""

    def is_location_deleted(self, location: str) -> bool:
        """Return whether there is evidence that a volume missing from a listing was deleted from `location`."""

    def list_entries(
        self, locations: Sequence[str], study_dates: DateRange | None
    ) -> Iterator[BatchEntries | FileBatch]:
        """Yield the entries under `locations`, or batches of files for workers to read."""

    def open_item(self, item: Item) -> list[Scan | Rejection]:
        """Return the volumes of `item`, without decoding pixels. An exception becomes an `error` record."""

    def read_tags(self, file: File) -> "Tags":
        """Return the header tags of `file`, one of the files in a DICOM volume's origin."""
