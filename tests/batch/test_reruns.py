"""After a rerun, the result file matches the current content of the input."""

import csv
import io
import os
import shutil

import pytest
from builders import build_dicom_series, build_nifti, build_volume, write_datasets
from hypothesis import given
from hypothesis import strategies as st

from ct_phase import Summary, read_results
from ct_phase.batch.runs import update_results
from ct_phase.inference.engine import Engine
from ct_phase.phases import PHASES
from ct_phase.runtimes.onnx_runtime import OnnxRuntime


class CountingRuntime(OnnxRuntime):
    calls = 0

    def __call__(self, pixel_values):
        self.calls += 1
        return super().__call__(pixel_values)


@pytest.fixture(scope="module")
def counting_engine(stub_model):
    with Engine(CountingRuntime(stub_model), workers=1) as engine:
        yield engine


def write_export(directory):
    write_datasets(build_dicom_series("arterial")[:9], directory / "p1/dicom")
    write_datasets(
        build_dicom_series("delayed", SeriesInstanceUID=None, StudyInstanceUID=None), directory / "p1/no-uids"
    )
    for patient, phase in (("p2", "venous"), ("p3", "non-contrast")):
        (directory / patient).mkdir()
        build_nifti(build_volume(phase)).to_filename(directory / patient / "ct.nii")
    return directory


@pytest.fixture
def export(tmp_path):
    return write_export(tmp_path / "export")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "results.csv"


@pytest.fixture
def run_batch(counting_engine, output):
    """Return a function that updates `output` from input paths and returns the number of volumes classified."""

    def run_and_count_volumes(*paths):
        before = counting_engine.runtime.calls
        update_results(counting_engine, paths, output)
        return counting_engine.runtime.calls - before

    return run_and_count_volumes


def assert_results_match_input(path, output, get_records):
    stored = [{key: value for key, value in record.items() if key != "note"} for record in read_results(output)]
    assert len(output.read_text().splitlines()) - (output.suffix == ".csv") == len(stored)
    assert sorted(stored, key=lambda r: r["id"]) == sorted(get_records(path), key=lambda r: r["id"])


def add_notes(output, encoding="utf-8", **dialect):
    """Rewrite `output` as a spreadsheet would, with a first column "Note" made from each label. Return the notes."""
    header, *rows = csv.reader(io.StringIO(output.read_text()))
    notes = [f'- {row[header.index("label")]}, "é"' for row in rows]
    if dialect.get("delimiter") == ";":
        rows = [
            [cell.replace(".", ",") if cell.count(".") == 1 and cell[0].isdigit() else cell for cell in row]
            for row in rows
        ]
    with output.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(
            [["Note", *header], [], *([note, *row] for note, row in zip(notes, rows, strict=True))]
        )
    return notes


def replace_preserving_size_and_mtime(path, phase):
    file_stat = path.stat()
    build_nifti(build_volume(phase)).to_filename(path)
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))


INPUT_CHANGES = {  # the change, and the expected number of volumes classified by the rerun
    "nothing": (lambda export: None, 0),
    "a NIfTI is replaced": (lambda export: replace_preserving_size_and_mtime(export / "p2/ct.nii", "arterial"), 1),
    "a NIfTI is replaced by a shorter one": (
        lambda export: build_nifti(build_volume()[2:]).to_filename(export / "p3/ct.nii"),
        1,
    ),
    "a series grows": (
        lambda export: write_datasets(build_dicom_series("arterial")[9:], export / "p1/dicom", "late{}.dcm"),
        1,
    ),
    "a series grows into another directory": (
        lambda export: write_datasets(build_dicom_series("arterial")[9:], export / "p4"),
        1,
    ),
    "a series gains a pass": (
        lambda export: write_datasets(build_dicom_series(AcquisitionNumber=2), export / "p1/dicom", "b{}.dcm"),
        2,
    ),
    "a series is deleted": (lambda export: shutil.rmtree(export / "p1/dicom"), 0),
    "a directory is renamed": (lambda export: (export / "p2").rename(export / "p9"), 0),
    "a file is damaged": (lambda export: (export / "p2/ct.nii").write_text("no"), 0),
}


@pytest.mark.parametrize(("change", "classified_count"), INPUT_CHANGES.values(), ids=INPUT_CHANGES)
def test_rerun_classifies_only_changed_volumes(run_batch, export, output, get_records, change, classified_count):
    run_batch(export)
    change(export)
    assert run_batch(export) == classified_count
    assert_results_match_input(export, output, get_records)


