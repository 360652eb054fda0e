"""The inputs from which release 0.2.0 (commit 888b0c3) wrote the files in this directory."""

from builders import build_dicom_series, build_nifti, build_reordered_series, build_volume, set_tags, write_datasets

MATRIX_SIZE = 192


def write_export(directory):
    """Write the input files to `directory` and return it.

    They produce records of every status, warnings, a series with two passes, and studies with and without a UID.
    """
    second_pass = build_dicom_series(
        "venous", 2, size=MATRIX_SIZE, AcquisitionNumber=2, SOPInstanceUID=lambda i: f"1.2.3.{i}"
    )
    write_datasets(
        build_dicom_series("arterial", 2, size=MATRIX_SIZE, SeriesDescription="=arterial") + second_pass,
        directory / "a/mixed",
    )
    write_datasets(
        build_dicom_series("non-contrast", 1, size=MATRIX_SIZE, SeriesDescription="portal"), directory / "a/plain"
    )
    write_datasets(build_dicom_series("venous", 3, size=MATRIX_SIZE, PixelSpacing=None), directory / "a/no-spacing")
    write_datasets(
        build_dicom_series("venous", 4, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[:1], directory / "a/localizer"
    )
    coronal = build_reordered_series(build_volume().repeat(4, 0), (1, 0, 2), (False, True, False), (5, 4, 4))
    write_datasets(set_tags(coronal, StudyInstanceUID=None, SeriesInstanceUID="1.2.3.99"), directory / "b")
    (directory / "c").mkdir()
    build_nifti(build_volume("delayed", size=MATRIX_SIZE), spacing=(20, 2, 2)).to_filename(directory / "c/delayed.nii")
    (directory / "c/broken.nii").write_text("no")
    return directory
