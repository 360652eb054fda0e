"""Builders of small scans in the formats and encodings that archives use, and helpers for subprocesses."""

import copy
import socket
import subprocess
import sys
import time
import venv
from functools import cache
from importlib import metadata
from pathlib import Path

import nibabel
import numpy as np
import pydicom
from packaging.requirements import Requirement
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from ct_phase import Scan, find_scans
from ct_phase.synthetic.demo_study import create_dicom_datasets, write_series
from ct_phase.synthetic.phantom import FIELD_OF_VIEW_MM, Phantom

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "ct_phase"]
POSITIONS_MM = np.arange(-120.0, 100.0, 20.0)
JPEG_XL = uid.UID("1.2.840.10008.1.2.4.110")
SIZE = 96
SPACING = (20.0, FIELD_OF_VIEW_MM / SIZE, FIELD_OF_VIEW_MM / SIZE)


@cache
def build_volume(phase="venous", seed=0, size=SIZE):
    """Return a read-only phantom in HU with the shape (slices, rows, columns), ordered from inferior to superior."""
    hu = Phantom(seed).render_volume(phase, POSITIONS_MM, size, noise_hu=6)
    hu.flags.writeable = False
    return hu


def build_dicom_series(phase="venous", number=1, study="test", size=SIZE, **tags):
    """Return one dataset per slice of a phantom. `number` is the SeriesNumber, and `tags` is passed to `set_tags`."""
    return set_tags(create_dicom_datasets(build_volume(phase, size=size), POSITIONS_MM, number, study), **tags)


def set_tags(datasets, **tags):
    """Set `tags` in place and return `datasets`. A value may be a function of the slice index; None removes the tag."""
    for index, dataset in enumerate(datasets):
        for keyword, value in tags.items():
            value = value(index) if callable(value) else value
            if value is None:
                dataset.pop(keyword, None)
            else:
                with pydicom.config.disable_value_validation():
                    setattr(dataset, keyword, value)
    return datasets


def write_datasets(datasets, directory, name="{:03d}.dcm", **options):
    directory.mkdir(parents=True, exist_ok=True)
    for index, dataset in enumerate(datasets):
        if not hasattr(dataset, "preamble"):
            dataset.preamble = bytes(128)
        pydicom.dcmwrite(directory / name.format(index), dataset, **options)
    return directory


def list_scans(*paths):
    return [entry for entry in find_scans(*paths) if isinstance(entry, Scan)]


def find_only_scan(*paths):
    (scan,) = find_scans(*paths)
    assert isinstance(scan, Scan), scan
    return scan


def write_encoded(datasets, directory, syntax, fragments=1):
    """Write `datasets` in transfer syntax `syntax` with `fragments` fragments per frame, and return `directory`."""
    import imagecodecs

    encoders = {
        uid.JPEGLosslessSV1: lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=16),
        uid.JPEGLSLossless: imagecodecs.jpegls_encode,
        uid.JPEG2000Lossless: lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="J2K", reversible=True),
        JPEG_XL: lambda pixels: imagecodecs.jpegxl_encode(pixels, lossless=True, effort=1),
        uid.JPEGExtended12Bit: lambda pixels: imagecodecs.jpeg8_encode(pixels, 100, bitspersample=12),
        uid.HTJ2KLossless: lambda pixels: imagecodecs.htj2k_encode(pixels, reversible=True),
    }
    for dataset in datasets:
        pixels = dataset.pixel_array
        if syntax == uid.RLELossless:
            dataset.compress(syntax, generate_instance_uid=False)
        elif syntax in encoders:
            dataset.PixelData = encapsulate(
                [bytes(encoders[syntax](frame)) for frame in pixels.reshape(-1, *pixels.shape[-2:])], fragments
            )
            dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
        elif syntax == uid.ExplicitVRBigEndian:
            dataset.PixelData = pixels.byteswap().tobytes()
        # pydicom cannot write an unknown transfer syntax, so write a UID of the same length and replace it below.
        dataset.file_meta.TransferSyntaxUID = uid.HTJ2KLossless if syntax == JPEG_XL else syntax
    write_series(datasets, directory)
    if syntax == JPEG_XL:
        replace_bytes(directory, uid.HTJ2KLossless.encode(), JPEG_XL.encode())
    return directory


def replace_bytes(directory, old, new):
    for file in directory.iterdir():
        file.write_bytes(file.read_bytes().replace(old, new, 1))
    return directory


