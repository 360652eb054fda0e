"""Converts a stack of parallel planes in any stored orientation to axial slices.

Directions are in DICOM's patient coordinates (LPS): x points to the left, y to posterior, z to superior.
"""

from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np

from ct_phase.findings import Finding, ReviewCode, WarningCode
from ct_phase.scans.plane_stack import Decoder, PlaneStack
from ct_phase.scans.scan import AIR_HU, Origin, Scan

X, Y, Z = range(3)
TILT_WARNING_DEGREES = 2.0
TILT_REVIEW_DEGREES = 35.0  # gantries tilt up to 30
UNEVEN_SPACING_TOLERANCE = 0.2  # fraction of the median slice spacing
MAX_RESLICED_ROWS = 4096


def build_axial_scan(stack: PlaneStack, origin: Origin, instance_numbers: Sequence[int | None] | None = None) -> Scan:
    """Flip, transpose or reslice `stack` to the nearest axial orientation, without decoding any pixels.

    `instance_numbers` has one entry per stored plane. It is dropped if the stack is resliced.
    """
    patient_axes = max(permutations((X, Y, Z)), key=lambda axes: np.abs(stack.directions[range(3), axes]).sum())
    signs = np.where(stack.directions[range(3), patient_axes] < 0, -1, 1)
    slice_axis, row_axis, column_axis = (patient_axes.index(axis) for axis in (Z, Y, X))  # axes of the stored array
    slice_sign, row_sign, column_sign = (int(signs[axis]) for axis in (slice_axis, row_axis, column_axis))
    positions = (stack.offsets_mm[slice_axis] * slice_sign)[::slice_sign]

    findings = []
    if slice_axis == 0:
        decode_stored, spacings = stack.read_planes, (0.0, *stack.pixel_spacing_mm)
        ordered_instance_numbers = instance_numbers and instance_numbers[::slice_sign]
    else:
        decode_stored, spacings = _create_reslicing_decoder(stack, slice_axis=slice_axis)
        ordered_instance_numbers, plane_name = None, "coronal" if patient_axes[0] == Y else "sagittal"
        findings.append(Finding(WarningCode.RESLICED, f"resliced to axial from {plane_name} planes"))
    findings += _check_spacing_and_tilt(stack, slice_axis)

    def flip_index(index: int) -> int:
        return index if slice_sign > 0 else len(positions) - 1 - index

    def decode_slices(indices: Sequence[int]) -> Iterator[tuple[int, np.ndarray] | Finding]:
        for decoded in decode_stored(sorted(map(flip_index, indices))):
            if isinstance(decoded, Finding):
                yield decoded
                continue
            index, image = decoded
            oriented_image = image.T if row_axis > column_axis else image
            # Scanners pad outside the scan circle with -2000 or -3024, and float volumes with NaN.
            yield flip_index(index), np.fmax(oriented_image[::row_sign, ::column_sign], AIR_HU, dtype=np.float32)

    return Scan(
        origin,
        positions,
        (spacings[row_axis], spacings[column_axis]),
        decode_slices,
        ordered_instance_numbers,
        tuple(findings),
        stored=stack,
    )


def _create_reslicing_decoder(stack: PlaneStack, slice_axis: int) -> tuple[Decoder, tuple[float, float, float]]:
    """Return a decoder of slices along the stored axis `slice_axis`, and the spacing in mm along each stored axis.

    Each slice takes one line from every stored plane, so at most one complete plane is in memory at a time.
    """
    offsets = stack.offsets_mm[0]
    step_mm = max(float(np.median(np.diff(offsets))), np.ptp(offsets) / MAX_RESLICED_ROWS) if len(offsets) > 1 else 1.0
    even_offsets = offsets[0] + step_mm * np.arange(round(np.ptp(offsets) / step_mm) + 1)

    def decode_slices(indices: Sequence[int]) -> Iterator[tuple[int, np.ndarray] | Finding]:
        lines = {}
        for decoded in stack.read_planes(range(len(offsets))):
            if isinstance(decoded, Finding):
                yield decoded
            else:
                lines[decoded[0]] = np.take(decoded[1], indices, axis=slice_axis - 1)
        if len(lines) > len(offsets) / 2:
            plane_indices = np.array(sorted(lines))
            nearest_planes = plane_indices[
                np.interp(even_offsets, offsets[plane_indices], range(len(plane_indices))).round().astype(int)
            ]
            slices = np.moveaxis(np.stack([lines[plane_index] for plane_index in nearest_planes]), slice_axis, 0)
            yield from zip(indices, slices, strict=True)

    return decode_slices, (step_mm, *stack.pixel_spacing_mm)


def _check_spacing_and_tilt(stack: PlaneStack, slice_axis: int) -> Iterator[Finding]:
    """Yield findings for uneven plane spacing and for tilted slices."""
    steps_mm = np.diff(stack.offsets_mm[0])
    if len(steps_mm) and np.abs(steps_mm / np.median(steps_mm) - 1).max() > UNEVEN_SPACING_TOLERANCE:
        text = f"gaps or uneven slice spacing, from {steps_mm.min():.3g} to {steps_mm.max():.3g} mm"
        yield Finding(WarningCode.UNEVEN_SPACING, text)
    tilt_degrees = np.degrees(np.arccos(min(1.0, abs(stack.directions[slice_axis, Z]))))
    if tilt_degrees > TILT_WARNING_DEGREES:
        code = ReviewCode.STEEP_TILT if tilt_degrees > TILT_REVIEW_DEGREES else WarningCode.TILTED
        yield Finding(code, f"slices are tilted by {tilt_degrees:.1f} degrees")
