"""Sorting with existing results and corrections, summary tables, and NIfTI conversion."""

import csv
from functools import partial

import nibabel
import numpy as np
import pytest
import SimpleITK
from builders import (
    POSITIONS_MM,
    build_dicom_series,
    build_enhanced_ct,
    build_nifti,
    build_volume,
    find_only_scan,
    run_command,
    write_datasets,
)
from peers import find_program

from ct_phase import best_volumes, predict, predict_to_file, read_results, sort_studies
from ct_phase.records.matching import VolumeMatcher
from ct_phase.records.record import Record
from ct_phase.results.corrections import Corrections
from ct_phase.runtimes.onnx_runtime import OnnxRuntime


@pytest.fixture
def run_sort(cli, stub_model, tmp_path):
    return partial(cli, "sort", tmp_path / "in", "--model", stub_model, "--output", tmp_path / "out")


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def write_two_studies(directory):
    times = {"non-contrast": "235900", "arterial": "235950", "venous": "000030"}
    for series_number, (phase, time) in enumerate(times.items(), 1):
        write_datasets(
            build_dicom_series(phase, series_number, "one", PatientID="007", AcquisitionTime=time),
            directory / f"one/{phase}",
        )
    write_datasets(build_dicom_series("arterial", 1, "two", PatientID="=2+2"), directory / "two/arterial")


def test_sort_classifies_only_volumes_missing_from_results(stub_model, tmp_path):
    class CountingRuntime(OnnxRuntime):
        calls = 0

        def __call__(self, pixel_values):
            self.calls += 1
            return super().__call__(pixel_values)

    write_two_studies(tmp_path / "old location")
    predict_to_file(tmp_path / "old location", tmp_path / "results.csv", model=stub_model)
    (tmp_path / "old location").rename(tmp_path / "in")
    write_datasets(build_dicom_series("delayed", 4, "two"), tmp_path / "in/two/new")
    planned_files = sort_studies(
        tmp_path / "in",
        tmp_path / "out",
        results=tmp_path / "results.csv",
        model=(model := CountingRuntime(stub_model)),
    )
    assert (model.calls, len(planned_files), len(list(tmp_path.glob("out/*/*/*/00001.dcm")))) == (1, 5, 5)


def test_summary_tables_contain_tags_and_exclusion_reasons(run_sort, tmp_path):
    write_two_studies(tmp_path / "in")
    assert run_sort("--phase", "venous", "--convert", "nifti", "--tags", "patientid", "Rows")[0] == 0
    (delivered,) = read_rows(tmp_path / "out/volumes.csv")
    assert [delivered[key] for key in ("PatientID", "Rows", "phase", "decided_by")] == ["007", "96", "venous", "model"]
    np.testing.assert_array_equal(find_only_scan(tmp_path / "out" / delivered["path"]).read(), build_volume("venous"))
    first_study, second_study = read_rows(tmp_path / "out/studies.csv")
    assert (first_study["phases"], first_study["non_contrast_to_arterial_s"], first_study["arterial_to_venous_s"]) == (
        "non-contrast | arterial | venous",
        "50.0",
        "40.0",
    )
    assert (second_study["PatientID"], second_study["placed"], second_study["why_nothing"]) == (
        "'=2+2",
        "0",
        "it has no venous volume",
    )
    assert run_sort("--phase", "venous", "--convert", "nifti", "--tags", "PatientID,Rows")[0] == 0
    assert "would lose its column PatientID" in run_sort("--phase", "venous", "--convert", "nifti")[2]


def test_tables_contain_no_patient_identifier_without_tags_option(run_sort, tmp_path):
    write_datasets(build_dicom_series(PatientID="SECRET", PatientName="SECRET"), tmp_path / "in")
    status, stdout, stderr = run_sort("--convert", "nifti")
    tables = {path.name: path.read_text() for path in tmp_path.glob("out/*.csv")}
    row_counts = {name: len(text.splitlines()) - 1 for name, text in tables.items()}
    assert (status, row_counts) == (0, {"index.csv": 11, "volumes.csv": 1, "studies.csv": 1})
    assert "SECRET" not in "".join([*tables.values(), stdout, stderr])


@pytest.mark.parametrize("name", ["results.csv", "results.jsonl"])
def test_tags_can_be_added_to_existing_results(cli, stub_model, tmp_path, name):
    write_datasets(
        build_dicom_series(PatientID="007", SpecificCharacterSet="ISO_IR 192", PatientName="Zoë^B"), tmp_path / "in/a"
    )
    build_nifti(build_volume()).to_filename(tmp_path / "in/b.nii")
    run_predict = partial(cli, "predict", tmp_path / "in", "--model", stub_model)
    run_predict("--output", tmp_path / name)
    assert "007" not in {value for record in read_results(tmp_path / name) for value in map(str, record.values())}
    for _ in range(2):
        run_predict("--output", tmp_path / name, "--tags", "PatientID", "PatientName")
        assert [(r["PatientID"], r["PatientName"]) for r in read_results(tmp_path / name)] == [
            ("007", "Zoë^B"),
            (None, None),
        ]
    assert not list(tmp_path.glob("*.removed.*"))
    assert all(
        "007" in run_predict("--format", output_format, "--tags", "PatientID")[1]
        for output_format in ("table", "csv", "jsonl")
    )
    assert [record["PatientID"] for record in predict(tmp_path / "in", tags="PatientID", model=stub_model)] == [
        "007",
        None,
    ]


