"""Export of the phantom as a DICOM study."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.uid import CTImageStorage, generate_uid

from ct_phase.phases import PHASES
from ct_phase.synthetic.phantom import BOTTOM_MM, FIELD_OF_VIEW_MM, TOP_MM, Phantom

_INTERCEPT_HU = -1024


def write_demo_study(output_directory: Path, phases: Sequence[str] = PHASES, seed: int = 0) -> None:
    """Write one series per entry of `phases`. Neither directory names nor headers reveal the phase."""
    positions_mm = np.arange(TOP_MM, BOTTOM_MM, -7.5)
    for series_number, phase in enumerate(phases, 1):
        datasets = create_dicom_datasets(
            Phantom(seed).render_volume(phase, positions_mm), positions_mm, series_number, study_key=f"demo {seed}"
        )
        write_series(datasets, output_directory / f"series-{series_number}")


def write_series(datasets: Iterable[Dataset], output_directory: Path) -> None:
    """Write `datasets` as numbered .dcm files, creating `output_directory` if necessary."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for file_number, dataset in enumerate(datasets, 1):
        dataset.save_as(output_directory / f"{file_number:05d}.dcm", enforce_file_format=True)


def create_dicom_datasets(
    hu: np.ndarray, positions_mm: np.ndarray, series_number: int = 1, study_key: str = "demo"
) -> list[Dataset]:
    """Return one axial CT dataset per slice of `hu`, spanning the phantom's field of view.

    The UIDs are derived deterministically from `study_key` and `series_number`.
    """
    study_uid, series_uid = (
        generate_uid(entropy_srcs=[study_key]),
        generate_uid(entropy_srcs=[study_key, f"/{series_number}"]),
    )
    datasets = []
    for instance_number, (image, z) in enumerate(zip(hu, positions_mm, strict=True), 1):
        dataset = Dataset()
        dataset.SOPClassUID, dataset.Modality = CTImageStorage, "CT"
        dataset.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL"]
        dataset.PatientName = dataset.PatientID = "SYNTHETIC"
        dataset.StudyInstanceUID, dataset.SeriesInstanceUID = study_uid, series_uid
        dataset.SeriesNumber, dataset.AcquisitionNumber, dataset.InstanceNumber = series_number, 1, instance_number
        dataset.SeriesDescription = f"Synthetic abdomen {series_number}"
        dataset.ImagePositionPatient = [-FIELD_OF_VIEW_MM / 2, -FIELD_OF_VIEW_MM / 2, round(float(z), 4)]
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        dataset.PixelSpacing = [round(FIELD_OF_VIEW_MM / length, 6) for length in image.shape]
        dataset.RescaleSlope, dataset.RescaleIntercept = 1, _INTERCEPT_HU
        dataset.set_pixel_data(
            (image - _INTERCEPT_HU).astype(np.uint16), "MONOCHROME2", 16, generate_instance_uid=False
        )
        dataset.SOPInstanceUID = generate_uid(entropy_srcs=[series_uid, f"/{instance_number}"])
        datasets.append(dataset)
    return datasets
