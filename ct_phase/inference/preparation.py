"""Decodes the slices that a model uses, and rejects scans that fail validation."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ct_phase.errors import convert_error_to_finding
from ct_phase.findings import ErrorCode, Finding, WarningCode
from ct_phase.models.preprocessing import Preprocessing
from ct_phase.scans import mixed_passes, validation
from ct_phase.scans.scan import AIR_HU, Extent, Origin, Rejection, Scan


class SliceImage(NamedTuple):
    """One slice, resampled to the model's resolution."""

    slice_index: int
    position_mm: float
    instance_number: int | None
    hu: np.ndarray


@dataclass(frozen=True)
class PreparedScan:
    """A validated scan, reduced to the data that the model and the record need."""

    origin: Origin
    extent: Extent
    findings: tuple[Finding, ...]
    preprocessing: Preprocessing
    images: list[SliceImage]  # from the feet to the head
    additional_positions_mm: dict[int, float]  # of the slices available for a second inference pass, by slice index
    additional_slices: dict[int, SliceImage] | Scan  # those slices, or the open scan to decode them from

    @property
    def positions_mm(self) -> np.ndarray:
        return np.array([image.position_mm for image in self.images])

    def compute_pixel_values(self) -> np.ndarray:
        """Return the model input, a float32 array of shape (slices, channels, height, width)."""
        return np.array([self.preprocessing.window(image.hu) for image in self.images], np.float32)

    def copy_with_additional_slices(self, indices: Collection[int]) -> "PreparedScan":
        """Return a copy whose `images` also include the slices at `indices` that can be decoded."""
        if isinstance(self.additional_slices, Scan):
            decoded = _decode_slices(self.additional_slices, indices, self.preprocessing)
            additional_images, findings = decoded.images, tuple(dict.fromkeys((*self.findings, *decoded.findings)))
        else:
            additional_images, findings = self.additional_slices, self.findings
        images = [*self.images, *(additional_images[index] for index in indices if index in additional_images)]
        return replace(self, images=sorted(images, key=lambda image: image.slice_index), findings=findings)


@dataclass(frozen=True)
class _DecodedSlices:
    images: dict[int, SliceImage]  # by slice index
    samples: dict[int, np.ndarray]  # subsampled HU of `images`, and of the slices decoded only for validation
    shape: tuple[int, ...]
    findings: list[Finding]


def prepare_scan(
    scan: Scan | Rejection, preprocessing: Preprocessing, stays_open: bool = True
) -> PreparedScan | Rejection:
    """Decode and validate `scan`. Any exception is returned as the cause of a `Rejection`.

    `stays_open` states whether the scan remains open while the model runs. If it does not, the slices for a second
    inference pass are decoded immediately.
    """
    if isinstance(scan, Rejection):
        return scan
    try:
        with warnings.catch_warnings(action="ignore"):  # the checks may divide by zero
            return _decode_and_validate(
                scan, preprocessing, decodes_additional=not stays_open or _needs_full_read(scan)
            )
    except Exception as error:
        return _build_rejection(scan, convert_error_to_finding(error))


def _decode_and_validate(
    scan: Scan, preprocessing: Preprocessing, decodes_additional: bool, slice_range: range | None = None
) -> PreparedScan | Rejection:
    if skip_reason := validation.check_min_slice_count(scan):
        if damage_messages := _get_damage_messages(scan):
            return _build_rejection(scan, Finding(ErrorCode.DAMAGED, "; ".join([skip_reason.text, *damage_messages])))
        return _build_rejection(scan, skip_reason)

    slice_range = slice_range or range(len(scan))
    first_pass_indices, additional_indices = (
        [slice_range[offset] for offset in offsets]
        for offsets in preprocessing.plan_looks(scan.positions_mm[slice_range])
    )
    requested_indices = sorted(set(first_pass_indices))
    decoded = _decode_slices(
        scan,
        requested_indices + (additional_indices if decodes_additional else []),
        preprocessing,
        mixed_passes.select_sample_indices(scan),
    )
    scan = scan.copy_with_findings(*decoded.findings)
    if (
        len(slice_range) == len(scan)
        and any(finding.code is WarningCode.REGISTRATION_FILL for finding in decoded.findings)
        and any(sample.max() <= AIR_HU for sample in decoded.samples.values())
        and validation.MIN_SLICES <= len(nonblank_range := scan.find_nonblank_range()) < len(scan)
    ):
        return _decode_and_validate(scan, preprocessing, decodes_additional, nonblank_range)
    decoded_indices = [index for index in requested_indices if index in decoded.images]
    if len(decoded_indices) < min(len(requested_indices), max(validation.MIN_SLICES, len(requested_indices) / 2)):
        cause = Finding(
            ErrorCode.DAMAGED, f"too few of its slices can be decoded: {'; '.join(_get_damage_messages(scan)[-2:])}"
        )
        return Rejection(scan.origin, cause, scan.extent)
    sampled_hu = np.concatenate([decoded.samples[index].ravel() for index in decoded_indices])
    if skip_reason := validation.check_hounsfield_values(sampled_hu):
        return _build_rejection(scan, skip_reason)

    review_reasons = (
        *validation.check_physical_size(scan, decoded.shape),
        *validation.check_tissue_distribution(sampled_hu),
        *validation.check_distinct_slices(decoded.samples[index] for index in decoded_indices),
        *mixed_passes.detect_mixed_passes(scan, decoded.samples),
    )
    return PreparedScan(
        scan.origin,
        scan.extent,
        findings=(*scan.findings, *review_reasons),
        preprocessing=preprocessing,
        images=[decoded.images[index] for index in first_pass_indices if index in decoded.images],
        additional_positions_mm={index: float(scan.positions_mm[index]) for index in additional_indices},
        additional_slices=decoded.images if decodes_additional else scan,
    )


def _needs_full_read(scan: Scan) -> bool:
    """Return whether decoding more slices repeats the full cost: decompressing a volume file, or reslicing."""
    return scan.is_bare_array or any(finding.code is WarningCode.RESLICED for finding in scan.findings)


def _decode_slices(
    scan: Scan, indices: Collection[int], preprocessing: Preprocessing, validation_indices: Collection[int] = ()
) -> _DecodedSlices:
    """Decode `indices` for the model and `validation_indices` only as samples, one full-size slice at a time."""
    images, samples, findings = {}, {}, []
    shape: tuple[int, ...] = ()
    model_indices = set(indices)
    with warnings.catch_warnings(action="ignore"):  # decoders' warnings quote header values
        for decoded in scan.decode(sorted(model_indices.union(validation_indices))):
            if isinstance(decoded, Finding):
                findings.append(decoded)
                continue
            index, hu = decoded
            if index in model_indices:
                resampled = preprocessing.resample(hu, scan.pixel_spacing_mm)
                images[index] = SliceImage(
                    index, float(scan.positions_mm[index]), scan.get_instance_number(index), resampled
                )
            samples[index], shape = validation.subsample_slice(hu), hu.shape
    return _DecodedSlices(images, samples, shape, findings)


def _get_damage_messages(scan: Scan) -> list[str]:
    return [finding.text for finding in scan.findings if finding.code is WarningCode.DAMAGED_SLICES]


def _build_rejection(scan: Scan, cause: Finding) -> Rejection:
    return Rejection(scan.origin, cause, scan.extent, scan.findings)
