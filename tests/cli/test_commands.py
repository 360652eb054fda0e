import csv
import io
import json
import shutil
import sys
import zipfile
from functools import partial

import pydicom
import pytest
import tiny_models
from builders import ROOT, build_dicom_series, run_command, write_datasets
from PIL import Image

from ct_phase.phases import PHASES
from ct_phase.records.record import KEYS
from ct_phase.runtimes.selection import BUNDLED_MODEL


@pytest.fixture
def predict(cli, stub_model):
    return partial(cli, "predict", "--model", stub_model)


def test_demo_classifies_four_phases_and_rejects_existing_output(cli, tmp_path):
    status, stdout, stderr = cli("demo", "--save", tmp_path / "study")
    assert (status, "synthetic" in stderr) == (0, True)
    assert [(line.split()[6], line.split()[-1]) for line in stdout.splitlines()[2:]] == [
        (phase, "ok") for phase in PHASES
    ]
    assert cli("demo", "--save", tmp_path / "study")[0] == 2


def test_jsonl_and_csv_outputs_match(predict, study):
    records = [json.loads(line) for line in predict(study, "--format", "jsonl")[1].splitlines()]
    rows = list(csv.DictReader(io.StringIO(predict(study, "--format", "csv")[1])))
    assert [tuple(record) for record in records] == [KEYS] * 4
    assert [(row["id"], float(row["score_venous"])) for row in rows] == [
        (record["id"], record["scores"]["venous"]) for record in records
    ]


def test_predict_exit_statuses(predict, study, tmp_path):
    assert predict(study)[0] == 0
    status, stdout, _ = predict(study, tmp_path / "absent")
    assert (status, "no such file" in stdout, "venous" in stdout) == (1, True, True)
    assert predict(tmp_path) == (1, "", "No CT volume was found.\n")
    for invalid_options in (
        ["--format", "xml"],
        ["--workers", "0"],
        ["--model", tmp_path / "none"],
        ["--output", tmp_path / "a.xlsx"],
    ):
        assert predict(study, *invalid_options)[0] == 2


def test_checkpoint_without_onnx_model_runs_with_torch(predict, study, tmp_path):
    (model := tiny_models.build_model()).save_pretrained(tmp_path)
    stdout = predict(study, "--model", tmp_path, "--format", "jsonl")[1]
    assert [json.loads(line)["model"] for line in stdout.splitlines()] == [f"ct-phase@{model.fingerprint()}"] * 4


@pytest.mark.parametrize("text", ["=1+1", "+cmd|' /C calc'!A0", "@SUM(A1)", "-2", "a;=1+1", "[red]x\x1b[2J"])
def test_header_text_is_escaped_in_csv_and_table(predict, tmp_path, text):
    write_datasets(build_dicom_series(SeriesDescription=text), tmp_path)
    stdout = predict(tmp_path, "--format", "csv")[1]
    (row,) = csv.DictReader(io.StringIO(stdout))
    assert row["series_description"] == ("'" + text if text[0] in "=+@-" else text)
    assert f'{text}"' in stdout
    assert text.replace("\x1b", "?") in predict(tmp_path)[1]


def test_output_contains_no_patient_tags(cli, predict, tmp_path):
    patient_tags = {
        "PatientName": "SECRET^NAME",
        "PatientID": "SECRET1",
        "InstitutionName": "SECRET",
        "PatientBirthDate": "19310101",
    }
    write_datasets(build_dicom_series(**patient_tags), tmp_path / "in/a")
    write_datasets(
        build_dicom_series(**patient_tags, StudyInstanceUID="SECRET1", SeriesInstanceUID="SECRET1.2"), tmp_path / "in/b"
    )
    results = [predict(tmp_path / "in", "--format", name) for name in ("table", "csv", "jsonl")]
    results.append(cli("sort", tmp_path / "in", "--output", tmp_path / "out"))
    assert [status for status, _, _ in results] == [0, 0, 0, 0]

    predict_table, csv_text, jsonl_text, sort_table = (stdout for _, stdout, _ in results)
    index_text = (tmp_path / "out/index.csv").read_text()
    for table in (predict_table, sort_table):
        assert [line.split()[0] for line in table.splitlines()[2:4]] == ["a", "b"]
    expected_rows = [(str(tmp_path / "in" / name), "venous") for name in "ab"]
    for rows in (csv.DictReader(io.StringIO(csv_text)), map(json.loads, jsonl_text.splitlines())):
        assert [(row["source"], row["label"]) for row in rows] == expected_rows
    assert [row["source_file"] for row in csv.DictReader(io.StringIO(index_text))] == [
        str(path) for path in sorted(tmp_path.glob("in/*/*.dcm"))
    ]

    outputs = [*results, index_text]
    assert "SECRET" not in str(outputs) and "19310101" not in str(outputs)


