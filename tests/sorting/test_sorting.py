import csv
import shutil
from functools import partial

import nibabel
import numpy as np
import pytest
from builders import build_dicom_series, build_enhanced_ct, build_nifti, build_volume, find_only_scan, write_datasets
from pydicom import uid

from ct_phase import best_volumes, hanging_order, predict, sort_studies
from ct_phase.synthetic.demo_study import create_dicom_datasets


@pytest.fixture
def run_sort(cli, stub_model):
    return partial(cli, "sort", "--model", stub_model)


@pytest.fixture
def source(tmp_path):
    """Write a study whose second series mixes two phases, with a volume that needs review and a localizer."""
    venous = build_dicom_series("venous", 2, AcquisitionNumber=2, SOPInstanceUID=lambda i: uid.generate_uid())
    write_datasets(venous + build_dicom_series("arterial", 2, SeriesDescription="../../x"), tmp_path / "in/a")
    write_datasets(build_dicom_series("non-contrast", 7), tmp_path / "in/b")
    write_datasets(build_dicom_series("venous", 8, PixelSpacing=None), tmp_path / "in/c")
    write_datasets(
        build_dicom_series("venous", 9, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[:1], tmp_path / "in/d"
    )
    return tmp_path / "in"


def read_snapshot(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("link", [[], ["--link"]])
def test_study_is_sorted_in_hanging_order(run_sort, source, tmp_path, link):
    before = read_snapshot(source)
    assert run_sort(source, "--output", tmp_path / "out", *link)[0] == 0
    (study,) = (tmp_path / "out").glob("study-*")
    assert sorted(group.name for group in study.iterdir()) == ["1-non-contrast", "2-arterial", "3-venous", "review"]
    np.testing.assert_array_equal(find_only_scan(study / "2-arterial").read(), build_volume("arterial"))
    with (tmp_path / "out/index.csv").open() as index:
        rows = list(csv.DictReader(index))
    assert sorted(row["source_file"] for row in rows) == sorted(map(str, before))
    sorted_files = [tmp_path / "out" / row["sorted_file"] for row in rows if row["sorted_file"]]
    assert [file.is_symlink() for file in sorted_files] == [bool(link)] * 44
    assert read_snapshot(source) == before


def test_rerun_repairs_output_without_writing_through_symlinks(stub_model, source, tmp_path):
    before = read_snapshot(source)
    sort_studies(source, tmp_path / "out", model=stub_model, link=True)
    next((tmp_path / "out").rglob("*.dcm")).unlink()
    sort_studies(source, tmp_path / "out", model=stub_model)
    assert [file.is_symlink() for file in (tmp_path / "out").rglob("*.dcm")] == [False] * 44
    assert read_snapshot(source) == before


def test_dry_run_writes_nothing(run_sort, source, tmp_path):
    status, stdout, _ = run_sort(source, "--output", tmp_path / "out", "--dry-run")
    assert (status, "2-arterial" in stdout, (tmp_path / "out").exists()) == (0, True, False)


def test_nested_or_conflicting_output_is_rejected(run_sort, source, tmp_path):
    assert run_sort(source, "--output", source / "sorted")[0] == 2
    (tmp_path / "unrelated").mkdir()
    (tmp_path / "unrelated/index.csv").write_text("my own\n")
    assert run_sort(source, "--output", tmp_path / "unrelated")[0] == 2
    run_sort(source, "--output", tmp_path / "out")
    before = read_snapshot(tmp_path / "out")
    assert run_sort(source, "--output", tmp_path / "out", "--phase", "venous")[0] == 2
    assert read_snapshot(tmp_path / "out") == before


def test_zip_input_is_sorted(stub_model, source, tmp_path):
    sort_studies(
        shutil.make_archive(tmp_path / "study", "zip", source),
        tmp_path / "out",
        model=stub_model,
        link=True,
        phase="Portal Venous",
    )
    np.testing.assert_array_equal(find_only_scan(*(tmp_path / "out").glob("study-*")).read(), build_volume("venous"))


def test_best_volume_has_thinnest_slices_among_long_volumes(stub_model, tmp_path):
    upsampled = build_volume("venous").repeat(2, 0)
    write_datasets(build_dicom_series("venous", 1), tmp_path / "thick")
    write_datasets(create_dicom_datasets(upsampled, 10.0 * np.arange(22), 2, "test"), tmp_path / "thin")
    write_datasets(create_dicom_datasets(upsampled, 5.0 * np.arange(22), 3, "test"), tmp_path / "thinner but short")
    write_datasets(build_dicom_series("non-contrast", 4), tmp_path / "z")
    records = list(predict(tmp_path, model=stub_model))
    assert [[r["label"] for r in study] for study in hanging_order(records)] == [["non-contrast", *["venous"] * 3]]
    assert [record["source"] for record in best_volumes(records, "venous")] == [str(tmp_path / "thin")]


def test_multiphase_file_is_not_written_to_phase_directory(stub_model, tmp_path):
    phases = ("arterial", "venous")
    write_datasets(
        [build_enhanced_ct([dataset for phase in phases for dataset in build_dicom_series(phase)])], tmp_path / "in/a"
    )
    images = [build_nifti(build_volume(phase)) for phase in phases]
    image_4d = nibabel.Nifti1Image(np.stack([image.dataobj for image in images], -1), images[0].affine)
    image_4d.to_filename(tmp_path / "in/4d.nii.gz")
    sort_studies(tmp_path / "in", tmp_path / "out", model=stub_model, link=True)
    assert {file.parents[1].name for file in (tmp_path / "out").rglob("*.dcm")} == {"review"}
    np.testing.assert_array_equal(find_only_scan(*(tmp_path / "out").glob("*/3-venous")).read(), build_volume("venous"))
