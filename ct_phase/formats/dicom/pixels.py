"""Decodes DICOM frames to Hounsfield units."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import groupby

import numpy as np

from ct_phase.errors import UnreadableError, convert_error_to_finding, is_internal_error
from ct_phase.filesystem.files import File
from ct_phase.findings import ErrorCode, Finding, WarningCode
from ct_phase.formats.dicom import codecs
from ct_phase.formats.dicom.frames import Frame, Header, PixelEncoding
from ct_phase.formats.dicom.tags import HeaderParser, Tags
from ct_phase.formats.registration_fill import FillFilter, StoredPlane
from ct_phase.formats.signedness import is_sign_extended, unwrap_negative_values
from ct_phase.scans.plane_stack import Decoder
from ct_phase.scans.scan import AIR_HU

_LONGITUDINAL_COSINE_THRESHOLD = 0.7  # within about 45 degrees of the body axis


def create_volume_decoder(frames: Sequence[Frame], reader_class: "type[PixelReader]") -> Decoder:
    """Return the decoder of the volume that `frames` form. It also handles zero-filled regions."""
    read_planes = partial(decode_frames, frames, reader_class)
    fill_filter = FillFilter(read_planes, len(frames), _is_axial(frames[0].header), is_in_file_order=False)
    return partial(_decode_volume_frames, fill_filter, frames, reader_class)


def _decode_volume_frames(
    fill_filter: FillFilter, frames: Sequence[Frame], reader_class: "type[PixelReader]", indices: Sequence[int]
) -> Iterator[tuple[int, np.ndarray] | Finding]:
    return fill_filter.filter_planes(decode_frames(frames, reader_class, indices))


def decode_frames(
    frames: Sequence[Frame], reader_class: "type[PixelReader]", indices: Sequence[int]
) -> Iterator[StoredPlane | Finding]:
    """Yield a plane for each of `indices` into `frames`, in file order, or a finding for a damaged file.

    Raises UnreadableError if a server is unreachable.
    """
    ordered_indices = sorted(indices, key=lambda index: (str(frames[index].file), frames[index].frame_index))
    parser = HeaderParser()
    for file, file_indices in groupby(ordered_indices, key=lambda index: frames[index].file):
        try:
            with ExitStack() as open_files:
                reader = None
                for index in file_indices:
                    reader = reader or reader_class(frames[index], parser, open_files)
                    stored_values = reader.read_stored_values(frames[index])
                    yield StoredPlane(index, stored_values, reader.convert_to_hu(stored_values, frames[index]))
        except Exception as error:
            if isinstance(error, UnreadableError) and error.code is ErrorCode.UNREACHABLE:
                raise  # the retries are exhausted, and the next frame would fail in the same way
            if is_internal_error(error):
                raise
            yield create_damage_finding(file, convert_error_to_finding(error).text)


def create_damage_finding(file: File, cause: str) -> Finding:
    """Return the warning that `file` was excluded because of `cause`."""
    return Finding(WarningCode.DAMAGED_SLICES, f"{file.name} was left out: {cause}")


class PixelReader:
    """The base class of readers for the DICOM instance of `frame`. A subclass may open files on `open_files`."""

    def __init__(self, frame: Frame, parser: HeaderParser, open_files: ExitStack) -> None:
        self._header = frame.header
        self._lookup_table: Tags | None = None

    def read_stored_values(self, frame: Frame) -> np.ndarray:
        """Return the stored values of `frame`, with the shape (rows, columns). Raises UnreadableError if invalid."""
        header = self._header
        if header.pixel_encoding == PixelEncoding.PRIVATE or header.bits_allocated not in (16, 32):
            raise UnreadableError("its transfer syntax or its depth is not supported", ErrorCode.UNSUPPORTED)
        dtype = np.dtype(f"{'i' if header.is_signed else 'u'}{header.bits_allocated // 8}")
        values = self.read_values(frame, dtype, frame_bytes=header.rows * header.columns * dtype.itemsize)
        if values.size != header.rows * header.columns:
            raise UnreadableError("its pixel data is not of the size that its header gives")
        values = values.astype(dtype, copy=False).reshape(header.rows, header.columns)
        if not header.has_lookup_table and is_sign_extended(values, header.bits_stored):
            return values  # padding such as -3024 does not fit in a BitsStored of 12
        return codecs.extract_stored_bits(values, header.bits_stored)

    def read_values(self, frame: Frame, dtype: np.dtype, frame_bytes: int) -> np.ndarray:
        """Return the decoded values of `frame` in any shape. `frame_bytes` is the size of an uncompressed frame."""
        raise NotImplementedError

    def convert_to_hu(self, stored_values: np.ndarray, frame: Frame) -> np.ndarray:
        """Return float32 HU: apply the lookup table or the rescale of `frame`, and set padding to `AIR_HU`."""
        if self._lookup_table:
            hu = self._apply_lookup_table(stored_values)
        else:
            values = unwrap_negative_values(stored_values, self._header.bits_stored, frame.slope, frame.intercept)
            hu = values.astype(np.float32)
        # A lookup table replaces the rescale (PS3.3 C.11.1), but its values are unsigned, so some files need both.
        if not (self._lookup_table and hu.min() < 0):
            if frame.slope != 1:
                hu *= frame.slope
            hu += frame.intercept
        if self._header.padding_range:
            low, high = self._header.padding_range
            # Some files declare a padding value that real tissue has too, so trust it only if it fills a corner.
            corners = np.ix_([0, -1], [0, -1])
            is_padding = (stored_values[corners] >= low) & (stored_values[corners] <= high)
            if (is_padding & ((hu[corners] > AIR_HU) | (low < high))).any():
                hu[(stored_values >= low) & (stored_values <= high)] = AIR_HU
        return hu

    def _apply_lookup_table(self, stored_values: np.ndarray) -> np.ndarray:
        assert self._lookup_table
        _, first_mapped_value, _ = self._lookup_table.get_uint16_array("LUTDescriptor").astype(
            np.int16 if self._header.is_signed else int
        )
        # No tissue reaches 32,768 HU, so such entries are negative.
        table = self._lookup_table.get_uint16_array("LUTData").astype(np.int16)
        return table.take(stored_values.astype(np.int64) - first_mapped_value, mode="clip").astype(np.float32)


class FilePixelReader(PixelReader):
    """A pixel reader for an instance that is stored in a file."""

    def __init__(self, frame: Frame, parser: HeaderParser, open_files: ExitStack) -> None:
        super().__init__(frame, parser, open_files)
        file = open_files.enter_context(frame.file.open())
        self._pixel_offset = frame.pixel_offset
        if frame.header.has_lookup_table:
            self._lookup_table = parser.parse_file(file, frame.file.size).tags.get_first_item("ModalityLUTSequence")
            file.seek(0)
        self._stream, _ = parser.open_dataset(file)

    @cached_property
    def _compressed_frames(self) -> list[list[codecs.Fragment]]:
        return codecs.find_frames(self._stream, self._pixel_offset, self._header.number_of_frames)

    def read_values(self, frame: Frame, dtype: np.dtype, frame_bytes: int) -> np.ndarray:
        if self._header.pixel_encoding == PixelEncoding.COMPRESSED:
            if frame.frame_index >= len(self._compressed_frames):
                raise EOFError
            return codecs.decode_frame(self._stream, self._compressed_frames[frame.frame_index], dtype)
        self._stream.seek(self._pixel_offset + frame.frame_index * frame_bytes)
        if len(data := self._stream.read(frame_bytes)) < frame_bytes:
            raise EOFError
        return np.frombuffer(
            data, dtype.newbyteorder(">" if self._header.pixel_encoding == PixelEncoding.BIG_ENDIAN else "<")
        )


def _is_axial(header: Header) -> bool:
    """Return whether neither the rows nor the columns are parallel to the body axis."""
    if header.orientation is None:
        return True
    return max(abs(header.orientation[2]), abs(header.orientation[5])) < _LONGITUDINAL_COSINE_THRESHOLD
