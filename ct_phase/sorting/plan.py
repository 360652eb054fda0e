"""Plans the output path of each volume and of each of its files. This module writes nothing."""

import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from ct_phase.filesystem.files import File
from ct_phase.formats.volumes import nifti
from ct_phase.records.ordering import get_hanging_rank, hanging_order
from ct_phase.records.record import OK, REVIEW, Record
from ct_phase.sorting.conversion import NIFTI_FILE_NAME


class Placement(NamedTuple):
    """A volume's record and its directory in the output."""

    record: Record
    folder: str | None  # relative to the output directory; None if the volume is excluded


class PlannedFile(NamedTuple):
    """A source file and its target: one row of `index.csv`."""

    placement: Placement
    file: File
    target_path: str | None = None  # relative to the output; None if the file is only listed
    exclusion_reason: str | None = None  # why the file belongs to no volume of its series
    volume_index: int | None = None  # 0-based index of the volume to extract from a 4D NIfTI
    is_converted: bool = False  # if true, all files of the volume have the same target


def needs_conversion(record: Record) -> bool:
    """Return False if the volume of `record` is already a NIfTI file, which is written without conversion."""
    return bool(record.sop_instance_uids) or not _is_splittable(record)


def plan_placements(
    records: Sequence[Record], excluded_ids: Container[str], converted_ids: Container[str]
) -> list[Placement]:
    """Return the placements of `records`, in hanging order. Volumes in `excluded_ids` get no directory."""
    multi_volume_files = _find_multi_volume_files(records)

    def get_directory(record: Record) -> str | None:
        is_separable = (
            record["id"] in converted_ids or multi_volume_files.isdisjoint(record.files) or _is_splittable(record)
        )
        return None if record["id"] in excluded_ids else _build_volume_directory(record, is_separable)

    return [Placement(record, get_directory(record)) for study in hanging_order(records) for record in study]


def plan_files(placements: Sequence[Placement], converted_ids: Container[str]) -> Iterator[PlannedFile]:
    """Yield a `PlannedFile` for each source file of `placements`, including the files that are only listed."""
    multi_volume_files = _find_multi_volume_files([placement.record for placement in placements])
    for placement in placements:
        record, directory = placement
        if directory is None:
            yield from (PlannedFile(placement, file) for file in record.files or [File(record["source"])])
        elif record["id"] in converted_ids:
            yield from (
                PlannedFile(placement, file, f"{directory}/{NIFTI_FILE_NAME}", is_converted=True)
                for file in record.files
            )
        elif record.files[0] in multi_volume_files and _is_splittable(record):
            (file_name,) = _build_file_names(record)
            yield PlannedFile(
                placement, record.files[0], f"{directory}/{file_name}", volume_index=(record["part"] or 1) - 1
            )
        else:
            for file, file_name in zip(record.files, _build_file_names(record), strict=True):
                yield PlannedFile(placement, file, f"{directory}/{file_name}")
        yield from (
            PlannedFile(placement, file, exclusion_reason=reason) for file, reason in record.origin.unused_files
        )


def _find_multi_volume_files(records: Sequence[Record]) -> set[File]:
    """Return the files that contain more than one volume."""
    volume_counts = Counter(file for record in records if record["part"] for file in record.files)
    return {file for file, count in volume_counts.items() if count > 1}


def _is_splittable(record: Record) -> bool:
    """Return whether `record` is one NIfTI file. Splitting a multi-frame DICOM file would require new instances."""
    return len(record.files) == 1 and nifti.detect_suffix(record.files[0]) is not None


def _build_volume_directory(record: Record, is_separable: bool) -> str:
    """Return the volume's relative directory: study, phase or `review`, then series number and id.

    Descriptions and UIDs are not used, because they may identify a patient or contain arbitrary text. `is_separable` is
    false if the volume's file also contains other volumes, so that it cannot be assigned to one phase.
    """
    phase_directory = (
        f"{get_hanging_rank(record) + 1}-{_sanitize_name(record['label'] or '')}"
        if record["status"] == OK and is_separable
        else REVIEW
    )
    series_prefix = "" if record["series_number"] is None else f"series-{record['series_number']}-"
    return f"{record['study']}/{phase_directory}/{series_prefix}{record['id']}"


def _build_file_names(record: Record) -> list[str]:
    files = record.files
    if record.sop_instance_uids:
        return [f"{file_number:05d}.dcm" for file_number in range(1, len(files) + 1)]
    if len(files) > 1 and (header := nifti.PAIR_NAME_PATTERN.fullmatch(files[0].name)):
        return ["volume" + file.name.removeprefix(header["stem"]).lower() for file in files]
    if len(files) > 1:  # a header file refers to its data file by name
        return [file.name for file in files]
    return ["volume" + (nifti.detect_suffix(files[0]) or PurePath(files[0].name).suffix.lower())]


def _sanitize_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[:40]
