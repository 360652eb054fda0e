"""Identifies a DICOM series by its content. Ids are shared in result files, so they depend on no patient tag."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ct_phase.formats.dicom.frames import Frame, is_real_uid
from ct_phase.formats.dicom.tags import HeaderParser
from ct_phase.utils.hashing import compute_digest, compute_digest_sum

_SAMPLE_BYTES = 4096


class ChecksumParts(NamedTuple):
    """The parts of a series checksum. Those of frame subsets combine: `sample` by minimum, `digest_sum` by sum."""

    sample: str
    digest_sum: int


def compute_checksum_parts(frames: Sequence[Frame]) -> ChecksumParts:
    """Digest the UIDs and positions of `frames`, and sample the pixel data of one of them.

    The sample separates patients to whom an anonymizer or a converter has given the same UIDs and geometry.
    """
    identities = list(map(_get_frame_identity, frames))
    # Frames that are not CT slices rank last, because they have no pixel offset.
    ranks = [
        f"{bool(frame.header.skip_reason):d}{compute_digest(identity)}"
        for frame, identity in zip(frames, identities, strict=True)
    ]
    first_rank = min(ranks)
    sample = min(_sample_pixel_data(frame) for frame, rank in zip(frames, ranks, strict=True) if rank == first_rank)
    return ChecksumParts(f"{first_rank}{sample:08x}", compute_digest_sum(identities))


def _get_frame_identity(frame: Frame) -> tuple[object, ...]:
    """Return the UIDs, series number and position of `frame`.

    Malformed UIDs are omitted, because anonymizers write patient ids into them.
    """
    header = frame.header
    instance_uid = frame.instance_uid if is_real_uid(frame.instance_uid) else None
    return header.study_uid, header.series_uid, header.series_number, instance_uid, frame.position_mm


def _sample_pixel_data(frame: Frame) -> int:
    """Return a CRC of stored bytes from the middle of the file's first frame, or 0 if there are none."""
    if frame.header.skip_reason:
        return 0
    with suppress(Exception), frame.file.open() as file:  # decoding the frame reports the failure
        parsed = HeaderParser().parse_file(file, frame.file.size)
        half_frame_bytes = frame.header.rows * frame.header.columns * frame.header.bits_allocated // 16
        parsed.stream.seek(frame.pixel_offset + min(half_frame_bytes, (parsed.stream_size - frame.pixel_offset) // 2))
        return zlib.crc32(parsed.stream.read(min(_SAMPLE_BYTES, half_frame_bytes)))
    return 0