@given(
    steps=st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([*PHASES, "delete", "break", "move"])), max_size=5)
)
def test_any_change_sequence_gives_same_results_as_fresh_run(counting_engine, get_records, tmp_path_factory, steps):
    directory = tmp_path_factory.mktemp("history")
    export, output = write_export(directory / "export"), directory / "results.jsonl"
    for index, (name, action) in enumerate([("a", "venous"), *steps]):
        path = export / f"{name}.nii"
        if action == "move":
            export = export.rename(directory / f"export-{index}")
        elif action == "delete":
            path.unlink(missing_ok=True)
        else:
            path.write_bytes(b"no" if action == "break" else build_nifti(build_volume(action)).to_bytes())
        update_results(counting_engine, export, output)
        assert_results_match_input(export, output, get_records)


@pytest.mark.parametrize(("copy_function", "classified_count"), [(shutil.copy2, 1), (shutil.copyfile, 3)])
def test_moved_export_preserves_user_columns_without_duplicate_rows(
    run_batch, export, output, get_records, tmp_path, copy_function, classified_count
):
    run_batch(export)
    notes = add_notes(output)
    moved = shutil.copytree(export, tmp_path / "elsewhere/moved", copy_function=copy_function)
    shutil.rmtree(export)
    shutil.rmtree(moved / "p1/no-uids")
    build_nifti(build_volume("delayed")[1:]).to_filename(moved / "p3/ct.nii")
    assert run_batch(moved) == classified_count
    assert_results_match_input(moved, output, get_records)
    assert [record["note"] for record in sorted(read_results(output), key=lambda r: r["source"])] == [
        notes[0],
        *notes[2:],
    ]
    assert [record["note"] for record in read_results(tmp_path / "results.removed.csv")] == [notes[1]]


def test_equivalent_input_path_reuses_cached_results(run_batch, export, output, get_records, monkeypatch):
    run_batch(export)
    monkeypatch.chdir(export)
    assert run_batch(".") == 0
    assert_results_match_input(".", output, get_records)


@pytest.mark.parametrize("mount_point_stays", [False, True])
def test_temporarily_unavailable_input_leaves_output_unchanged(
    run_batch, counting_engine, export, output, tmp_path, mount_point_stays
):
    run_batch(export)
    before = output.read_bytes()
    unmounted_path = export.rename(tmp_path / "away")
    if mount_point_stays:
        export.mkdir()
    assert update_results(counting_engine, export, output).failed != mount_point_stays
    unmounted_path.rename(export)
    assert (run_batch(export), output.read_bytes()) == (0, before)


@pytest.mark.parametrize("mount_point", ["p1", "p1/dicom", "p2"])
def test_rows_under_empty_mount_point_are_retained(run_batch, export, output, tmp_path, caplog, mount_point):
    run_batch(export)
    before = output.read_bytes()
    (export / mount_point).rename(tmp_path / "unmounted")
    (export / mount_point).mkdir()
    run_batch(export)
    assert output.read_bytes() == before and "in case their disk is not mounted" in caplog.text
    (export / mount_point).rmdir()
    run_batch(export)
    assert not any(f"/{mount_point}" in record["source"] for record in read_results(output))


def test_rows_of_other_unavailable_inputs_are_retained(run_batch, export, output):
    run_batch(export / "p2", export / "typo")
    shutil.rmtree(export / "p2")
    run_batch(export / "p3")
    assert [record["label"] for record in read_results(output)] == ["venous", "non-contrast"]


SPREADSHEET_DIALECTS = {
    "CSV UTF-8": {"encoding": "utf-8-sig"},
    "CSV": {"encoding": "cp1252"},
    "a German Excel": {"encoding": "cp1252", "delimiter": ";"},
    "Unicode text": {"encoding": "utf-16", "delimiter": "\t"},
    "everything quoted": {"quoting": csv.QUOTE_ALL, "lineterminator": "\n"},
}


@pytest.mark.parametrize("options", SPREADSHEET_DIALECTS.values(), ids=SPREADSHEET_DIALECTS)
def test_output_saved_by_spreadsheet_resumes_with_user_columns(run_batch, export, output, get_records, options):
    run_batch(export)
    notes = add_notes(output, **options)
    output.chmod(0o600)
    saved = output.read_bytes()
    assert (run_batch(export), output.read_bytes()) == (0, saved)
    write_datasets(build_dicom_series("arterial")[9:], export / "p1/dicom", "late{}.dcm")
    write_datasets(build_dicom_series(number=5), export / "p5")
    assert run_batch(export) == 2
    assert_results_match_input(export, output, get_records)
    assert [record.get("note") for record in sorted(read_results(output), key=lambda r: r["source"])] == [*notes, None]
    assert (output.read_text("utf-8-sig").startswith("Note,id,"), output.stat().st_mode & 0o777) == (True, 0o600)