def test_output_contains_no_patient_tags_of_real_files(predict, real_data):
    directories = [real_data / "dicom/head-phantom", real_data / "dicom/odd"]
    headers = [pydicom.dcmread(file) for directory in directories for file in directory.rglob("*") if file.is_file()]
    tag_values = {
        str(header.get(tag, "")) for header in headers for tag in ("PatientName", "PatientID", "InstitutionName")
    }
    status, stdout, stderr = predict(*directories, "--format", "jsonl")
    assert status == 0
    records = [json.loads(line) for line in stdout.splitlines()]
    assert [(record["source"], record["n_slices"]) for record in records] == [
        (str(real_data / "dicom/head-phantom/S1000/I10"), None),
        (str(real_data / "dicom/head-phantom/S2010"), 9),
        (str(real_data / "dicom/head-phantom/S4010/I10"), None),
        (str(real_data / "dicom/odd/liver.dcm"), None),
        (str(real_data / "dicom/odd/eCT_Supplemental.dcm"), None),
    ]
    searched_values = [value for value in tag_values if len(value) > 4]  # Shorter values can match by coincidence.
    assert searched_values
    assert [value for value in searched_values if value in stdout + stderr] == []


def test_explain_writes_figure_and_json(cli, study, tmp_path):
    assert cli("explain", study / "series-2", "--output", tmp_path)[0] == 0
    (figure_path,) = tmp_path.glob("*.png")
    assert Image.open(figure_path).width > 1000
    assert json.loads(figure_path.with_suffix(".json").read_text())["label"] == "arterial"


def test_cli_and_workers_import_neither_torch_nor_transformers(study, tmp_path):
    for name in ("torch", "transformers"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    model_copy = shutil.copytree(BUNDLED_MODEL, tmp_path / "rebuilt")
    for arguments in (["--help"], ["predict", study], ["sort", study, "--output", "sorted", "--model", model_copy]):
        assert run_command(sys.executable, "-m", "ct_phase", *arguments, cwd=tmp_path).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "ct_phase, transformers",
        "transformers, ct_phase",
        "ct_phase.models.modeling_mae, transformers",
        "ct_phase.explain.explanations, transformers",
        "ct_phase.hub.publish, transformers",
    ],
)
def test_pipeline_is_registered_in_any_import_order(imports):
    assert (
        run_command(sys.executable, "-c", f"import {imports}; print(transformers.pipeline('ct-phase').task)").stdout
        == "ct-phase\n"
    )


def test_missing_extra_error_contains_install_command(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "captum", None)
    status, _, stderr = cli("explain", tmp_path, "--output", tmp_path)
    assert (status, 'pip install ".[explain]"' in stderr) == (2, True)


def test_wheel_runs_outside_checkout(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
        assert sum(info.file_size for info in archive.infolist()) < 15e6
        assert {"ct_phase/hub/templates/classifier.md", "ct_phase/py.typed", "ct_phase/__init__.pyi"} <= set(
            archive.namelist()
        )
    code = "import ct_phase.cli as c; print(c.__file__); c.main(['demo'])"
    stdout = run_command(sys.executable, "-c", code, cwd=tmp_path).stdout
    assert stdout.startswith(str(tmp_path)) and "delayed" in stdout
