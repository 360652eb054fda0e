"""Size limits that no real scan exceeds. An input that declares a larger size is rejected before it is read."""

from ct_phase.errors import UnreadableError
from ct_phase.findings import ErrorCode

GIB = 2**30

MAX_MATRIX_SIZE = 4096
MAX_SLICES = 100_000  # in one series or file, over all of its volumes
MAX_FILE_BYTES = 16 * GIB  # uncompressed
MAX_ARCHIVE_BYTES = 256 * GIB  # uncompressed
# Uncompressed. A worker decompresses the archive once to index it, within the timeout of one series.
MAX_TAR_GZ_BYTES = 32 * GIB
MAX_COMPRESSION_RATIO = 200  # real CT compresses about 3:1; checked for archives over 1 GiB
MAX_IN_MEMORY_BYTES = GIB // 2  # deflated or gzipped DICOM, which must be loaded completely
MAX_ITK_BYTES = 3 * GIB // 2  # NRRD and MetaImage, which must also be loaded completely


def check_dimensions(
    rows: int, columns: int, slices: int, bytes_per_voxel: int, max_bytes: int = MAX_FILE_BYTES
) -> None:
    """Raise `UnreadableError` if a dimension is below 1, or the matrix, slice count or byte size exceeds its limit."""
    if min(rows, columns, slices) < 1:
        raise UnreadableError(f"its header gives an impossible size, {rows} x {columns} x {slices}")
    if max(rows, columns) > MAX_MATRIX_SIZE:
        raise _create_limit_error(
            f"its matrix of {rows} x {columns} is over the limit of {MAX_MATRIX_SIZE} x {MAX_MATRIX_SIZE}"
        )
    check_slice_count(slices)
    check_uncompressed_size(rows * columns * slices * bytes_per_voxel, max_bytes)


def check_slice_count(slice_count: int) -> None:
    """Raise `UnreadableError` if `slice_count` exceeds `MAX_SLICES`."""
    if slice_count > MAX_SLICES:
        raise _create_limit_error(f"its {slice_count:,} slices are over the limit of {MAX_SLICES:,}")


def check_archive_size(uncompressed_bytes: int, compressed_bytes: int) -> None:
    """Raise `UnreadableError` if an archive exceeds `MAX_ARCHIVE_BYTES` or `MAX_COMPRESSION_RATIO`."""
    check_uncompressed_size(uncompressed_bytes, MAX_ARCHIVE_BYTES)
    if uncompressed_bytes > max(GIB, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise _create_limit_error(f"it unpacks to more than the limit of {MAX_COMPRESSION_RATIO} times its size")


def check_uncompressed_size(size_bytes: int, max_bytes: int) -> None:
    """Raise `UnreadableError` if `size_bytes` exceeds `max_bytes`."""
    if size_bytes > max_bytes:
        raise _create_limit_error(f"it unpacks to more than the limit of {max_bytes / GIB:g} GiB")


def _create_limit_error(message: str) -> UnreadableError:
    return UnreadableError(message, ErrorCode.OVER_LIMIT)
