"""Files written by release 0.3.0 (commit 484da67) remain usable. Their ids depended on PatientID and are migrated.

The stub model produced the files in 0.3.0/ from directory "a" of export.py. Never regenerate them.
"""

import csv
import hashlib
import io
import json
import os
import shutil
from pathlib import Path

import pytest
from builders import build_dicom_series
from peers import Service, Storescp
from released.export import write_export

from ct_phase import predict_to_file, read_results, sort_studies
from ct_phase.apps.review import ReviewSession, RowFilter
from ct_phase.synthetic.demo_study import write_series

RELEASE_DIRECTORY = Path(__file__).parent / "0.3.0"
LEGACY_KEYS = sorted({record["id"][:16] for record in read_results(RELEASE_DIRECTORY / "results.csv")})
EXPECTED_DELIVERY = [("non-contrast", "model"), ("venous", "model"), ("delayed", "correction")]


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_export(Path("export")) / "a"


def copy_results(source, target, engine):
    """Copy a result file with the current model identity, because a run appends only to results of the same model."""
    Path(target).write_text(source.read_text().replace(read_results(source)[0]["model"], engine.model_info.identity))
    return Path(target)


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.fixture(params=["written by review", "typed"])
def corrections(request, export):
    lines = (RELEASE_DIRECTORY / "corrections.csv").read_text().splitlines()
    column_count = None if request.param == "written by review" else 2
    (path := Path("corrections.csv")).write_text("\n".join(",".join(line.split(",")[:column_count]) for line in lines))
    return path


def test_rerun_preserves_user_columns_and_migrates_ids(export, engine, stub_model):
    header, *rows = copy_results(RELEASE_DIRECTORY / "results.csv", "results.csv", engine).read_text().splitlines()
    Path("results.csv").write_text("\n".join([f"{header},note", *(f"{row},{index}" for index, row in enumerate(rows))]))
    legacy_records = read_results("results.csv")
    assert [len(record.files) for record in legacy_records] == [1, 11, 11, 11, 11] and legacy_records[
        1
    ].files != legacy_records[2].files

    predict_to_file(export, "results.csv", model=stub_model)
    compared_keys = ("source", "part", "label", "study", "note")
    assert [[record[key] for key in compared_keys] for record in read_results("results.csv")] == [
        [record[key] for key in compared_keys] for record in legacy_records
    ]
    assert not any(key in Path("results.csv").read_text() for key in LEGACY_KEYS)


def test_sort_applies_legacy_corrections(export, corrections, stub_model):
    original_content = corrections.read_bytes()
    sort_studies(export, "out", corrections=corrections, results=RELEASE_DIRECTORY / "results.csv", model=stub_model)
    assert [(row["phase"], row["decided_by"]) for row in read_rows("out/volumes.csv")] == EXPECTED_DELIVERY
    assert corrections.read_bytes() == original_content


@pytest.mark.parametrize("is_rerun", [False, True])
def test_review_applies_legacy_corrections_before_and_after_rerun(export, corrections, engine, stub_model, is_rerun):
    results = copy_results(RELEASE_DIRECTORY / "results.csv", "results.csv", engine)
    if is_rerun:
        predict_to_file(export, results, model=stub_model)
    corrected_rows = ReviewSession(results, corrections).list_rows(RowFilter.DECIDED, "")
    assert [(row["phase"].rstrip("?"), row["decision"]) for row in corrected_rows] == [
        ("arterial", "exclude"),
        ("venous", "delayed"),
    ]
    assert any(key in corrections.read_text() for key in LEGACY_KEYS) != is_rerun


