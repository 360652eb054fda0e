"""Locates and decodes compressed frames. The codec is detected from the data, not from the transfer syntax."""

import os
import struct
from typing import IO, NamedTuple

import imagecodecs
import numpy as np
from pydicom import uid

from ct_phase.errors import UnreadableError
from ct_phase.findings import ErrorCode

ITEM_TAG, SEQUENCE_DELIMITER_TAG = b"\xfe\xff\x00\xe0", b"\xfe\xff\xdd\xe0"
# Pydicom has no constants for these UIDs.
_JPEG_XL_SYNTAXES = [f"1.2.840.10008.1.2.4.{suffix}" for suffix in (110, 111, 112)]
TRANSFER_SYNTAXES = (
    *uid.UncompressedTransferSyntaxes,
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *(uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K),
    *_JPEG_XL_SYNTAXES,
    uid.RLELossless,
)

_SIGNATURE_BYTES = 3
_JPEG_LS_FRAME_MARKER, _JPEG_SCAN_MARKER = b"\xff\xf7", b"\xff\xda"
_JPEG_2000_SIGNATURES = (b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  ")
_JPEG_XL_SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
_FIRST_RLE_SEGMENT_OFFSET = (64).to_bytes(4, "little")
# JPEG 2000 is by far the slowest codec, and a single series would otherwise leave cores idle.
_JPEG_2000_THREAD_COUNT = min(os.cpu_count() or 1, 8)


class Fragment(NamedTuple):
    """One item of encapsulated pixel data: the byte offset, byte length and first bytes of its value."""

    offset: int
    length: int
    signature: bytes


def find_frames(stream: IO[bytes], offset: int, frame_count: int) -> list[list[Fragment]]:
    """Return the fragments of each frame of the encapsulated pixel data at byte `offset`.

    A truncated file yields fewer than `frame_count` frames.
    """
    fragments = _read_items(stream, offset)[1:]  # skip the offset table, which is often empty or stale
    if frame_count == 1:
        return [fragments]
    frames: list[list[Fragment]] = []
    for fragment in fragments:
        if len(fragments) == frame_count or fragment.signature == fragments[0].signature:
            frames.append([])
        frames[-1].append(fragment)
    return frames


def decode_frame(stream: IO[bytes], fragments: list[Fragment], dtype: np.dtype) -> np.ndarray:
    """Return one frame's stored values in the codec's integer type, or in `dtype` for RLE, which encodes no type."""
    return decompress_frame(read_frame(stream, fragments), dtype)


def read_frame(stream: IO[bytes], fragments: list[Fragment]) -> bytes:
    """Return the frame's compressed bytes. Raises EOFError if `stream` is truncated."""
    data = b""
    for fragment in fragments:
        stream.seek(fragment.offset)
        data += (chunk := stream.read(fragment.length))
        if len(chunk) < fragment.length:
            raise EOFError
    return data


def decompress_frame(data: bytes, dtype: np.dtype) -> np.ndarray:
    """Decompress `data` to stored values. `dtype` applies to RLE only. Raises UnreadableError on failure."""
    try:
        return _decode_by_signature(data, dtype)
    except (RuntimeError, ValueError):
        raise UnreadableError("its compressed pixel data cannot be decoded") from None


def extract_stored_bits(values: np.ndarray, bits_stored: int) -> np.ndarray:
    """Keep the low `bits_stored` bits of `values`. Higher bits may hold an overlay, or lack sign extension."""
    unused_bits = 8 * values.itemsize - bits_stored
    return values << unused_bits >> unused_bits if unused_bits > 0 else values


def _decode_by_signature(data: bytes, dtype: np.dtype) -> np.ndarray:
    if data.startswith(_JPEG_2000_SIGNATURES):  # HTJ2K too
        return imagecodecs.jpeg2k_decode(data, numthreads=_JPEG_2000_THREAD_COUNT)
    if data.startswith(_JPEG_XL_SIGNATURES):
        return imagecodecs.jpegxl_decode(data)
    if data.startswith(b"\xff\xd8"):
        return imagecodecs.jpegls_decode(data) if _is_jpeg_ls(data) else imagecodecs.jpeg_decode(data)
    if data[4:8] == _FIRST_RLE_SEGMENT_OFFSET:
        return np.frombuffer(imagecodecs.dicomrle_decode(data, dtype), dtype)
    raise UnreadableError("its pixel data is damaged, or compressed in a way that is not read", ErrorCode.UNSUPPORTED)


def _is_jpeg_ls(data: bytes) -> bool:
    """Return whether `data` is JPEG-LS. It starts like JPEG, and differs in the marker of the frame header."""
    offset = 2
    while (marker := data[offset : offset + 2]) not in (_JPEG_LS_FRAME_MARKER, _JPEG_SCAN_MARKER) and marker.startswith(
        b"\xff"
    ):
        is_fill_byte = marker == b"\xff\xff"
        offset += 1 if is_fill_byte else 2 + int.from_bytes(data[offset + 2 : offset + 4], "big")
    return marker == _JPEG_LS_FRAME_MARKER


def _read_items(stream: IO[bytes], offset: int) -> list[Fragment]:
    items: list[Fragment] = []
    while True:
        stream.seek(offset)
        item_header = stream.read(9 + _SIGNATURE_BYTES)
        # Item lengths must be even. Some writers pad an odd-length item without counting the padding byte.
        is_padded = not item_header.startswith(ITEM_TAG) and bool(items) and items[-1].length % 2
        item_header, offset = (item_header[1:], offset + 1) if is_padded else (item_header, offset)
        if not item_header.startswith(ITEM_TAG) or len(item_header) < 8:
            return items
        (length,) = struct.unpack_from("<I", item_header, 4)
        items.append(Fragment(offset + 8, length, signature=item_header[8 : 8 + _SIGNATURE_BYTES]))
        offset += 8 + length
