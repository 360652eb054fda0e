"""Retrieves the metadata of every instance of a series (WADO-RS)."""

import io
import sys
from contextlib import suppress

from pydicom.uid import CTImageStorage, EnhancedCTImageStorage, LegacyConvertedEnhancedCTImageStorage

from ct_phase.errors import UnreadableError
from ct_phase.filesystem.files import File
from ct_phase.findings import ErrorCode
from ct_phase.formats.dicom.frames import Frame, PixelEncoding
from ct_phase.formats.dicom.headers import FrameReader
from ct_phase.formats.dicom.tags import ParsedFile, Tags
from ct_phase.sources.dicomweb.client import JsonDataset, RequestError, RetryPolicy, get_json
from ct_phase.sources.dicomweb.json_model import convert_to_tags
from ct_phase.sources.dicomweb.search import get_text, get_uid, search_all_pages
from ct_phase.sources.dicomweb.urls import DicomWebUrl

_CT_IMAGE_CLASSES = (CTImageStorage, EnhancedCTImageStorage, LegacyConvertedEnhancedCTImageStorage)
# Every CT image has these. A server that responds from its database, not from the files, omits some.
_REQUIRED_KEYWORDS = ("Rows", "Columns", "BitsAllocated", "PixelRepresentation")
_RESCALE_KEYWORDS = ("RescaleIntercept", "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")


def retrieve_frame_headers(series: DicomWebUrl, instance_count: int) -> list[Frame]:
    """Return the frames of `series`, for which the listing reported `instance_count` instances (0 if unknown).

    Raises UnreadableError unless the server returns complete metadata for at least that many instances.
    """
    reader, frames = FrameReader(), []
    for uid, metadata in _retrieve_series_metadata(series, instance_count).items():
        # There is no file that could be truncated, so the pixel data is given the maximum length.
        parsed = ParsedFile(
            convert_to_tags(metadata), PixelEncoding.LITTLE_ENDIAN, 0, sys.maxsize, io.BytesIO(), sys.maxsize
        )
        frames += reader.extract_frames(File(str(series._replace(instance_uid=uid))), parsed)
    return frames


def retrieve_instance_tags(instance: DicomWebUrl) -> Tags:
    return convert_to_tags(_retrieve_instance_metadata(instance))


def count_instances(series: DicomWebUrl) -> int:
    """Count the instances of a series that has no count in the listing. Return 0 if the requests fail."""
    with suppress(RequestError):
        return len(_search_instance_uids(series)) or len(get_json(f"{series}/metadata").datasets)
    return 0


def _retrieve_series_metadata(series: DicomWebUrl, instance_count: int) -> dict[str, JsonDataset]:
    """Return metadata by SOPInstanceUID. Whatever the series resource omits is requested per instance."""
    error_detail = ""
    try:
        response = get_json(f"{series}/metadata", retry=RetryPolicy.WHILE_BUSY)
        instances = {get_uid(metadata, "SOPInstanceUID"): metadata for metadata in response.datasets}
    except RequestError as error:
        if not error.is_specific_to_request:
            raise
        instances, error_detail = {}, f" ({error})"
    instances.pop("", None)
    if len(instances) < max(instance_count, 1):
        instances = {uid: {} for uid in _search_instance_uids(series)} | instances
    if len(instances) < max(instance_count, 1):
        message = f"the server gives metadata for {len(instances):,} of its {instance_count or 'listed'} instances"
        raise UnreadableError(message + error_detail, ErrorCode.UNREACHABLE)

    for uid, metadata in instances.items():
        if _find_missing_keywords(metadata) or not _has_rescale(metadata):
            instances[uid] = metadata = _retrieve_instance_metadata(series._replace(instance_uid=uid))
        if missing_keywords := _find_missing_keywords(metadata):
            raise UnreadableError(f"the server's metadata lacks {', '.join(missing_keywords)}", ErrorCode.UNREACHABLE)
    return instances


def _retrieve_instance_metadata(instance: DicomWebUrl) -> JsonDataset:
    return next(iter(get_json(f"{instance}/metadata").datasets), {})


def _search_instance_uids(series: DicomWebUrl) -> list[str]:
    with suppress(RequestError):
        matches = search_all_pages(f"{series}/instances", {}, RetryPolicy.ONCE).matches
        return [uid for match in matches if (uid := get_uid(match, "SOPInstanceUID"))]
    return []


def _is_non_ct_object(metadata: JsonDataset) -> bool:
    """Return whether the instance is known not to be a CT image. A CT series may also hold reports and raw data."""
    sop_class = get_text(metadata, "SOPClassUID")
    return bool(sop_class) and sop_class not in _CT_IMAGE_CLASSES


def _find_missing_keywords(metadata: JsonDataset) -> list[str]:
    return [] if _is_non_ct_object(metadata) else [key for key in _REQUIRED_KEYWORDS if not get_text(metadata, key)]


def _has_rescale(metadata: JsonDataset) -> bool:
    return _is_non_ct_object(metadata) or any(map(convert_to_tags(metadata).has_element, _RESCALE_KEYWORDS))