def test_converted_output_is_renamed_without_rewriting(export, stub_model):
    sort_studies(export, "fresh", convert="nifti", model=stub_model)
    shutil.copytree(RELEASE_DIRECTORY / "sorted", "sorted")
    for current_row, legacy_row in zip(read_rows("fresh/volumes.csv"), read_rows("sorted/volumes.csv"), strict=True):
        (path := Path("sorted", legacy_row["path"])).parent.mkdir(parents=True)
        shutil.copy(Path("fresh", current_row["path"]), path)
    inodes = {path.stat().st_ino for path in Path("sorted").rglob("*.gz")}

    sort_studies(export, "sorted", convert="nifti", model=stub_model)
    trees = [sorted(path.relative_to(root) for path in Path(root).rglob("*")) for root in ("sorted", "fresh")]
    assert trees[0] == trees[1] and {path.stat().st_ino for path in Path("sorted").rglob("*.gz")} == inodes


def restore_spool(spool, engine):
    """Copy the frozen spool to `spool` and regenerate its instances.

    One unrouted instance is left in arrivals/, as after a power failure.
    """
    shutil.copytree(RELEASE_DIRECTORY / "spool", spool)
    copy_results(RELEASE_DIRECTORY / "spool/results.csv", spool / "results.csv", engine)
    datasets = {
        dataset.SOPInstanceUID: dataset
        for name in ("undelivered", "fragment", "open")
        for dataset in build_dicom_series(study=name)
    }
    paths = {}
    for name, instance_uid in json.loads((RELEASE_DIRECTORY / "spool-instances.json").read_text()).items():
        datasets[instance_uid].save_as(content := io.BytesIO(), enforce_file_format=True)
        path = spool / name
        if instance_uid == build_dicom_series(study="open")[0].SOPInstanceUID:
            path = spool / f"arrivals/{path.parent.name}-{hashlib.sha256(content.getvalue()).hexdigest()[:32]}-1.dcm"
        path.parent.mkdir(parents=True, exist_ok=True)
        if instance_uid in paths:
            os.link(paths[instance_uid], path)
        else:
            paths.setdefault(instance_uid, path).write_bytes(content.getvalue())


def test_legacy_spool_is_fully_delivered_under_migrated_keys(engine, stub_model, tmp_path):
    restore_spool(tmp_path / "spool", engine)
    legacy_studies = {path.name for path in (tmp_path / "spool/studies").iterdir()} | {
        path.stem for path in (tmp_path / "spool/memories").iterdir()
    }
    with (
        Storescp(tmp_path / "liver", title="LIVER") as venous_peer,
        Storescp(tmp_path / "review", title="DOUBTS") as review_peer,  # the AE title in the stored outbox
    ):
        forward_options = [
            f"--forward=venous={venous_peer.start().address}",
            f"--forward=review={review_peer.start().address}",
        ]
        with Service(tmp_path, "--model", stub_model, *forward_options) as service:
            write_series(build_dicom_series(study="fragment")[3:], tmp_path / "rest")
            service.start().send(tmp_path / "rest")
            service.wait_until_empty()
    assert venous_peer.uids == {
        dataset.SOPInstanceUID
        for name in ("undelivered", "fragment", "open")
        for dataset in build_dicom_series(study=name)
    }
    assert len(review_peer.files) == 3 and len(legacy_studies) == 3
    assert not any(study in service.log or any(service.spool.rglob(f"*{study}*")) for study in legacy_studies)


@pytest.mark.parametrize("first_part", ["", "semicolons"])
def test_result_file_corrupted_by_service_is_repaired(engine, stub_model, tmp_path, first_part):
    (spool := tmp_path / "spool").mkdir()
    (spool / ".ct-phase-spool").touch()
    path = copy_results(RELEASE_DIRECTORY / "spool/results.csv", spool / "results.csv", engine)
    expected = read_results(path)[0 if first_part else 1 :]
    header, first_row, second_row = path.read_text().splitlines()
    # Release 0.3.0 appended a row even after the file had been emptied, or saved with semicolons by a spreadsheet.
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(csv.reader([header, first_row] if first_part else []))
        file.write(second_row + "\n")
    with Service(tmp_path, "--model", stub_model, "--report-only") as service:
        service.start().wait_for_event("listening")
    assert service.records == expected and " repaired " in service.log
