"""Builds the volumes of one DICOM series from the headers of its frames."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ct_phase.errors import UnreadableError, convert_error_to_finding
from ct_phase.filesystem import limits
from ct_phase.filesystem.files import File
from ct_phase.findings import ErrorCode, Finding, ReviewCode, SkipCode, WarningCode
from ct_phase.formats.dicom.frames import Frame, Header
from ct_phase.formats.dicom.passes import split_passes
from ct_phase.formats.dicom.pixels import FilePixelReader, PixelReader, create_damage_finding, create_volume_decoder
from ct_phase.formats.dicom.spectral import SpectralProperties
from ct_phase.formats.dicom.times import compute_injection_delay_s, compute_start_time_s, unwrap_acquisition_times
from ct_phase.scans.geometry import build_axial_scan
from ct_phase.scans.plane_stack import PlaneStack
from ct_phase.scans.scan import Origin, Rejection, Scan, UnusedFile
from ct_phase.scans.validation import BOLUS_MONITORING

ORIENTATION_TOLERANCE = 0.01  # of a direction cosine: about half a degree
SPACING_TOLERANCE = 0.01  # relative
AXIAL_ORIENTATION = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
DEFAULT_FIELD_OF_VIEW_MM = 380.0
DEFAULT_SLICE_SPACING_MM = 5.0
MAX_REPORTED_FILES = 5

_SINGLE_PLANE_FINDING = Finding(
    SkipCode.NOT_CT, "single images in planes of their own, such as a localizer, not a CT volume"
)
_UID_PER_SLICE_FINDING = Finding(
    WarningCode.UID_PER_SLICE, "every slice has a series UID of its own; they were taken to be one series"
)


class _FramePositions(NamedTuple):
    frames: list[Frame]  # the frames whose position is known
    corners_mm: np.ndarray  # the position of each frame's first pixel
    findings: list[Finding]


def read_series(
    frames: list[Frame], key: str, reader_class: type[PixelReader] = FilePixelReader, source: str | None = None
) -> list[Scan | Rejection]:
    """Return the volumes of a series in acquisition order, then one rejection per cause for its other frames.

    The record ids derive from `key`. `source` overrides the source of every volume, which by default is the directory
    that holds the volume's files.
    """
    limits.check_slice_count(len(frames))
    rejected_frames: dict[Finding, list[Frame]] = defaultdict(list)
    usable_frames, damaged_frames = [], []
    for frame in frames:
        if frame.header.skip_reason:
            rejected_frames[Finding(SkipCode.NOT_CT, frame.header.skip_reason)].append(frame)
        elif frame.damage_reason:
            damaged_frames.append(frame)
        else:
            usable_frames.append(frame)

    scans: list[Scan] = []
    stacks = _group_parallel_frames(unwrap_acquisition_times(usable_frames))
    for stack in stacks:
        if len(stack) == 1 and len(stacks) > 1:
            rejected_frames[_SINGLE_PLANE_FINDING] += stack
            continue
        try:
            stack_scans, monitoring_frames = _build_scans(stack, key, reader_class)
        except Exception as error:
            rejected_frames[convert_error_to_finding(error)] += stack
            continue
        scans += stack_scans
        if monitoring_frames:
            rejected_frames[BOLUS_MONITORING] += monitoring_frames

    damage_findings = _create_damage_findings(damaged_frames)
    if damaged_frames and not scans:
        rejected_frames[Finding(ErrorCode.DAMAGED, "; ".join(finding.text for finding in damage_findings))] = (
            damaged_frames
        )
    rejections = [
        Rejection(_build_origin(cause_frames, f"{key}-r{rejection_number}"), cause)
        for rejection_number, (cause, cause_frames) in enumerate(rejected_frames.items(), 1)
    ]
    scans = [
        replace(scan, origin=scan.origin.derive_part_origin(part_number)).copy_with_findings(*damage_findings)
        for part_number, scan in enumerate(scans, 1)
    ]
    if scans:  # the first volume lists the files that belong to no volume
        unused_files = _find_unused_files(
            frames, [scan.origin for scan in scans] + [rejection.origin for rejection in rejections]
        )
        scans[0] = replace(scans[0], origin=replace(scans[0].origin, unused_files=unused_files))
    volumes: list[Scan | Rejection] = [*scans, *rejections]
    return [replace(volume, origin=replace(volume.origin, source=source)) for volume in volumes] if source else volumes


def _group_parallel_frames(frames: list[Frame]) -> list[list[Frame]]:
    """Group `frames` by matrix size, pixel spacing, orientation and spectral properties, in acquisition order."""
    stacks: list[list[Frame]] = []
    stack_by_header: dict[Header, list[Frame]] = {}
    for frame in sorted(
        frames, key=lambda frame: (frame.acquisition_time_s or 0, frame.acquisition_key, frame.instance_number or 0)
    ):
        if frame.header not in stack_by_header:
            # Rotating reformats have one orientation per image. Searching only recent stacks keeps the time linear.
            stack = next((stack for stack in stacks[-16:] if _is_same_grid(stack[0].header, frame.header)), None)
            if stack is None:
                stacks.append(stack := [])
            stack_by_header[frame.header] = stack
        stack_by_header[frame.header].append(frame)
    return stacks


def _is_same_grid(a: Header, b: Header) -> bool:
    return (
        (a.rows, a.columns, a.spectral_fields) == (b.rows, b.columns, b.spectral_fields)
        and np.allclose(
            a.orientation or AXIAL_ORIENTATION, b.orientation or AXIAL_ORIENTATION, atol=ORIENTATION_TOLERANCE
        )
        and np.allclose(a.pixel_spacing_mm or 0, b.pixel_spacing_mm or 0, rtol=SPACING_TOLERANCE)
    )


def _build_scans(frames: list[Frame], key: str, reader_class: type[PixelReader]) -> tuple[list[Scan], list[Frame]]:
    """Return the volumes that the parallel `frames` form, and the bolus monitoring frames."""
    header = frames[0].header
    row_spacing_mm, column_spacing_mm = header.pixel_spacing_mm or (DEFAULT_FIELD_OF_VIEW_MM / header.columns,) * 2
    directions = _compute_directions(header)
    normal = directions[0]
    positions = _compute_frame_positions(frames, normal)
    passes = split_passes(positions.frames, positions.corners_mm @ normal, reader_class)
    in_plane_offset_mm = positions.corners_mm[0] - (positions.corners_mm[0] @ normal) * normal
    shared_findings = (*_iter_header_findings(frames), *positions.findings, *passes.findings)
    scans = []
    for volume, pass_findings in passes.volumes:
        volume_frames = [s.frame for s in volume]
        stack = PlaneStack.from_planes(
            directions,
            corners_mm=in_plane_offset_mm + np.outer([s.offset_mm for s in volume], normal),
            shape=(header.rows, header.columns),
            pixel_spacing_mm=(row_spacing_mm, column_spacing_mm),
            read_planes=create_volume_decoder(volume_frames, reader_class),
        )
        if all(frame.position_mm for frame in volume_frames):  # gantry tilt shifts the corners within the plane
            stack = replace(stack, corners_mm=np.array([frame.position_mm for frame in volume_frames]))
        scan = build_axial_scan(
            stack, _build_origin(volume_frames, key), [frame.instance_number for frame in volume_frames]
        )
        scans.append(replace(scan, findings=(*shared_findings, *pass_findings, *scan.findings)))
    return scans, [s.frame for s in passes.monitoring_slices]


def _iter_header_findings(frames: list[Frame]) -> Iterator[Finding]:
    header = frames[0].header
    if review_reason := SpectralProperties(*header.spectral_fields).find_review_reason():
        yield review_reason
    if not _has_single_series_uid(frames):
        yield _UID_PER_SLICE_FINDING
    if header.orientation is None:
        yield Finding(
            WarningCode.NO_ORIENTATION, "ImageOrientationPatient is missing; the slices were taken to be axial"
        )
    if header.pixel_spacing_mm is None:
        yield Finding(ReviewCode.GUESSED_GEOMETRY, "PixelSpacing is missing, so the size of the anatomy is a guess")


def _compute_directions(header: Header) -> np.ndarray:
    """Return the unit vectors to the next plane, row and column, as the rows of a (3, 3) array."""
    row_direction, column_direction = np.reshape(header.orientation or AXIAL_ORIENTATION, (2, 3))
    directions = np.stack([np.cross(row_direction, column_direction), column_direction, row_direction])
    lengths = np.linalg.norm(directions, axis=1, keepdims=True)
    if not np.allclose(lengths, 1, atol=0.1):
        raise UnreadableError(
            "its ImageOrientationPatient is not two perpendicular unit vectors", ErrorCode.BAD_GEOMETRY
        )
    return directions / lengths


def _compute_frame_positions(frames: list[Frame], normal: np.ndarray) -> _FramePositions:
    """Position `frames` by ImagePositionPatient, else by SliceLocation, else by InstanceNumber."""
    positioned_frames = [frame for frame in frames if frame.position_mm]
    if len(positioned_frames) > len(frames) / 2:
        unpositioned_count = len(frames) - len(positioned_frames)
        finding = Finding(
            WarningCode.UNPLACED_SLICES, f"ignored {unpositioned_count} slices without ImagePositionPatient"
        )
        return _FramePositions(
            positioned_frames,
            np.array([frame.position_mm for frame in positioned_frames]),
            [finding] if unpositioned_count else [],
        )
    if all(frame.slice_location_mm is not None for frame in frames):
        offsets_mm = [frame.slice_location_mm or 0.0 for frame in frames]
        text = "ImagePositionPatient is missing; the slices were placed by SliceLocation"
        return _FramePositions(frames, np.outer(offsets_mm, normal), [Finding(WarningCode.PLACED_BY_LOCATION, text)])
    if all(frame.instance_number is not None for frame in frames):
        spacing_mm = frames[0].header.slice_spacing_mm or DEFAULT_SLICE_SPACING_MM
        offsets_mm = [-spacing_mm * (frame.instance_number or 0) for frame in frames]
        text = "the slices have no positions, so they were placed by InstanceNumber and may mix phases"
        return _FramePositions(frames, np.outer(offsets_mm, normal), [Finding(ReviewCode.GUESSED_GEOMETRY, text)])
    cause = "its slices have no position, location or instance number to order them by"
    raise UnreadableError(cause, ErrorCode.BAD_GEOMETRY)


def _build_origin(frames: list[Frame], record_id: str) -> Origin:
    header = frames[0].header
    instance_uids = {frame.file: frame.instance_uid for frame in frames}
    files = tuple(instance_uids)
    return Origin(
        record_id,
        source=_find_common_path(files),
        files=files,
        study_uid=header.study_uid,
        series_uid=header.series_uid if _has_single_series_uid(frames) else None,
        series_number=header.series_number,
        series_description=header.series_description,
        seconds_after_injection=compute_injection_delay_s(frames),
        acquisition_time_s=compute_start_time_s(frames),
        patient_key=header.grouping_keys.patient_key,
        instance_uids=tuple(instance_uids.values()),
    )


def _find_common_path(files: Sequence[File]) -> str:
    """Return the path of the only file, or the deepest directory that contains all `files`."""
    directories = {file.directory for file in files}
    if len({os.path.isabs(directory) for directory in directories}) > 1:
        directories = set(map(os.path.abspath, directories))
    return str(files[0]) if len(files) == 1 else os.path.commonpath(list(directories)) or "."


def _has_single_series_uid(frames: list[Frame]) -> bool:
    return frames[0].header.grouping_keys.series_key == frames[-1].header.grouping_keys.series_key


def _find_unused_files(frames: list[Frame], origins: list[Origin]) -> tuple[UnusedFile, ...]:
    used_files = {file for origin in origins for file in origin.files}
    reasons = {frame.file: _get_unused_reason(frame) for frame in frames if frame.file not in used_files}
    return tuple(UnusedFile(file, reason) for file, reason in reasons.items())


def _get_unused_reason(frame: Frame) -> str:
    if frame.damage_reason:
        return frame.damage_reason
    return "it repeats a slice, or belongs to no pass" if frame.position_mm else "it has no position of its own"


def _create_damage_findings(frames: list[Frame]) -> list[Finding]:
    findings = list(dict.fromkeys(create_damage_finding(frame.file, frame.damage_reason or "") for frame in frames))
    if (omitted_count := len(findings) - MAX_REPORTED_FILES) > 0:
        return [
            *findings[:MAX_REPORTED_FILES],
            Finding(WarningCode.DAMAGED_SLICES, f"so were {omitted_count} more files"),
        ]
    return findings
