"""Retrieves one frame (WADO-RS), and decodes it by the transfer syntax that the response states."""

import re
import zlib
from email.message import Message
from http import HTTPStatus

import numpy as np
import requests
from pydicom import uid

from ct_phase.errors import UnreadableError
from ct_phase.findings import ErrorCode
from ct_phase.formats.dicom import codecs
from ct_phase.formats.dicom.frames import Frame
from ct_phase.formats.dicom.pixels import PixelReader
from ct_phase.sources.dicomweb.client import RequestError, RetryPolicy, send_request
from ct_phase.sources.dicomweb.urls import DicomWebUrl

_ACCEPT_TEMPLATE = 'multipart/related; type="application/octet-stream"; transfer-syntax={}'
_DEFLATED_FRAME_SYNTAX = "1.2.840.10008.1.2.8.1"
# Orthanc writes the parameter inside the quotes of `type`, so a parser of header parameters would miss it.
_TRANSFER_SYNTAX_PATTERN = re.compile(r"""transfer-syntax\s*=\s*"?([\d.]+)""", re.IGNORECASE)
_COMPRESSED_MEDIA_TYPE = re.compile(r"image/(x-)?(jpeg|jls|jp2|jpx|jphc|jxl|dicom.rle)", re.IGNORECASE)


class RemotePixelReader(PixelReader):
    """A pixel reader that retrieves each frame from a DICOMweb server."""

    def read_values(self, frame: Frame, dtype: np.dtype, frame_bytes: int) -> np.ndarray:
        if frame.header.has_lookup_table:
            raise UnreadableError("a modality lookup table is read only from files", ErrorCode.UNSUPPORTED)
        return _retrieve_frame(DicomWebUrl.from_string(frame.file.path), frame.frame_index, dtype, frame_bytes)


def _retrieve_frame(instance_url: DicomWebUrl, frame_index: int, dtype: np.dtype, frame_bytes: int) -> np.ndarray:
    """Return the stored values of a frame whose uncompressed size is `frame_bytes`.

    The frame is requested in its stored transfer syntax, which minimizes the transfer. If that fails or cannot be
    decoded, it is requested uncompressed.
    """
    url = f"{instance_url}/frames/{frame_index + 1}"
    try:
        return _decode_response(
            send_request(url, _ACCEPT_TEMPLATE.format("*"), retry=RetryPolicy.WHILE_BUSY), dtype, frame_bytes
        )
    except UnreadableError as error:
        if isinstance(error, RequestError) and not error.is_specific_to_request:
            raise
    return _decode_response(send_request(url, _ACCEPT_TEMPLATE.format(uid.ExplicitVRLittleEndian)), dtype, frame_bytes)


def _decode_response(response: requests.Response, dtype: np.dtype, frame_bytes: int) -> np.ndarray:
    content_type, data = _extract_part(response)
    syntax = syntax_match[1] if (syntax_match := _TRANSFER_SYNTAX_PATTERN.search(content_type)) else None
    if syntax == _DEFLATED_FRAME_SYNTAX:
        data, syntax = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, frame_bytes), uid.ExplicitVRLittleEndian
    is_native = (
        syntax in uid.UncompressedTransferSyntaxes if syntax else not _COMPRESSED_MEDIA_TYPE.search(content_type)
    )
    if is_native and len(data) == frame_bytes:
        return np.frombuffer(data, dtype.newbyteorder(">" if syntax == uid.ExplicitVRBigEndian else "<"))
    return codecs.decompress_frame(data, dtype)  # also for a server that leaves a compressed frame unlabeled


def _extract_part(response: requests.Response) -> tuple[str, bytes]:
    """Return the content types of the single part and of `response`, joined in that order, and the part's content."""
    header = Message()
    header["Content-Type"] = content_type = response.headers.get("Content-Type", "")
    boundary = header.get_boundary()
    if response.content and not boundary and header.get_content_maintype() != "multipart":
        return content_type, response.content
    parts = (b"\r\n" + response.content).split(f"\r\n--{boundary}".encode())[1:-1]
    if len(parts) != 1:
        raise RequestError(f"the server returns {len(parts)} parts for one frame", HTTPStatus.OK)
    part_headers, _, data = parts[0].partition(b"\r\n\r\n")
    part_type = re.search(r"(?im)^content-type:(.*)$", part_headers.decode("latin-1"))
    return f"{part_type[1] if part_type else ''}; {content_type}", data
