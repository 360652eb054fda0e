"""The formats that store a volume as one array. To add one, write its module and add a row to `VOLUME_FORMATS`."""

from collections.abc import Callable
from typing import NamedTuple

from ct_phase.filesystem.files import File
from ct_phase.formats.volumes import itk, nifti
from ct_phase.scans.scan import Origin, Rejection, Scan


class VolumeFormat(NamedTuple):
    """The functions that detect and read one volume file format."""

    name: str
    # Takes a file and its first bytes. Returns the volume's files, header first, or [] for another format.
    detect_files: Callable[[File, bytes], list[File]]
    read_scans: Callable[[Origin], list[Scan | Rejection]]
    has_opaque_data_files: bool = False  # the data files can be identified only through their header file


VOLUME_FORMATS = {
    volume_format.name: volume_format
    for volume_format in (
        VolumeFormat("itk", itk.detect_files, itk.read_itk, has_opaque_data_files=True),
        VolumeFormat("nifti", nifti.detect_files, nifti.read_nifti),
    )
}
