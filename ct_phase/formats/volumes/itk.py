"""Reads NRRD and MetaImage through SimpleITK, which loads only complete images, and only from disk."""

import math
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

from ct_phase.errors import UnreadableError
from ct_phase.filesystem import limits
from ct_phase.filesystem.files import File
from ct_phase.findings import ErrorCode
from ct_phase.formats.volumes.arrays import (
    PLACEHOLDER_SPACING_FINDING,
    StoredArray,
    build_scans,
    create_non_ct_rejection,
    is_default_affine,
)
from ct_phase.scans.scan import Origin, Rejection, Scan

ITK_SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")

_MAX_HEADER_BYTES = 2**20
_MM_PER_UNIT = {
    r"mm|millimet(er|re)s?": 1.0,
    r"cm|centimet(er|re)s?": 10.0,
    r"m|met(er|re)s?": 1000.0,
    r"[uµ]m|microns?|micromet(er|re)s?": 0.001,
}


class _TextHeader:
    """The text header of a file, for the fields that SimpleITK does not expose."""

    def __init__(self, file: File) -> None:
        with file.open() as stream:
            self._prefix = stream.read(_MAX_HEADER_BYTES)

    def get_values(self, field_pattern: str) -> list[str]:
        """Return the value of every line whose field name matches `field_pattern`."""
        lines = re.findall(rb"(?im)^[ \t]*(?:%b)[ \t]*[:=][ \t]*(.*?)[ \t\r]*$" % field_pattern.encode(), self._prefix)
        return [line.decode(errors="surrogateescape") for line in lines]


def detect_files(file: File, prefix: bytes) -> list[File]:
    """Return `file` and any detached data file if it is a NRRD or MetaImage header. `prefix` is its first bytes."""
    return [file, *find_detached_files(file)] if file.name.lower().endswith(ITK_SUFFIXES) and any(prefix) else []


def find_detached_files(file: File) -> list[File]:
    """Return the data file that the header `file` names, if any.

    Raises UnreadableError unless it is a single file in the same directory, outside any archive.
    """
    header_values = _TextHeader(file).get_values("data ?file|ElementDataFile")
    names = [name.removeprefix("./") for name in header_values if name.upper() != "LOCAL"]
    if names and (file.member or any(re.search(r"[/\\%]|^LIST", name) for name in names)):
        cause = "its pixel data must be inside it or in one file beside it, and not in an archive"
        raise UnreadableError(cause, ErrorCode.UNSUPPORTED)
    return [file.get_sibling(name) for name in names]


def read_itk(origin: Origin) -> list[Scan | Rejection]:
    """Read the volumes of `origin.files[0]`. An archive member is first extracted to a temporary file."""
    file = origin.files[0]
    if file.member is None:
        return _read_path(file.path, origin)
    limits.check_uncompressed_size(file.size, limits.MAX_ITK_BYTES)
    with tempfile.TemporaryDirectory() as temporary_directory:
        temporary_path = Path(temporary_directory, "volume" + Path(file.name).suffix.lower())
        with file.open() as source, temporary_path.open("wb") as target:
            shutil.copyfileobj(source, target)
        return _read_path(str(temporary_path), origin)


def _read_path(path: str, origin: Origin) -> list[Scan | Rejection]:
    import SimpleITK

    header, reader = _TextHeader(File(path)), SimpleITK.ImageFileReader()
    reader.SetFileName(path)
    reader.SetImageIO("NrrdImageIO" if path.lower().endswith((".nrrd", ".nhdr")) else "MetaImageIO")
    reader.ReadImageInformation()
    shape, axis_count, component_count = reader.GetSize(), reader.GetDimension(), reader.GetNumberOfComponents()
    # ITK gives the volumes of a Slicer sequence as the components of each voxel.
    is_sequence = any(re.search(r"\b(list|time)\b", kinds) for kinds in header.get_values("kinds"))
    if component_count > 1 and not is_sequence:
        return [create_non_ct_rejection(origin, "a colour or vector image")]
    if axis_count < 3:
        return [create_non_ct_rejection(origin, "a single 2D image")]
    plane_count = math.prod(shape[2:])
    voxel_bytes = SimpleITK.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
    limits.check_dimensions(shape[1], shape[0], plane_count * component_count, voxel_bytes, limits.MAX_ITK_BYTES)
    image = reader.Execute()
    affine = np.eye(4)
    affine[:3, :3] = (np.reshape(image.GetDirection(), (axis_count, axis_count)) * image.GetSpacing())[:3, :3]
    affine[:3, 3] = image.GetOrigin()[:3]

    def read_plane(plane_index: int) -> np.ndarray:
        voxels = SimpleITK.GetArrayViewFromImage(image).reshape(plane_count, shape[1], shape[0], component_count)
        return voxels[plane_index % plane_count, :, :, plane_index // plane_count].copy()

    spacing_values = header.get_values("space directions|spacings|ElementSpacing|ElementSize")
    has_spacing = spacing_values and not is_default_affine(affine)
    array = StoredArray(
        shape=(*shape, component_count),
        dtype=read_plane(0).dtype,
        affine=affine * _parse_mm_per_unit(header),
        read_plane=read_plane,
        findings=() if has_spacing else (PLACEHOLDER_SPACING_FINDING,),
    )
    return build_scans(array, origin)


def _parse_mm_per_unit(header: _TextHeader) -> float:
    """Return the length unit in mm. NRRD has one per spatial axis, or else per array axis, which may include time."""
    names = re.findall('"(.*?)"', " ".join(header.get_values("space units") or header.get_values("units")).lower())
    factors = {mm for name in names for unit, mm in _MM_PER_UNIT.items() if re.fullmatch(unit, name)}
    if len(factors) > 1:
        raise UnreadableError("its axes have different units of length", ErrorCode.BAD_GEOMETRY)
    return factors.pop() if factors else 1.0