def build_sequence(**tags):
    """Return a DICOM sequence with one item that contains `tags`."""
    return set_tags([Dataset()], **tags)


def build_enhanced_ct(datasets, sop_class=uid.EnhancedCTImageStorage):
    """Merge the single-frame `datasets` into one multi-frame dataset."""

    def build_macro(source, *keywords):
        item = Dataset()
        for keyword in keywords:
            setattr(item, keyword, source[keyword].value)
        return [item]

    merged, shared = copy.deepcopy(datasets[0]), Dataset()
    shared.PixelMeasuresSequence = build_macro(merged, "PixelSpacing")
    shared.PlaneOrientationSequence = build_macro(merged, "ImageOrientationPatient")
    merged.SharedFunctionalGroupsSequence, merged.PerFrameFunctionalGroupsSequence = [shared], []
    for dataset in datasets:
        groups = Dataset()
        groups.PlanePositionSequence = build_macro(dataset, "ImagePositionPatient")
        groups.PixelValueTransformationSequence = build_macro(dataset, "RescaleSlope", "RescaleIntercept")
        merged.PerFrameFunctionalGroupsSequence.append(groups)
    moved_keywords = (
        "PixelSpacing",
        "ImageOrientationPatient",
        "ImagePositionPatient",
        "RescaleSlope",
        "RescaleIntercept",
    )
    set_tags([merged], SOPClassUID=sop_class, **dict.fromkeys(moved_keywords))
    merged.set_pixel_data(np.stack([dataset.pixel_array for dataset in datasets]), "MONOCHROME2", 16)
    return merged


def reorder_axes(hu, axes, flips, spacing=SPACING):
    """Permute and flip the (z, y, x) axes of `hu`. Return the array, the LPS axis steps and the origin in mm."""
    steps = (np.eye(3)[::-1] * np.array(spacing)[:, None])[list(axes)]
    array, corner = hu.transpose(axes), np.zeros(3)
    for axis in np.flatnonzero(flips):
        array = np.flip(array, axis)
        corner += steps[axis] * (array.shape[axis] - 1)
        steps[axis] *= -1
    return np.ascontiguousarray(array), steps, corner


def build_reordered_series(hu, axes, flips, spacing=SPACING):
    array, steps, corner = reorder_axes(hu, axes, flips, spacing)
    lengths = np.linalg.norm(steps, axis=1)
    return set_tags(
        create_dicom_datasets(array, np.zeros(len(array))),
        ImagePositionPatient=lambda index: (corner + index * steps[0]).round(4).tolist(),
        ImageOrientationPatient=[*steps[2] / lengths[2], *steps[1] / lengths[1]],
        PixelSpacing=lengths[1:].round(6).tolist(),
    )


def build_nifti(hu, axes=(2, 1, 0), flips=(False,) * 3, image_class=nibabel.Nifti1Image, spacing=SPACING):
    array, steps, corner = reorder_axes(hu, axes, flips, spacing)
    affine = np.eye(4)
    affine[:3] = np.column_stack([*steps, corner]) * [[-1], [-1], [1]]
    return image_class(array, affine)


def run_command(*command, check=True, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert not check or process.returncode == 0, process.stderr[-3000:]
    return process


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within timeout_s={timeout_s}"
        time.sleep(0.01)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for_server(process, port):
    """Wait until `port` accepts connections on loopback or `process` exits."""

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    wait_until(lambda: process.poll() is not None or is_listening())


def create_isolated_python(requirements, directory):
    """Create a virtual environment with only `requirements` and their dependencies, and return its interpreter path.

    The packages are symlinked from the current environment, because installing them takes minutes.
    """
    venv.create(directory, symlinks=True)
    (site_packages,) = directory.glob("lib/*/site-packages")
    pending, visited = list(map(Requirement, requirements)), set()
    while pending:
        requirement = pending.pop()
        if (key := (requirement.name, frozenset(requirement.extras))) in visited:
            continue
        visited.add(key)
        distribution = metadata.distribution(requirement.name)
        for top_level_name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site_packages / top_level_name).exists():
                (site_packages / top_level_name).symlink_to(distribution.locate_file(top_level_name))
        for dependency in map(Requirement, distribution.requires or []):
            if not dependency.marker or any(
                dependency.marker.evaluate({"extra": extra}) for extra in ("", *requirement.extras)
            ):
                pending.append(dependency)
    return directory / "bin/python"
