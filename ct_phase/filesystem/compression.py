"""Detects and decompresses gzip by content, because any scan file may be gzipped regardless of its name."""

import zlib
from typing import IO

from isal import igzip

PREFIX_BYTES = 1024  # enough to recognize every supported format
_COMPRESSED_PREFIX_BYTES = 2**13
_GZIP_MAGIC = b"\x1f\x8b"


def is_gzip(stream: IO[bytes]) -> bool:
    """Return whether `stream` starts with the gzip magic number, and rewind the stream."""
    magic = stream.read(len(_GZIP_MAGIC))
    stream.seek(0)
    return magic == _GZIP_MAGIC


def decompress_if_gzip(stream: IO[bytes]) -> IO[bytes]:
    """Return a decompressing reader of `stream` if it is gzipped, otherwise `stream` itself."""
    return igzip.open(stream) if is_gzip(stream) else stream


def peek_content_prefix(stream: IO[bytes]) -> bytes:
    """Return the first `PREFIX_BYTES` of `stream`, decompressed if it is valid gzip, and rewind the stream."""
    prefix = stream.read(_COMPRESSED_PREFIX_BYTES)
    stream.seek(0)
    if not prefix.startswith(_GZIP_MAGIC):
        return prefix[:PREFIX_BYTES]
    try:
        return zlib.decompressobj(wbits=16 + zlib.MAX_WBITS).decompress(prefix, PREFIX_BYTES)
    except zlib.error:  # an unrelated .gz file may be corrupt in any way
        return prefix[:PREFIX_BYTES]