def test_summary_counts_header_disagreements_with_review_status(get_records, tmp_path):
    write_datasets(build_dicom_series(SeriesDescription="arterial", PixelSpacing=None), tmp_path / "a")
    write_datasets(build_dicom_series(number=2, SeriesDescription="portal"), tmp_path / "b")
    assert "1 of 2 that name a phase disagree (1 in review)" in str(Summary.from_records(get_records(tmp_path)))


def read_notes_by_label(output):
    return {record["label"]: record.get("note", "").split(",")[0] for record in read_results(output)}


def test_different_export_at_same_relative_path_gets_separate_rows(run_batch, export, output, tmp_path, monkeypatch):
    monkeypatch.chdir(export / "p2")
    run_batch(".")
    add_notes(output)
    monkeypatch.chdir(export / "p3")
    run_batch(".")
    assert read_notes_by_label(output) == {"venous": "- venous", "non-contrast": ""}


def test_moved_working_directory_reuses_cached_results(run_batch, export, output, get_records, tmp_path, monkeypatch):
    monkeypatch.chdir(export)
    run_batch(".")
    monkeypatch.chdir(export.rename(tmp_path / "moved"))
    shutil.rmtree("p2")
    assert run_batch(".") == 0
    assert_results_match_input(".", output, get_records)


def test_user_column_is_restored_after_series_error(run_batch, output, tmp_path):
    write_datasets(build_dicom_series("arterial", 2, study="a"), tmp_path / "flat", "a{}.dcm")
    write_datasets(build_dicom_series("venous", 3, study="b"), tmp_path / "flat", "b{}.dcm")
    run_batch(tmp_path / "flat")
    add_notes(output)
    for file in (tmp_path / "flat").glob("b*"):
        file.write_bytes(file.read_bytes()[:-100])
    run_batch(tmp_path / "flat")
    write_datasets(build_dicom_series("venous", 3, study="b"), tmp_path / "flat", "b{}.dcm")
    run_batch(tmp_path / "flat")
    assert read_notes_by_label(output) == {"arterial": "- arterial", "venous": "- venous"}


def test_user_column_stays_with_pass_after_preceding_pass_is_added(run_batch, output, tmp_path):
    run_batch(write_datasets(build_dicom_series("venous", AcquisitionNumber=2), tmp_path / "in"))
    add_notes(output)
    run_batch(write_datasets(build_dicom_series("arterial"), tmp_path / "in", "early{}.dcm"))
    assert read_notes_by_label(output) == {"arterial": "", "venous": "- venous"}


def test_user_column_is_matched_by_content_before_path(run_batch, export, output):
    run_batch(export / "p2")
    add_notes(output)
    (export / "p2/ct.nii").rename(export / "p3/ct.nii")
    (export / "p2/ct.nii").write_bytes(build_nifti(build_volume("arterial")).to_bytes())
    run_batch(export / "p2", export / "p3")
    assert read_notes_by_label(output) == {"arterial": "", "venous": "- venous"}


def test_series_split_across_inputs_has_one_row(run_batch, output, tmp_path):
    first, second = (
        write_datasets(build_dicom_series()[:6], tmp_path / "a"),
        write_datasets(build_dicom_series()[6:], tmp_path / "b"),
    )
    for paths, slice_count in (([first], 6), ([first, second], 11), ([second], 5)):
        run_batch(*paths)
        assert [record["n_slices"] for record in read_results(output)] == [slice_count]


def test_rows_of_unavailable_explicit_inputs_are_retained(run_batch, export, output, tmp_path):
    paths = export / "p1/dicom", export / "p2/ct.nii"
    run_batch(*paths)
    before = output.read_bytes()
    unmounted_path = export.rename(tmp_path / "away")
    run_batch(*paths)
    unmounted_path.rename(export)
    assert (run_batch(*paths), output.read_bytes()) == (0, before)


def test_source_corrupted_by_spreadsheet_encoding_is_repaired(run_batch, export, output, get_records):
    (export / "p2").rename(export / "Łódź ")
    run_batch(export)
    output.write_bytes(output.read_text().encode("cp1252", "replace"))
    assert run_batch(export) == 0
    assert_results_match_input(export, output, get_records)


def test_scan_moved_over_another_scan_retains_user_column(run_batch, export, output):
    run_batch(export)
    add_notes(output)
    (export / "p3/ct.nii").replace(export / "p2/ct.nii")
    run_batch(export)
    assert read_notes_by_label(output)["non-contrast"] == "- non-contrast"