@pytest.mark.parametrize(
    ("name", "message"), [("PatiendID", "did you mean PatientID"), ("PixelData", "cannot be a column")]
)
def test_invalid_tag_is_rejected_before_processing(run_sort, name, message):
    status, _, stderr = run_sort("--tags", name)
    assert (status, message in stderr) == (2, True)


def test_corrections_override_predictions(run_sort, stub_model, tmp_path):
    write_two_studies(tmp_path / "in")
    ids = {
        record["source"].removeprefix(f"{tmp_path}/in/"): record["id"]
        for record in predict(tmp_path / "in", model=stub_model)
    }
    text = f"My review\nID;Phase;Note\n\n{ids['one/venous'].upper()};Exclude;moved\n{ids['two/arterial']};Portal Venous;\n{ids['one/arterial']};;later"
    (tmp_path / "corrections.csv").write_text(text, encoding="utf-16")
    run_sort("--phase", "venous", "--corrections", tmp_path / "corrections.csv")
    assert [(row["id"], row["phase"], row["decided_by"]) for row in read_rows(tmp_path / "out/volumes.csv")] == [
        (ids["two/arterial"], "venous", "correction")
    ]
    assert read_rows(tmp_path / "out/studies.csv")[0]["why_nothing"] == "series 3: excluded in review"


@pytest.mark.parametrize(
    ("text", "message"),
    [("a,venus", "row 2: unknown phase 'venus'"), ("a,venous\na,exclude", "row 3: it gives the id of row 2")],
)
def test_invalid_corrections_are_rejected(run_sort, tmp_path, text, message):
    (tmp_path / "c.csv").write_text(f"id,phase\n{text}")
    status, _, stderr = run_sort("--corrections", tmp_path / "c.csv")
    assert (status, message in stderr) == (2, True)


def test_correction_matches_moved_file_and_changed_series_requires_review(run_sort, stub_model, tmp_path):
    write_datasets(build_dicom_series()[1:], tmp_path / "old/a")
    build_nifti(build_volume()).to_filename(tmp_path / "old/b.nii")
    corrections = Corrections(tmp_path / "c.csv", missing_ok=True)
    for record in (records := list(predict(tmp_path / "old", model=stub_model))):
        corrections.set_correction(record, "exclude", VolumeMatcher(records))
    (tmp_path / "old").rename(tmp_path / "in")
    write_datasets(build_dicom_series()[:1], tmp_path / "in/a", name="late.dcm")
    run_sort("--phase", "venous", "--corrections", tmp_path / "c.csv")
    reasons = [row["why_nothing"].split(": ", 1)[1] for row in read_rows(tmp_path / "out/studies.csv")]
    assert reasons == ["it needs review: it has changed since it was reviewed", "excluded in review"]


def test_volumes_of_possibly_different_patients_are_all_selected(run_sort, tmp_path):
    for patient in "ab":
        write_datasets(
            build_dicom_series(PatientID=patient), tmp_path / "in" / patient
        )  # one study UID, as some anonymizers produce
    for seed in range(3):
        build_nifti(build_volume(seed=0)[seed:]).to_filename(tmp_path / f"in/{seed}.nii")
    run_sort("--phase", "venous")
    assert len(read_rows(tmp_path / "out/volumes.csv")) == 5


def test_best_volume_prefers_and_filters_by_anatomy(get_records):
    (record,) = get_records(build_dicom_series())
    volumes = {
        "thin slab": {"slice_spacing_mm": 1, "coverage_mm": 45, "liver_coverage": "part", "regions": []},
        "liver": {"slice_spacing_mm": 5, "coverage_mm": 200, "liver_coverage": "whole", "regions": ["abdomen"]},
        "long chest": {"slice_spacing_mm": 1, "coverage_mm": 330, "liver_coverage": "part", "regions": ["chest"]},
    }
    records = [Record(record | values | {"id": name}) for name, values in volumes.items()]
    selected_ids = {
        anatomy: [r["id"] for r in best_volumes(records, "venous", anatomy)] for anatomy in ((), "chest", "pelvis")
    }
    assert selected_ids == {(): ["liver"], "chest": ["long chest"], "pelvis": []}
    assert best_volumes(records[::2], "venous", covers="liver") == []


