"""Reads NIfTI 1 and 2 (single file or .hdr/.img pair) and Analyze, one plane at a time, directly from the file.

nibabel is imported lazily, because its import takes as long as the rest of the command's startup.
"""

import math
import re
import weakref
from threading import Lock
from typing import Any

import numpy as np

from ct_phase.errors import UnreadableError
from ct_phase.filesystem import limits
from ct_phase.filesystem.compression import decompress_if_gzip, is_gzip, peek_content_prefix
from ct_phase.filesystem.files import File
from ct_phase.findings import ErrorCode, Finding, WarningCode
from ct_phase.formats.volumes.arrays import (
    PLACEHOLDER_SPACING_FINDING,
    StoredArray,
    build_scans,
    has_unit_voxels,
    is_default_affine,
)
from ct_phase.scans.scan import Origin, Rejection, Scan

PAIR_NAME_PATTERN = re.compile(r"(?P<stem>.*)\.(?P<extension>hdr|img)(\.gz)?", re.IGNORECASE)

_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # the codes for meters and microns; any other code means millimeters
_HEADER_SIZES = {size.to_bytes(4, order) for size in (348, 540) for order in ("little", "big")}  # type: ignore[arg-type]
_CHUNK_BYTES = 2**20
_QUATERNION_FIELDS = ("quatern_b", "quatern_c", "quatern_d")
_NO_ORIENTATION_FINDING = Finding(
    WarningCode.NO_ORIENTATION, "the file gives no orientation; its last axis was taken to run along the body"
)


def is_single_file(prefix: bytes) -> bool:
    """Return whether `prefix`, the first decompressed bytes of a file, has a single-file NIfTI magic number."""
    return prefix[344:347] == b"n+1" or prefix[4:7] == b"n+2"


def is_pair_header(file: File, prefix: bytes) -> bool:
    """Return whether `file` is the .hdr of a pair. Analyze has no magic number, so the file name is checked too."""
    name_match = PAIR_NAME_PATTERN.fullmatch(file.name)
    return name_match is not None and name_match["extension"].lower() == "hdr" and prefix[:4] in _HEADER_SIZES


def detect_files(file: File, prefix: bytes) -> list[File]:
    """Return the single file or the pair, header first, that `file` belongs to, or []. `prefix` is its first bytes."""
    if is_single_file(prefix):
        return [file]
    if is_pair_header(file, prefix):
        return [file, find_paired_file(file)]
    return [find_paired_file(file), file] if file.name.lower().endswith((".img", ".img.gz")) else []


def find_paired_file(file: File) -> File:
    """Return the .img of a .hdr, or the .hdr of an .img. Either may be gzipped. Raises UnreadableError if missing."""
    name_match = PAIR_NAME_PATTERN.fullmatch(file.name)
    assert name_match
    paired_extension = "img" if name_match["extension"].lower() == "hdr" else "hdr"
    for suffix in (
        paired_extension,
        f"{paired_extension}.gz",
        paired_extension.upper(),
        f"{paired_extension}.gz".upper(),
    ):
        if (paired_file := file.get_sibling(f"{name_match['stem']}.{suffix}")).exists():
            return paired_file
    raise UnreadableError(
        f"it is half of a .hdr/.img pair, and the .{paired_extension} is not beside it", ErrorCode.UNSUPPORTED
    )


def detect_suffix(file: File) -> str | None:
    """Return ".nii" or ".nii.gz" according to the content of `file`, or None if it is not a single-file NIfTI."""
    with file.open() as stream:
        if not is_single_file(peek_content_prefix(stream)):
            return None
        return ".nii.gz" if is_gzip(stream) else ".nii"


def read_nifti(origin: Origin) -> list[Scan | Rejection]:
    """Read the volumes of `origin.files`: a single file, or a header and its image file."""
    header = _read_header(origin.files[0])
    shape, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
    offset = max(header.get_data_offset(), header.single_vox_offset if len(origin.files) == 1 else 0)
    limits.check_uncompressed_size(offset, limits.GIB)
    # All reads share one stream, so that a 4D .nii.gz is decompressed once, not once per volume.
    raw_stream = origin.files[-1].open()
    # Its first pixel may look like the gzip signature.
    is_uncompressed_image = origin.files[-1].name.lower().endswith(".img")
    stream = raw_stream if is_uncompressed_image and len(origin.files) > 1 else decompress_if_gzip(raw_stream)
    stream_lock = Lock()

    def read_plane(plane_index: int) -> np.ndarray:
        plane_bytes = shape[0] * shape[1] * dtype.itemsize
        with stream_lock:
            stream.seek(offset + plane_index * plane_bytes)
            data = stream.read(plane_bytes)
        if len(data) < plane_bytes:
            raise EOFError
        return np.frombuffer(data, dtype).reshape(shape[1], shape[0])

    def check_end() -> None:
        stream.seek(offset + math.prod(shape) * dtype.itemsize)
        stream.read(_CHUNK_BYTES)  # corrupt compressed data is detected only by the trailing checksum

    weakref.finalize(read_plane, raw_stream.close)
    affine, findings = _parse_geometry(header)
    slope, intercept = _parse_scaling(header)
    return build_scans(StoredArray(shape, dtype, affine, read_plane, slope, intercept, findings, check_end), origin)


