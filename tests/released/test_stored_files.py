"""Files written by release 0.2.0 still load without data loss. Never regenerate the files in this directory."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
from builders import SPACING, build_volume
from released.export import write_export
from transformers import pipeline

from ct_phase import hanging_order, predict_to_file, read_results, sort_studies
from ct_phase.data.embedding_tables import EmbeddingTable
from ct_phase.models.fingerprint import is_same_model
from ct_phase.runtimes.onnx_runtime import OnnxRuntime
from ct_phase.runtimes.selection import BUNDLED_MODEL

RELEASE_DIRECTORY = Path(__file__).parent


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_export(Path("export"))


def read_with_current_model_identity(name):
    """Return the text of the frozen result file `name` with the identity of the bundled model.

    A run appends only to results of the same model. Release 0.2.0 wrote twelve digits of the fingerprint.
    """
    return (
        (RELEASE_DIRECTORY / name)
        .read_text()
        .replace(read_results(RELEASE_DIRECTORY / name)[0]["model"], OnnxRuntime(BUNDLED_MODEL).info.identity[:-4])
    )


@pytest.mark.parametrize("name", ["results.csv", "results.jsonl"])
def test_format_1_results_are_migrated_and_resumed(export, name):
    frozen_rows = [json.loads(line) for line in (RELEASE_DIRECTORY / "results.jsonl").read_text().splitlines()]
    legacy_records = read_results(shutil.copy(RELEASE_DIRECTORY / name, name))
    assert [{key: record[key] for key in frozen_rows[0]} for record in legacy_records] == frozen_rows
    assert len(hanging_order(legacy_records)) == 3

    Path(name).write_text(read_with_current_model_identity(name))
    predict_to_file(export, name)
    current_records = sorted(read_results(name), key=lambda record: record["source"])
    assert [(record["source"], record["codes"], record["study"]) for record in current_records] == [
        (record["source"], record["codes"], record["study"]) for record in legacy_records
    ]
    assert (
        {record["format_version"] for record in legacy_records},
        {record["format_version"] for record in current_records},
    ) == ({1}, {2})


def test_legacy_sort_index_is_migrated(export):
    def read_sources_by_target(index_path):
        return {
            row["sorted_file"]: row["source_file"]
            for row in csv.DictReader(index_path.read_text().splitlines())
            if "/a/" in row["source_file"]
        }

    for target, source in read_sources_by_target(RELEASE_DIRECTORY / "index.csv").items():
        if target:
            Path("sorted", target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, Path("sorted", target))
    shutil.copy(RELEASE_DIRECTORY / "index.csv", "sorted")
    sort_studies(export, "sorted")
    current_files, legacy_files = (
        read_sources_by_target(Path("sorted/index.csv")),
        read_sources_by_target(RELEASE_DIRECTORY / "index.csv"),
    )
    assert [re.sub("-[0-9a-f]{16}-", "", str(pair)) for pair in current_files.items()] == [
        re.sub("-[0-9a-f]{16}-", "", str(pair)) for pair in legacy_files.items()
    ]
    assert all(Path("sorted", target).is_file() for target in current_files if target)
    assert not any(Path("sorted", target).parent.exists() for target in legacy_files if target)


def test_legacy_checkpoint_reproduces_scores():
    (record,) = pipeline("ct-phase", model=str(RELEASE_DIRECTORY / "checkpoint"))(build_volume(), spacing=SPACING)
    assert list(record["scores"].values()) == pytest.approx([0.336971, 0.285814, 0.184739, 0.192476], abs=1e-4)
    assert is_same_model("ct-phase@942524146ff7", record["model"])
    assert [record[key] for key in ("organs", "regions", "liver_coverage", "stage", "evidence")] == [None] * 5


def test_legacy_embedding_table_opens_and_trains(script, tmp_path):
    table = EmbeddingTable.from_location(RELEASE_DIRECTORY / "table")
    assert (table.count_slices_per_scan().tolist(), table.load_encoder().config.pooling) == (
        [11] * 4 + [10] * 4,
        "mean",
    )
    assert (
        script(
            "train_phase.py", "--data", RELEASE_DIRECTORY / "table", "--output", tmp_path, "--folds", 2, "--epochs", 1
        )
        == 0
    )


def test_user_column_is_renamed_on_collision_with_new_key(export):
    header, *rows = read_with_current_model_identity("results.csv").splitlines()
    Path("results.csv").write_text("\n".join([f"{header},Study,hu_liver", *(f"{row},trial 7,61" for row in rows)]))
    predict_to_file(export, "results.csv")
    assert [(record["my_study"], record["my_hu_liver"]) for record in read_results("results.csv")] == [
        ("trial 7", "61")
    ] * len(rows)
