"""Converts a stored array of any volume format to scans, and flags placeholder or inconsistent geometry."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ct_phase.errors import UnreadableError
from ct_phase.filesystem import limits
from ct_phase.findings import ErrorCode, Finding, ReviewCode, SkipCode
from ct_phase.formats.registration_fill import FillFilter, StoredPlane
from ct_phase.formats.signedness import unwrap_negative_values
from ct_phase.scans.geometry import Z, build_axial_scan
from ct_phase.scans.plane_stack import PlaneStack
from ct_phase.scans.scan import Origin, Rejection, Scan
from ct_phase.scans.validation import BOLUS_MONITORING, MIN_SLICES
from ct_phase.utils.prefetch import submit_with_prefetch

PLACEHOLDER_SPACING_FINDING = Finding(
    ReviewCode.GUESSED_GEOMETRY,
    "its voxel size is missing or a placeholder of 1 mm, so the size of the anatomy is a guess",
)
SCANNER_MATRIX_SIZE = 512

_PREFETCH_PLANE_COUNT = 8
_SPACING_TOLERANCE = 0.05  # relative
_MATRIX_MULTIPLE = 32  # two axes of a cropped volume may be equal by chance, but seldom at a multiple of this


@dataclass(frozen=True)
class StoredArray:
    """An array of one or more volumes, with its geometry and a function that reads one plane."""

    shape: tuple[int, ...]  # columns, rows, planes, then any axes that index volumes
    dtype: np.dtype
    affine: np.ndarray  # from the first three indices to LPS, in mm
    # Returns stored values of shape (rows, columns); the plane index runs across all volumes.
    read_plane: Callable[[int], np.ndarray]
    slope: float = 1.0
    intercept: float = 0.0
    findings: tuple[Finding, ...] = ()
    check_end: Callable[[], None] = lambda: None  # an integrity check, called after the last plane is read


def read_array(hu: np.ndarray, spacing_mm: Sequence[float] | None, origin: Origin) -> list[Scan | Rejection]:
    """Convert `hu` to scans. `hu` and `spacing_mm` are ordered (slices, rows, columns), oriented as in a `Scan`."""
    if hu.ndim != 3 or spacing_mm is None or len(spacing_mm) != 3:
        raise UnreadableError(
            "an array needs the shape (slices, rows, columns) and a `spacing` in mm for each of the three; "
            f"got shape {hu.shape} and spacing {spacing_mm}",
            ErrorCode.BAD_GEOMETRY,
        )
    return build_scans(StoredArray(hu.shape[::-1], hu.dtype, np.diag([*spacing_mm[::-1], 1.0]), hu.__getitem__), origin)


def has_unit_voxels(affine: np.ndarray) -> bool:
    """Return whether the voxel spacing of `affine` is 1 mm on every axis."""
    return np.allclose(np.linalg.norm(affine[:3, :3], axis=0), 1)


def is_default_affine(affine: np.ndarray) -> bool:
    """Return whether `affine` has 1 mm voxels and no translation, which libraries write by default."""
    return has_unit_voxels(affine) and not affine[:3, 3].any()


def build_scans(array: StoredArray, origin: Origin) -> list[Scan | Rejection]:
    """Return one scan per volume of `array`, or one rejection if it holds no CT volume.

    Raises UnreadableError if its dimensions or voxel spacing are invalid.
    """
    if array.dtype.kind not in "iufb":
        return [create_non_ct_rejection(origin, "a colour (RGB) or complex image")]
    if len(array.shape) < 3:
        return [create_non_ct_rejection(origin, "a single 2D image")]
    columns, rows, plane_count = array.shape[:3]
    volume_count = math.prod(array.shape[3:])
    limits.check_dimensions(
        rows, columns, plane_count * volume_count if min(array.shape) > 0 else 0, array.dtype.itemsize
    )
    if volume_count > 1 and plane_count < MIN_SLICES:
        return [Rejection(origin, BOLUS_MONITORING)]
    steps_mm = array.affine[:3, 2::-1].T  # one row each for the next plane, row and column
    spacings_mm = np.linalg.norm(steps_mm, axis=1)
    if not (spacings_mm > 0).all():
        raise UnreadableError("its voxel spacing is zero or not a number", ErrorCode.BAD_GEOMETRY)
    findings = [*array.findings, *_iter_axis_order_findings((plane_count, rows, columns), spacings_mm)]
    # Volumes are often resampled to 1 mm, but then they no longer have the scanner's matrix size.
    if has_unit_voxels(array.affine) and array.shape[:3].count(SCANNER_MATRIX_SIZE) >= 2:
        findings.append(PLACEHOLDER_SPACING_FINDING)

    def build_scan(volume_index: int) -> Scan:
        is_axial = bool(np.abs(array.affine[:3, 2]).argmax() == Z)
        read_planes = partial(_read_stored_planes, array, volume_index)
        fill_filter = FillFilter(read_planes, plane_count, is_axial, is_in_file_order=True)
        stack = PlaneStack.from_planes(
            directions=steps_mm / spacings_mm[:, None],
            corners_mm=array.affine[:3, 3] + np.outer(np.arange(plane_count), steps_mm[0]),
            shape=(rows, columns),
            pixel_spacing_mm=(float(spacings_mm[1]), float(spacings_mm[2])),
            read_planes=partial(_decode_planes, array, volume_index, fill_filter),
        )
        return replace(
            build_axial_scan(stack, origin.derive_part_origin(volume_index + 1)), is_bare_array=True
        ).copy_with_findings(*findings)

    return [build_scan(volume_index) for volume_index in range(volume_count)]


def create_non_ct_rejection(origin: Origin, kind: str) -> Rejection:
    """Return a `NOT_CT` rejection. `kind` describes the image, such as "a single 2D image"."""
    return Rejection(origin, Finding(SkipCode.NOT_CT, f"{kind}, not a CT volume"))


def _decode_planes(
    array: StoredArray, volume_index: int, fill_filter: FillFilter, indices: Sequence[int]
) -> Iterator[tuple[int, np.ndarray] | Finding]:
    requested_indices = set(indices)
    # Always read the last plane, which reveals a truncated file or an incomplete copy.
    planes = _read_stored_planes(array, volume_index, sorted(requested_indices | {array.shape[2] - 1}))
    for decoded in fill_filter.filter_planes(planes):
        if isinstance(decoded, Finding) or decoded[0] in requested_indices:
            yield decoded
    if volume_index == math.prod(array.shape[3:]) - 1:
        array.check_end()


def _read_stored_planes(array: StoredArray, volume_index: int, indices: Sequence[int]) -> Iterator[StoredPlane]:
    is_scaled = (array.slope, array.intercept) != (1, 0)
    for index, stored_values in _prefetch_planes(array, volume_index, indices):
        values = unwrap_negative_values(stored_values, 8 * stored_values.itemsize, array.slope, array.intercept)
        hu = values * np.float32(array.slope) + np.float32(array.intercept) if is_scaled else values
        yield StoredPlane(index, stored_values, hu)


def _prefetch_planes(array: StoredArray, volume_index: int, indices: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Read planes in a background thread, so that decompression, the main cost, overlaps with processing."""
    with ThreadPoolExecutor(1) as executor:

        def submit_read(index: int) -> Future[np.ndarray]:
            return executor.submit(array.read_plane, volume_index * array.shape[2] + index)

        for index, future in submit_with_prefetch(submit_read, indices, get_max_pending=lambda: _PREFETCH_PLANE_COUNT):
            yield index, future.result()


def _iter_axis_order_findings(shape: tuple[int, int, int], spacings_mm: np.ndarray) -> Iterator[Finding]:
    """Yield a finding if one axis pair has equal lengths, and only a different pair has equal spacings.

    A scanner's matrix and its pixels are both square, so the two pairs should be the same.
    """
    axis_pairs = ((0, 1), (0, 2), (1, 2))
    equal_length_pairs = {(a, b) for a, b in axis_pairs if shape[a] == shape[b] and shape[a] % _MATRIX_MULTIPLE == 0}
    equal_spacing_pairs = {
        (a, b) for a, b in axis_pairs if math.isclose(spacings_mm[a], spacings_mm[b], rel_tol=_SPACING_TOLERANCE)
    }
    if equal_length_pairs and equal_spacing_pairs and equal_length_pairs.isdisjoint(equal_spacing_pairs):
        geometry_text = "{} x {} x {} voxels of {:.3g} x {:.3g} x {:.3g} mm".format(*shape, *spacings_mm)
        yield Finding(ReviewCode.AXES_MISFIT, f"its axes seem to be in another order than its spacing: {geometry_text}")
