"""Compare current records with the frozen records of release 0.2.0.

Retrained weights change the scores and the confidence. The texts of `reason` and `warnings` may change in any release,
so `codes` is compared instead. All other fields must stay equal.
"""

import json
from pathlib import Path

import pytest
from released.export import write_export

from ct_phase import predict, read_results
from ct_phase.findings import WarningCode
from ct_phase.records.migrations import FORMAT_1_KEYS

RELEASE_DIRECTORY = Path(__file__).parent
# DICOM ids depended on PatientID, and NIfTI ids depend on the absolute path.
IGNORED_KEYS = {"id", "model", "score", "scores", "reason", "warnings"}


def read_frozen_records(file_name, temporary_directory):
    """Return the records of the frozen file `file_name`, with its stored keys and the `codes` of `read_results`.

    real-answers.jsonl omits some keys that `read_results` requires, so a copy with placeholder values is read.
    """
    rows = [json.loads(line) for line in (RELEASE_DIRECTORY / file_name).read_text().splitlines()]
    placeholders = dict.fromkeys(FORMAT_1_KEYS) | {"model": "placeholder"}
    (path := temporary_directory / file_name).write_text("".join(json.dumps(placeholders | row) + "\n" for row in rows))
    return [row | {"codes": record["codes"]} for row, record in zip(rows, read_results(path), strict=True)]


def assert_records_match(records, frozen_records):
    for record, expected in zip(records, frozen_records, strict=True):
        keys = expected.keys() - IGNORED_KEYS
        if "unsure" in expected["codes"]:  # Other weights may be more confident.
            keys -= {"status", "codes"}
            assert get_warning_codes(record) == get_warning_codes(expected)
        if expected["source"].endswith("wrong-header") and record["status"] == "review":
            keys -= {"status", "codes", "label"}  # This scan covers only the liver dome, early in the venous phase.
            assert get_warning_codes(record) == get_warning_codes(expected)
        assert {key: record[key] for key in keys} == {key: expected[key] for key in keys}


def get_warning_codes(record):
    return [code for code in record["codes"] if code in WarningCode]


@pytest.fixture(params=["command", "pipeline"])
def classify_path(request):
    return predict if request.param == "command" else request.getfixturevalue("classify")


def test_real_dicom_records_match_release(classify_path, real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(real_data)
    assert_records_match(classify_path("dicom"), read_frozen_records("real-answers.jsonl", tmp_path))


def test_synthetic_export_records_match_release(classify_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_records_match(classify_path(write_export(Path("export"))), read_frozen_records("results.jsonl", tmp_path))
