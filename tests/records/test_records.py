"""A record read from a result file is equivalent to the record returned by classification."""

import json
import re
import shutil
import sys

import pytest
from builders import ROOT, build_dicom_series, build_nifti, build_volume, run_command, write_datasets

from ct_phase import best_volumes, hanging_order, read_results
from ct_phase.batch.runs import update_results
from ct_phase.findings import ErrorCode, ReviewCode, SkipCode, WarningCode
from ct_phase.records.record import KEYS

NO_UIDS = {"StudyInstanceUID": None, "SeriesInstanceUID": None}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    second_pass = build_dicom_series(
        "venous", AcquisitionNumber=2, SOPInstanceUID=lambda i: f"1.2.3.{i}", SeriesDescription="=1+1"
    )
    write_datasets(build_dicom_series("arterial"), directory / "mixed/first")
    write_datasets(second_pass, directory / "mixed/second")
    for patient in "ab":
        write_datasets(build_dicom_series(**NO_UIDS), directory / "no-uids" / patient)
    write_datasets(
        build_dicom_series(study="zipped", PixelSpacing=None)[1:],
        unpacked_directory := tmp_path_factory.mktemp("loose") / "study/dicom",
    )
    build_nifti(build_volume("delayed")).to_filename(unpacked_directory.parent / "ct.nii.gz")
    shutil.make_archive(directory / "packed", "zip", unpacked_directory.parents[1])
    (directory / "broken.nii").write_text("no")
    return directory


@pytest.fixture(scope="module", params=["csv", "jsonl"])
def stored_records(engine, export, tmp_path_factory, request):
    update_results(engine, export, output := tmp_path_factory.mktemp("stored") / f"results.{request.param}")
    return read_results(output)


def test_stored_records_equal_and_sort_like_live_records(stored_records, export, get_records):
    live = get_records(export)
    assert stored_records == live and all(tuple(record) == KEYS for record in stored_records)
    assert hanging_order(stored_records) == hanging_order(live) == hanging_order(json.loads(json.dumps(live)))
    assert len(best_volumes(stored_records, "venous")) == 3


def test_record_source_is_valid_input_including_zip_members(stored_records, get_records):
    assert sum(".zip/" in record["source"] for record in stored_records) == 2
    for record in stored_records:
        assert [reclassified["scores"] for reclassified in get_records(record["source"])] == [record["scores"]]


def test_missing_zip_member_is_an_error(export, get_records):
    assert [record["codes"] for record in get_records(export / "packed.zip/stud")] == [["unreachable"]]


def test_stored_record_resolves_files_and_instance_uids(stored_records, export, get_records):
    for record, live in zip(stored_records, get_records(export), strict=True):
        assert (record.files, record.sop_instance_uids) == (live.files, live.sop_instance_uids)
    (second_pass,) = (record for record in stored_records if record["part"] == 2)
    assert second_pass.sop_instance_uids == tuple(f"1.2.3.{index}" for index in range(11))


def test_unknown_keys_are_accepted_and_newer_format_is_rejected(stored_records, tmp_path):
    (file := tmp_path / "a.jsonl").write_text(json.dumps(stored_records[0] | {"lesions": None}))
    assert read_results(file) == [stored_records[0] | {"lesions": None}]
    file.write_text(json.dumps(stored_records[0] | {"format_version": 99}))
    with pytest.raises(ValueError, match="newer ct-phase"):
        read_results(file)


def test_documentation_lists_every_key_and_code():
    documented_names = set(re.findall(r"`(\w+)`", (ROOT / "docs/records.md").read_text()))
    assert {*KEYS, *ErrorCode, *SkipCode, *ReviewCode, *WarningCode} - documented_names == set()


@pytest.mark.slow
def test_mypy_infers_export_and_record_key_types(tmp_path):
    code = 'import ct_phase\nr = ct_phase.read_results("a")[0]\nreveal_type((r["score"], r["codes"], r["id"]))'
    mypy_output = run_command(
        sys.executable,
        "-m",
        "mypy",
        "--config-file=",
        "--ignore-missing-imports",
        "--follow-imports=silent",
        "-c",
        code,
        cwd=ROOT,
        check=False,
    ).stdout
    assert "tuple[float | None, list[str], str]" in mypy_output.replace("builtins.", "")


@pytest.mark.parametrize("newline", ["\r", "\r\n", "\n\n"])
def test_json_lines_accepts_other_line_endings(stored_records, tmp_path, newline):
    (tmp_path / "a.jsonl").write_bytes(newline.join(map(json.dumps, stored_records)).encode())
    assert read_results(tmp_path / "a.jsonl") == stored_records