ROTATED_ORIENTATION = [0.8, 0.6, 0, -0.6, 0.8, 0]
CONVERTIBLE_GEOMETRIES = {
    "default": {},
    "rotated, with non-square pixels": {"ImageOrientationPatient": ROTATED_ORIENTATION, "PixelSpacing": [3.9, 4.1]},
    "prone": {"ImageOrientationPatient": [-1, 0, 0, 0, -1, 0]},
    "fractional HU": {"RescaleSlope": 1.001},
}


@pytest.mark.parametrize("tags", CONVERTIBLE_GEOMETRIES.values(), ids=CONVERTIBLE_GEOMETRIES)
def test_converted_volume_matches_simpleitk(run_sort, tmp_path, tags):
    write_datasets(build_dicom_series(**tags), tmp_path / "in")
    run_sort("--convert", "nifti")
    assert_equals_simpleitk(*tmp_path.glob("out/*/*/*/volume.nii.gz"), tmp_path / "in")


def assert_equals_simpleitk(converted, directory):
    actual = SimpleITK.ReadImage(converted)
    expected = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
    np.testing.assert_allclose(
        SimpleITK.GetArrayViewFromImage(actual), SimpleITK.GetArrayViewFromImage(expected), atol=1e-3
    )
    for geometry in ("GetOrigin", "GetSpacing", "GetDirection"):
        assert getattr(actual, geometry)() == pytest.approx(getattr(expected, geometry)(), abs=1e-3)
    header = nibabel.load(converted).header
    np.testing.assert_allclose(header.get_qform(), header.get_sform(), atol=1e-3)


def test_converted_real_series_matches_simpleitk(cli, real_data, tmp_path):
    cli("sort", directory := real_data / "dicom/liver-study/2-pre", "--output", tmp_path, "--convert", "nifti")
    assert_equals_simpleitk(*tmp_path.rglob("volume.nii.gz"), directory)


def test_converted_real_study_matches_dcm2niix(cli, real_data, tmp_path):
    cli("sort", real_data / "dicom/liver-study", "--output", tmp_path / "converted", "--convert", "nifti")
    cli("sort", real_data / "dicom/liver-study", "--output", tmp_path / "split")
    directories = sorted(tmp_path.glob("split/*/*/*"))
    assert len(directories) == 3
    for directory in directories:
        run_command(find_program("dcm2niix"), "-f", directory.name, "-o", tmp_path, directory)
        paths = (
            tmp_path / "converted" / directory.relative_to(tmp_path / "split") / "volume.nii.gz",
            tmp_path / f"{directory.name}.nii",
        )
        actual, expected = (nibabel.as_closest_canonical(nibabel.load(path)) for path in paths)
        np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-3)
        assert np.array_equal(actual.get_fdata(), expected.get_fdata())


def test_mixed_series_and_other_formats_convert_to_one_file_per_phase(run_sort, tmp_path):
    write_datasets(
        [build_enhanced_ct([*build_dicom_series("arterial"), *build_dicom_series("venous")])], tmp_path / "in/a"
    )
    build_nifti(build_volume("delayed")).to_filename(tmp_path / "delayed.nii")
    SimpleITK.WriteImage(SimpleITK.ReadImage(tmp_path / "delayed.nii"), tmp_path / "in/b.nrrd")
    run_sort("--convert", "nifti", "--link")
    delivered = read_rows(tmp_path / "out/volumes.csv")
    assert sorted(row["phase"] for row in delivered) == ["arterial", "delayed", "venous"]
    for row in delivered:
        np.testing.assert_array_equal(find_only_scan(tmp_path / "out" / row["path"]).read(), build_volume(row["phase"]))


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0.96, 0.28]}, "tilted gantry"),
        ({"ImagePositionPatient": lambda i: [0, 0, POSITIONS_MM[i] + 3 * (i > 5)]}, "unevenly spaced"),
    ],
)
def test_unconvertible_geometry_is_reported_and_next_best_volume_is_selected(run_sort, tmp_path, tags, cause):
    write_datasets(build_dicom_series(**tags), tmp_path / "in/only")
    write_datasets(build_dicom_series(study="other", **tags), tmp_path / "in/other/best")
    write_datasets(build_dicom_series(study="other", number=2)[:9], tmp_path / "in/other/shorter")
    run_sort("--phase", "venous", "--convert", "nifti")
    assert [row["n_slices"] for row in read_rows(tmp_path / "out/volumes.csv")] == ["9"]
    assert cause in read_rows(tmp_path / "out/studies.csv")[0]["why_nothing"]


def test_edited_converted_file_is_not_overwritten(run_sort, tmp_path):
    write_datasets(build_dicom_series(), tmp_path / "in")
    run_sort("--convert", "nifti")
    (converted,) = tmp_path.rglob("volume.nii.gz")
    converted.write_bytes(b"mine")
    status, stdout, _ = run_sort("--convert", "nifti")
    assert (status, "differs from its source" in stdout, converted.read_bytes()) == (1, True, b"mine")