def read_nibabel(image: Any, origin: Origin) -> list[Scan | Rejection]:
    """Convert the nibabel `image` to scans."""
    voxels = np.asanyarray(image.dataobj)
    affine = _convert_to_lps_mm(image.header, image.header.get_best_affine() if image.affine is None else image.affine)
    lacks_orientation = image.affine is None or _has_no_orientation(image.header)

    def read_plane(plane_index: int) -> np.ndarray:
        return voxels[:, :, *np.unravel_index(plane_index, voxels.shape[2:], order="F")].T

    findings = (
        (PLACEHOLDER_SPACING_FINDING,)
        if is_default_affine(affine) or (lacks_orientation and has_unit_voxels(affine))
        else ()
    )
    return build_scans(StoredArray(voxels.shape, voxels.dtype, affine, read_plane, findings=findings), origin)


def extract_volume(file: File, volume_index: int) -> bytes:
    """Return one volume of a 4D NIfTI as an uncompressed 3D NIfTI, with the same header fields and stored values."""
    header = _read_header(file)
    shape = header.get_data_shape()
    volume_bytes = math.prod(shape[:3]) * header.get_data_dtype().itemsize
    with file.open() as raw_stream:
        stream = decompress_if_gzip(raw_stream)
        stream.seek(max(header.get_data_offset(), header.single_vox_offset) + volume_index * volume_bytes)
        voxels = stream.read(volume_bytes)
    header.set_data_shape(shape[:3])
    header["vox_offset"] = header.single_vox_offset
    return header.binaryblock.ljust(header.single_vox_offset, b"\0") + voxels


def _read_header(file: File) -> Any:
    import nibabel

    with file.open() as stream:
        prefix = peek_content_prefix(stream)
    if prefix[4:7] in (b"n+2", b"ni2"):
        header_class = nibabel.Nifti2Header
    else:
        header_class = nibabel.Nifti1Header if prefix[344:347] in (b"n+1", b"ni1") else nibabel.Spm2AnalyzeHeader
    if len(prefix) < header_class.sizeof_hdr:
        raise EOFError
    return header_class(prefix[: header_class.sizeof_hdr], check=False)


def _parse_scaling(header: Any) -> tuple[float, float]:
    """Return the slope and intercept. A slope of 0 disables scaling (NIfTI); a NaN intercept is 0, as in ITK."""
    slope, intercept = float(header["scl_slope"]), float(header["scl_inter"])
    if slope == 0 or not math.isfinite(slope):
        return 1.0, 0.0
    return slope, intercept if math.isfinite(intercept) else 0.0


def _parse_geometry(header: Any) -> tuple[np.ndarray, tuple[Finding, ...]]:
    """Return the LPS affine in mm, and any geometry findings.

    As in ITK, a negative voxel size flips its axis, and a missing one is 1.
    """
    if header.get("sform_code"):
        affine = _convert_to_lps_mm(header, header.get_sform())
        return affine, (PLACEHOLDER_SPACING_FINDING,) if is_default_affine(affine) else ()

    voxel_sizes = np.array(header["pixdim"][1:4], float)
    is_missing = ~np.isfinite(voxel_sizes) | (voxel_sizes == 0)
    voxel_sizes[is_missing] = 1
    header["pixdim"][1:4] = np.abs(voxel_sizes)
    if _has_no_orientation(header):
        findings = [_NO_ORIENTATION_FINDING]
        affine = header.get_base_affine()
    else:
        findings = []
        header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # the standard reads an unset qfac as 1
        # Rounding can make the norm exceed 1.
        quaternion_norm = max(math.hypot(*(float(header[field]) for field in _QUATERNION_FIELDS)), 1)
        for field in _QUATERNION_FIELDS:
            header[field] /= quaternion_norm
        affine = header.get_qform()
    affine = _convert_to_lps_mm(header, affine @ np.diag([*np.sign(voxel_sizes), 1]))
    if is_missing.any() or is_default_affine(affine) or (findings and has_unit_voxels(affine)):
        findings.append(PLACEHOLDER_SPACING_FINDING)
    return affine, tuple(findings)


def _has_no_orientation(header: Any) -> bool:
    return "sform_code" not in header or not (header["sform_code"] or header["qform_code"])


def _convert_to_lps_mm(header: Any, affine: np.ndarray) -> np.ndarray:
    mm_per_unit = _MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0) if "xyzt_units" in header else 1.0
    return _RAS_TO_LPS @ affine * mm_per_unit
