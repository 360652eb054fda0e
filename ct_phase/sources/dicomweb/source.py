"""The input source for DICOMweb servers. Its dependencies are in the extra `pacs`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ct_phase.errors import UnreadableError, convert_error_to_finding, require_extra
from ct_phase.filesystem.files import File
from ct_phase.findings import ErrorCode, Finding
from ct_phase.scans.scan import Rejection, Scan
from ct_phase.sources.dicomweb.urls import DicomWebUrl
from ct_phase.sources.entries import BatchEntries, IndexEntry, Item
from ct_phase.sources.study_dates import DateRange
from ct_phase.utils.hashing import compute_digest

if TYPE_CHECKING:
    from ct_phase.formats.dicom.tags import Tags


class DicomWebSource:
    """The `InputSource` for http:// and https:// URLs."""

    name, has_local_files = "dicomweb", False

    def supports_location(self, location: str) -> bool:
        return location.lower().startswith(("http://", "https://"))

    def normalize_location(self, location: str) -> str:
        return str(DicomWebUrl.from_string(location))

    def has_location(self, location: str) -> bool:
        return True

    def is_location_deleted(self, location: str) -> bool:
        from ct_phase.sources.dicomweb.listing import is_series_deleted

        return is_series_deleted(location)

    def list_entries(self, locations: Sequence[str], study_dates: DateRange | None) -> Iterator[BatchEntries]:
        for url in dict.fromkeys(map(DicomWebUrl.from_string, locations)):
            yield BatchEntries(list(self._list_series(url, study_dates)))

    def open_item(self, item: Item) -> list[Scan | Rejection]:
        from ct_phase.formats.dicom.series import read_series
        from ct_phase.sources.dicomweb.frame_retrieval import RemotePixelReader
        from ct_phase.sources.dicomweb.metadata import retrieve_frame_headers

        frames = retrieve_frame_headers(DicomWebUrl.from_string(item.source), instance_count=int(item.payloads[0]))
        return read_series(frames, item.key, RemotePixelReader, item.source)

    def read_tags(self, file: File) -> "Tags":
        from ct_phase.sources.dicomweb.metadata import retrieve_instance_tags

        return retrieve_instance_tags(DicomWebUrl.from_string(file.path))

    def _list_series(self, url: DicomWebUrl, study_dates: DateRange | None) -> Iterator[IndexEntry]:
        require_extra("pacs")
        from ct_phase.sources.dicomweb.listing import list_ct_series

        try:
            instance_counts, truncation_reason = list_ct_series(url, study_dates)
        except UnreadableError as error:
            yield IndexEntry.from_problem(File(str(url)), str(url), convert_error_to_finding(error))
            return
        for series, instance_count in instance_counts.items():
            key = compute_digest(series.study_uid, series.series_uid, instance_count)
            yield IndexEntry.from_remote(key, self.name, str(series), str(instance_count), series.base_url)
        if truncation_reason:
            text = (
                f"the server's list of series may be incomplete: {truncation_reason}. "
                "Raise its limit on results, or audit it in parts with --study-date or by study"
            )
            yield IndexEntry.from_problem(File(str(url)), str(url), Finding(ErrorCode.INCOMPLETE_LISTING, text))
