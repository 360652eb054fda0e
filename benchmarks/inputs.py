"""Generator of the benchmark inputs (2 GB): `python benchmarks/inputs.py OUTPUT_DIRECTORY`.

The inputs are real scans from --data, resampled to a scanner's matrix size, with added noise and a real scanner's DICOM
header.
"""

import argparse
import csv
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import SimpleITK
from scipy import ndimage

from ct_phase import Scan, find_scans
from ct_phase.synthetic.demo_study import create_dicom_datasets, write_series
from ct_phase.synthetic.phantom import FIELD_OF_VIEW_MM

MATRIX_SIZE, NOISE_HU = 512, 12
ARCHIVE_SLICE_COUNTS = (50, 60, 80, 90, 100, 120, 140, 150, 160, 220, 300, 330) * 2  # 150 on average
JPEG_2000_INTERVAL = 6
SERIES_SLICE_COUNTS = {"small": 150, "large": 600}  # the series that are written in every file format
VOXEL_TYPES = {"int16": SimpleITK.sitkInt16, "int32": SimpleITK.sitkInt32}  # as written by dcm2niix and SimpleITK
REFERENCE_HEADER_PATH = "dicom/liver-study/2-pre/1-01.dcm"


def simulate_acquisition(scan: Scan, slice_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Resample `scan` to `slice_count` noisy slices of `MATRIX_SIZE`; return their HU and positions in mm."""
    hu, rng = scan.read(), np.random.default_rng(slice_count)
    steps = FIELD_OF_VIEW_MM / MATRIX_SIZE / np.array(scan.pixel_spacing_mm)
    offset = (np.array(hu.shape[1:]) - steps * MATRIX_SIZE) / 2
    resampled = [
        ndimage.affine_transform(image, steps, offset, (MATRIX_SIZE, MATRIX_SIZE), order=1, cval=-1000) for image in hu
    ]
    in_field_of_view = np.hypot(*np.ogrid[-1 : 1 : MATRIX_SIZE * 1j, -1 : 1 : MATRIX_SIZE * 1j]) <= 1
    volume = np.empty((slice_count, MATRIX_SIZE, MATRIX_SIZE), np.int16)
    for index, position in enumerate(np.linspace(0, len(hu) - 1.001, slice_count)):
        below, above = resampled[int(position)], resampled[int(position) + 1]
        noise = NOISE_HU * rng.standard_normal(below.shape, np.float32)
        volume[index] = np.where(
            in_field_of_view, below + np.float32(position % 1) * (above - below) + noise, -1024
        ).clip(min=-1024)
    return volume, np.linspace(0, np.ptp(scan.positions_mm), slice_count)


def write_benchmark_series(
    scan: Scan, slice_count: int, series_number: int, header: pydicom.Dataset, output_directory: Path, jpeg_2000: bool
) -> None:
    """Write a resampled `scan` as a DICOM series, with missing elements copied from `header`."""
    datasets = create_dicom_datasets(
        *simulate_acquisition(scan, slice_count), series_number, study_key=f"benchmark {series_number}"
    )
    for dataset in datasets:
        for element in header:
            dataset.setdefault(element.tag, element)
        if jpeg_2000:
            codestream = imagecodecs.jpeg2k_encode(dataset.pixel_array, codecformat="J2K", reversible=True)
            dataset.PixelData = pydicom.encaps.encapsulate([codestream])
            dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
            dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEG2000Lossless
    write_series(datasets, output_directory)


def main(output_directory: Path, data: Path) -> None:
    header = pydicom.dcmread(data / REFERENCE_HEADER_PATH, stop_before_pixels=True)
    with (data / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    scans = [next(find_scans(data / row["path"])) for row in rows]
    for series_number, (slice_count, scan) in enumerate(zip(ARCHIVE_SLICE_COUNTS, scans[::2], strict=False), 1):
        write_benchmark_series(
            scan,
            slice_count,
            series_number,
            header,
            output_directory / f"archive/{series_number:02d}",
            series_number % JPEG_2000_INTERVAL == 0,
        )
    venous = next(scan for scan, row in zip(scans, rows, strict=True) if row["phase"] == "venous")
    write_benchmark_series(
        venous, SERIES_SLICE_COUNTS["small"], 99, header, output_directory / "small-jpeg2000", jpeg_2000=True
    )
    for name, slice_count in SERIES_SLICE_COUNTS.items():
        write_benchmark_series(venous, slice_count, slice_count, header, output_directory / name, jpeg_2000=False)
        for archive_format in ("zip", "gztar"):
            shutil.make_archive(str(output_directory / name), archive_format, output_directory / name)
        files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(output_directory / name))
        for type_name, voxel_type in VOXEL_TYPES.items():
            SimpleITK.WriteImage(
                SimpleITK.ReadImage(files, voxel_type), output_directory / f"{name}.{type_name}.nii.gz"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--data", type=Path, default=Path("../shared/ct"), help="directory of the real scans")
    main(**vars(parser.parse_args()))
