"""Writes a volume as NIfTI, in HU, with every plane at its stored resolution and position. Runs in workers."""

from pathlib import Path

import numpy as np
from isal import igzip

from ct_phase.errors import convert_error_to_finding
from ct_phase.findings import Finding, ReviewCode, WarningCode
from ct_phase.scans.plane_stack import PlaneStack
from ct_phase.scans.scan import Scan
from ct_phase.sources.entries import Item
from ct_phase.sources.registry import open_item
from ct_phase.utils.atomic import replace_atomically

NIFTI_FILE_NAME = "volume.nii.gz"
# Maximum deviation of a plane from its position on the uniform grid of a NIfTI file.
SPACING_TOLERANCE_FRACTION, SHEAR_TOLERANCE_PIXELS, ROUNDING_TOLERANCE_MM = 0.05, 0.5, 0.1

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_UNRELIABLE_GEOMETRY_CODES = (ReviewCode.GUESSED_GEOMETRY, WarningCode.NO_ORIENTATION, WarningCode.PLACED_BY_LOCATION)
_INCOMPLETE_VOLUME_CODES = (WarningCode.DAMAGED_SLICES, WarningCode.UNPLACED_SLICES, ReviewCode.ZERO_FILLED)


class _ConversionError(Exception):
    """A volume cannot be converted. The message is appended to "it cannot be converted: "."""


def find_unconvertible_volumes(item: Item) -> dict[str, str]:
    """Return the reason, by id, for each volume of `item` that NIfTI cannot represent. No pixel data is read."""
    causes_by_id = {scan.origin.id: _get_unconvertible_reason(scan) for scan in _open_scans(item)}
    return {volume_id: f"it cannot be converted: {cause}" for volume_id, cause in causes_by_id.items() if cause}


def convert_item(targets: dict[str, Path], item: Item) -> dict[str, str]:
    """Write the volumes of `item` to `targets`, their paths by id, and return the failure reasons by id.

    An existing regular file is never replaced.
    """
    failures = dict.fromkeys(targets, "it changed while it was sorted")
    for scan in _open_scans(item):
        if (volume_id := scan.origin.id) in targets:
            try:
                _write_gzip_file(_encode_nifti(scan), targets[volume_id])
                del failures[volume_id]
            except _ConversionError as error:
                failures[volume_id] = f"it cannot be converted: {error}"
    return failures


def _open_scans(item: Item) -> list[Scan]:
    return [scan for scan in open_item(item) if isinstance(scan, Scan)]


def _get_unconvertible_reason(scan: Scan) -> str | None:
    if finding := next(
        (
            finding
            for finding in scan.findings
            if finding.code in (*_UNRELIABLE_GEOMETRY_CODES, *_INCOMPLETE_VOLUME_CODES)
        ),
        None,
    ):
        return finding.text
    stack = _get_plane_stack(scan)
    normal, corners_mm = stack.directions[0], stack.corners_mm
    offsets_mm = (corners_mm - corners_mm[0]) @ normal
    shear_mm = np.linalg.norm(corners_mm - corners_mm[0] - np.outer(offsets_mm, normal), axis=1)
    is_sheared = shear_mm.max() > max(SHEAR_TOLERANCE_PIXELS * min(stack.pixel_spacing_mm), ROUNDING_TOLERANCE_MM)
    if is_sheared or np.abs(stack.directions[1:] @ normal).max() > 1e-3:
        return "its slices are sheared, as by a tilted gantry"
    uniform_offsets_mm = np.linspace(0, offsets_mm[-1], len(offsets_mm))
    if len(offsets_mm) < 2 or np.abs(offsets_mm - uniform_offsets_mm).max() > max(
        SPACING_TOLERANCE_FRACTION * uniform_offsets_mm[1], ROUNDING_TOLERANCE_MM
    ):
        return "its slices are unevenly spaced"
    return None


def _get_plane_stack(scan: Scan) -> PlaneStack:
    assert isinstance(scan.stored, PlaneStack)
    return scan.stored


def _encode_nifti(scan: Scan) -> bytes:
    import nibabel

    stack = _get_plane_stack(scan)
    normal, column_direction, row_direction = stack.directions
    step_mm = np.ptp(stack.corners_mm @ normal) / (len(stack.corners_mm) - 1)
    affine = np.eye(4)
    affine[:3] = np.transpose(
        [
            row_direction * stack.pixel_spacing_mm[1],
            column_direction * stack.pixel_spacing_mm[0],
            normal * step_mm,
            stack.corners_mm[0],
        ]
    )
    image = nibabel.Nifti1Image(_read_voxels(stack).T, _LPS_TO_RAS @ affine)
    image.set_qform(image.affine, code="scanner")
    image.set_sform(image.affine, code="scanner")
    image.header.set_xyzt_units("mm")
    return image.to_bytes()


def _read_voxels(stack: PlaneStack) -> np.ndarray:
    """Return the voxels of `stack` as int16, or as float32 if int16 would change a value."""
    voxels = np.zeros([len(offsets) for offsets in stack.offsets_mm], np.int16)
    try:
        for decoded in stack.read_planes(range(len(voxels))):
            if isinstance(decoded, Finding):
                if decoded.code is WarningCode.REGISTRATION_FILL:
                    continue
                raise _ConversionError(decoded.text)
            index, hu = decoded
            with np.errstate(invalid="ignore"):
                voxels[index] = hu
            if voxels.dtype == np.int16 and not np.array_equal(voxels[index], hu):
                voxels = voxels.astype(np.float32)
                voxels[index] = hu
    except _ConversionError:
        raise
    except Exception as error:
        raise _ConversionError(convert_error_to_finding(error).text) from None
    return voxels


def _write_gzip_file(content: bytes, target: Path) -> None:
    if target.is_symlink() or not target.exists():
        with replace_atomically(target, durable=False) as temporary_path:
            temporary_path.write_bytes(igzip.compress(content, compresslevel=1, mtime=0))
    elif not _has_gzip_content(target, content):
        raise _ConversionError(f"{target} differs from its source, and was left as it is")


def _has_gzip_content(path: Path, content: bytes) -> bool:
    try:
        with igzip.open(path) as file:
            return file.read(len(content) + 1) == content
    except Exception:  # the file may have any content
        return False
