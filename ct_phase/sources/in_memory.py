"""Opens in-memory inputs: nibabel images, pydicom datasets and arrays."""

import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pydicom
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset

from ct_phase.errors import UnreadableError, convert_error_to_finding
from ct_phase.filesystem.files import File
from ct_phase.findings import ErrorCode
from ct_phase.formats.dicom.checksums import compute_checksum_parts
from ct_phase.formats.dicom.codecs import ITEM_TAG
from ct_phase.formats.dicom.frames import Frame
from ct_phase.formats.dicom.headers import FrameReader
from ct_phase.formats.dicom.series import read_series
from ct_phase.formats.volumes.arrays import read_array
from ct_phase.formats.volumes.nifti import read_nibabel
from ct_phase.scans.scan import Origin, Rejection, Scan
from ct_phase.sources.index_schema import MAX_FRAMES_TO_MERGE, MIN_SERIES_TO_MERGE
from ct_phase.utils.hashing import compute_digest

IN_MEMORY_SOURCE = "<memory>"
_FIRST_MAIN_TAG = 0x00080000


def is_dicom_list(value: object) -> bool:
    """Return whether `value` is a non-empty sequence of pydicom datasets."""
    return isinstance(value, Sequence) and len(value) > 0 and all(isinstance(item, pydicom.Dataset) for item in value)


def open_in_memory(value: Any, spacing_mm: Sequence[float] | None = None) -> list[Scan | Rejection]:
    """Return the volumes in `value`, with a `Rejection` for whatever cannot be read.

    `value` is a nibabel image, one or more pydicom datasets, an HU array or `{"array": ..., "spacing": ...}`. An array
    and its `spacing_mm` are ordered (slices, rows, columns).
    """
    if isinstance(value, Scan | Rejection):
        return [value]
    origin = Origin(compute_digest(type(value).__name__), IN_MEMORY_SOURCE)
    try:
        if isinstance(value, pydicom.Dataset):
            return _open_datasets([value])
        if is_dicom_list(value):
            return _open_datasets(value)
        if hasattr(value, "dataobj") and hasattr(value, "affine"):
            key = _compute_voxel_key(np.asanyarray(value.dataobj), value.affine)
            return read_nibabel(value, Origin(key, value.get_filename() or IN_MEMORY_SOURCE))
        if isinstance(value, Mapping) and "array" in value:
            value, spacing_mm = np.asarray(value["array"]), value.get("spacing", spacing_mm)
        if hasattr(value, "__array__"):
            hu = np.asarray(value)
            return read_array(hu, spacing_mm, Origin(_compute_voxel_key(hu, spacing_mm), IN_MEMORY_SOURCE))
        raise UnreadableError(
            f"an input is a path, a nibabel image, pydicom datasets or an HU array; got {type(value).__name__}",
            ErrorCode.UNSUPPORTED,
        )
    except Exception as error:
        return [Rejection(origin, convert_error_to_finding(error))]


def _compute_voxel_key(voxels: np.ndarray, geometry: Any) -> str:
    sample = voxels[(slice(None, None, 3),) * voxels.ndim]
    return compute_digest(voxels.shape, np.asarray(geometry).tolist(), zlib.crc32(sample.tobytes()))


def _open_datasets(datasets: Sequence[pydicom.Dataset]) -> list[Scan | Rejection]:
    """Encode `datasets` as in-memory files, so that they go through the same reader as files on disk."""
    volumes: list[Scan | Rejection] = []
    frames_by_series: dict[str, list[Frame]] = defaultdict(list)
    reader = FrameReader()
    with warnings.catch_warnings(action="ignore"):
        for dataset_index, dataset in enumerate(datasets):
            path = f"{IN_MEMORY_SOURCE}/{dataset_index}"
            try:
                file = File(path, content=_encode_dataset(dataset))
                for frame in reader.read_frames(file, file.open()):
                    frames_by_series[frame.header.grouping_keys.series_key].append(frame)
            except Exception as error:
                volumes.append(Rejection(Origin(compute_digest(path), path), convert_error_to_finding(error)))
        used_keys: set[str] = set()
        for frames in _merge_single_slice_series(frames_by_series).values():
            key = compute_digest(*compute_checksum_parts(frames))
            key = compute_digest(key, len(used_keys)) if key in used_keys else key  # one scan under two patient ids
            used_keys.add(key)
            volumes += read_series(frames, key)
    return volumes


def _merge_single_slice_series(frames_by_series: dict[str, list[Frame]]) -> dict[str, list[Frame]]:
    """Merge single-slice series that have the same merge key, as the index does for files."""
    merge_keys = {
        key: frames[0].header.grouping_keys.merge_key
        for key, frames in frames_by_series.items()
        if len(frames) <= MAX_FRAMES_TO_MERGE
    }
    series_counts = Counter(merge_keys.values())
    merged_series: dict[str, list[Frame]] = defaultdict(list)
    for key, frames in frames_by_series.items():
        merge_key = merge_keys.get(key)
        merged_series[merge_key if merge_key and series_counts[merge_key] >= MIN_SERIES_TO_MERGE else key] += frames
    return merged_series


def _encode_dataset(dataset: pydicom.Dataset) -> bytes:
    """Encode `dataset` without its transfer syntax, which may be blank, stale or unknown to pydicom.

    The reader detects the encoding from the bytes.
    """
    main_dataset = dataset[_FIRST_MAIN_TAG:]
    if (pixel_data := main_dataset.get("PixelData")) and pixel_data.startswith(ITEM_TAG):
        main_dataset["PixelData"] = pydicom.DataElement("PixelData", "OB", pixel_data, is_undefined_length=True)
    _, is_little_endian = dataset.original_encoding
    is_declared_big_endian = (
        getattr(dataset, "file_meta", {}).get("TransferSyntaxUID") == pydicom.uid.ExplicitVRBigEndian
    )
    buffer = DicomBytesIO()
    buffer.is_implicit_VR = any(element.VR is None for element in main_dataset.elements())
    buffer.is_little_endian = not is_declared_big_endian if is_little_endian is None else is_little_endian
    write_dataset(buffer, main_dataset)
    return buffer.getvalue()
