"""Extracts the frame metadata of one DICOM file, single-frame or enhanced, without decoding pixels."""

import os
from typing import IO

from ct_phase.errors import UnreadableError
from ct_phase.filesystem import limits
from ct_phase.filesystem.files import File
from ct_phase.formats.dicom import image_types, spectral
from ct_phase.formats.dicom.codecs import SEQUENCE_DELIMITER_TAG
from ct_phase.formats.dicom.frames import Frame, GroupingKeys, Header, PixelEncoding, is_real_uid
from ct_phase.formats.dicom.tags import UNDEFINED_LENGTH, HeaderParser, ParsedFile, Tags
from ct_phase.formats.dicom.times import parse_acquisition_datetime, parse_content_time_s, parse_injection_time_s
from ct_phase.utils.hashing import compute_digest

# Every keyword that `_build_header` reads, directly or through the modules that it calls.
_HEADER_KEYWORDS = (
    *("StudyInstanceUID", "SeriesInstanceUID", "SeriesNumber", "SeriesDescription", "PatientID"),
    *("SpecificCharacterSet", "Modality", "SOPClassUID", "MediaStorageSOPClassUID", "ImageType", "FrameType"),
    *("Rows", "Columns", "ImageOrientationPatient", "PixelSpacing", "SpacingBetweenSlices", "SliceThickness"),
    *("SamplesPerPixel", "PhotometricInterpretation", "BitsAllocated", "BitsStored", "PixelRepresentation"),
    *("PixelPaddingValue", "PixelPaddingRangeLimit", "NumberOfFrames", "RescaleType", "ImageComments"),
    *("VolumeBasedCalculationTechnique", "ContrastBolusStartTime"),
)


class FrameReader:
    """A reader of consecutive files that reuses the previous `Header` while the tags that it depends on are equal."""

    def __init__(self) -> None:
        self._parser = HeaderParser()
        self._cached_header: tuple[object, Header] | None = None

    def read_frames(self, file: File, stream: IO[bytes]) -> list[Frame]:
        """Parse `stream`, the open content of `file`, and return its frames."""
        return self.extract_frames(file, self._parser.parse_file(stream, file.size))

    def extract_frames(self, file: File, parsed: ParsedFile) -> list[Frame]:
        """Return the frames of `parsed`, or [] for a DICOMDIR.

        Raises UnreadableError if a CT image lacks pixel data, exceeds the size limits or has inconsistent frame counts.
        """
        if image_types.is_dicomdir(parsed.tags):
            return []
        per_frame_tags = _get_per_frame_tags(parsed.tags)
        header = self._get_header(per_frame_tags[0], file, parsed.pixel_encoding)
        if header.skip_reason and (len(per_frame_tags) == 1 or parsed.pixel_offset is None):
            return [Frame(header, file)]
        if parsed.pixel_offset is None:
            raise UnreadableError("it ends before its pixel data: it is truncated, or holds only a header")
        limits.check_dimensions(header.rows, header.columns, header.number_of_frames, header.bits_allocated // 8)
        if len(per_frame_tags) != header.number_of_frames:
            raise UnreadableError(f"it has {header.number_of_frames} frames but positions for {len(per_frame_tags)}")
        complete_frame_count = _count_complete_frames(parsed, header)
        return [
            _build_frame(
                self._get_header(tags, file, parsed.pixel_encoding),
                file,
                tags,
                frame_index,
                parsed,
                frame_index < complete_frame_count,
            )
            for frame_index, tags in enumerate(per_frame_tags)
        ]

    def _get_header(self, tags: Tags, file: File, pixel_encoding: PixelEncoding) -> Header:
        derived_values = tags.has_element("ModalityLUTSequence"), spectral.get_declared_energy_kev(tags)
        cache_key = (
            file.directory,
            pixel_encoding,
            bool(tags.get_bytes("ImagePositionPatient")),
            *derived_values,
            *map(tags.get_bytes, _HEADER_KEYWORDS),
        )
        if self._cached_header is None or self._cached_header[0] != cache_key:
            self._cached_header = cache_key, _build_header(tags, file, pixel_encoding)
        return self._cached_header[1]


def compute_patient_key(tags: Tags) -> str | None:
    """Return the digest of PatientID, or None if the tag is empty."""
    return compute_digest(tags.get_ascii("PatientID")) if tags.get_ascii("PatientID") else None


def _get_per_frame_tags(tags: Tags) -> list[Tags]:
    for shared_groups in tags.get_sequence_items("SharedFunctionalGroupsSequence")[:1]:
        tags = tags.merge_functional_groups(shared_groups)
    return [
        tags.merge_functional_groups(groups) for groups in tags.get_sequence_items("PerFrameFunctionalGroupsSequence")
    ] or [tags]


def _build_header(tags: Tags, file: File, pixel_encoding: PixelEncoding) -> Header:
    study_uid, series_uid = tags.get_ascii("StudyInstanceUID"), tags.get_ascii("SeriesInstanceUID")
    series_number, description = tags.get_integer("SeriesNumber"), tags.get_text("SeriesDescription")
    # Only a well-formed UID may group files across directories. The other key fields separate series to which an
    # anonymizer gave the same UID.
    series_scope = () if is_real_uid(series_uid) else (os.path.abspath(file.directory), description)
    bits_allocated = tags.get_unsigned("BitsAllocated") or 16
    pixel_spacing_mm = tags.get_decimals("PixelSpacing", 2)
    orientation = tags.get_decimals("ImageOrientationPatient", 6)
    skip_reason = image_types.find_skip_reason(tags)
    # Slices with a series UID each are often in separate directories, so the merge key includes the directory only if
    # the study UID is malformed.
    study_scope = study_uid if is_real_uid(study_uid) else (study_uid, os.path.abspath(file.directory))
    merge_fields = (
        study_scope,
        tags.get_ascii("PatientID"),
        series_number,
        description,
        pixel_spacing_mm,
        tags.get_unsigned("Rows"),
    )
    return Header(
        grouping_keys=GroupingKeys(
            series_key=compute_digest(study_uid, series_uid, series_number, tags.get_ascii("PatientID"), *series_scope),
            merge_key=compute_digest(*merge_fields) if series_uid and not skip_reason else None,
            patient_key=compute_patient_key(tags),
        ),
        study_uid=study_uid if is_real_uid(study_uid) else None,
        series_uid=series_uid if is_real_uid(series_uid) else None,
        series_number=series_number,
        series_description=description or None,
        skip_reason=skip_reason,
        rows=tags.get_unsigned("Rows") or 0,
        columns=tags.get_unsigned("Columns") or 0,
        orientation=orientation if orientation and any(orientation) else None,
        pixel_spacing_mm=pixel_spacing_mm if pixel_spacing_mm and min(pixel_spacing_mm) > 0 else None,
        slice_spacing_mm=abs(tags.get_decimal("SpacingBetweenSlices") or tags.get_decimal("SliceThickness") or 0)
        or None,
        pixel_encoding=pixel_encoding,
        bits_allocated=bits_allocated,
        bits_stored=tags.get_unsigned("BitsStored") or bits_allocated,
        is_signed=bool(tags.get_unsigned("PixelRepresentation")),
        padding_range=_parse_padding_range(tags),
        has_lookup_table=tags.get_first_item("ModalityLUTSequence") is not None,
        number_of_frames=tags.get_integer("NumberOfFrames") or 1,
        spectral_fields=tuple(spectral.parse_spectral_properties(tags)),
        injection_time_s=parse_injection_time_s(tags),
        sop_class_uid=tags.get_ascii("SOPClassUID"),
    )


def _parse_padding_range(tags: Tags) -> tuple[int, int] | None:
    """Return the minimum and maximum padding value, or None if there is no PixelPaddingValue.

    Both tags are stored values with the pixels' signedness, and either may be the lower (PS3.3 C.7.5.1.1.2).
    """
    if (value := tags.get_unsigned("PixelPaddingValue")) is None:
        return None
    limit = tags.get_unsigned("PixelPaddingRangeLimit")
    bounds = [value, value if limit is None else limit]
    if tags.get_unsigned("PixelRepresentation"):
        bounds = [bound - 2**16 if bound >= 2**15 else bound for bound in bounds]
    return min(bounds), max(bounds)


def _build_frame(
    header: Header, file: File, tags: Tags, frame_index: int, parsed: ParsedFile, is_complete: bool
) -> Frame:
    date_ordinal, time_s = parse_acquisition_datetime(tags)
    temporal_position = tags.get_unsigned("TemporalPositionIndex") or tags.get_integer("TemporalPositionIdentifier")
    return Frame(
        header,
        file,
        frame_index=frame_index,
        pixel_offset=parsed.pixel_offset or 0,
        instance_uid=tags.get_ascii("SOPInstanceUID"),
        position_mm=tags.get_decimals("ImagePositionPatient", 3),
        slice_location_mm=tags.get_decimal("SliceLocation"),
        instance_number=tags.get_integer("InstanceNumber"),
        acquisition_key=(
            tags.get_unsigned("FrameAcquisitionNumber") or tags.get_integer("AcquisitionNumber") or 0,
            temporal_position or 0,
        ),
        stack_id=tags.get_ascii("StackID"),
        date_ordinal=date_ordinal,
        acquisition_time_s=time_s,
        content_time_s=parse_content_time_s(tags) if time_s is None else None,
        slope=tags.get_decimal("RescaleSlope") or 1.0,
        intercept=tags.get_decimal("RescaleIntercept") or 0.0,
        damage_reason=None if is_complete else "it is truncated",
    )


def _count_complete_frames(parsed: ParsedFile, header: Header) -> int:
    """Count the complete frames, so that a truncated file is reported even if it is never sampled."""
    stream, available_bytes = parsed.stream, parsed.stream_size - (parsed.pixel_offset or 0)
    if parsed.pixel_length != UNDEFINED_LENGTH:
        return min(available_bytes, parsed.pixel_length) * 8 // (header.rows * header.columns * header.bits_allocated)
    if header.number_of_frames > 1:
        return header.number_of_frames  # missing frames are detected when they are decoded
    stream.seek(max(parsed.stream_size - 2**12, 0))
    if SEQUENCE_DELIMITER_TAG in stream.read():
        return 1
    stream.seek(parsed.pixel_offset or 0)  # other elements may follow the pixel data
    return int(SEQUENCE_DELIMITER_TAG in stream.read(min(available_bytes, limits.MAX_IN_MEMORY_BYTES)))
