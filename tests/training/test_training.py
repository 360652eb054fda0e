import csv
import json
import os
import sys

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from builders import ROOT, build_nifti, build_volume, find_free_port, run_command
from datasets import Dataset, load_from_disk
from safetensors.torch import load_file
from stub_model import create_hook_environment
from tiny_models import build_encoder, build_head, write_manifest
from torch.testing import assert_close
from transformers import AutoModel, pipeline

from ct_phase.data.downloads import read_labeled_scans
from ct_phase.data.embedding_tables import build_arrow_table, write_table_description
from ct_phase.evaluation.calibration import fit_calibration
from ct_phase.phases import PHASES
from ct_phase.training.batching import plan_epoch_batches
from ct_phase.training.examples import ScanExamples
from ct_phase.training.loop import Schedule, fit_model

SCRIPT_DIRECTORY = ROOT / "train"
SHORT_TRAINING_OPTIONS = ("--folds", 2, "--epochs", 6)


def launch_two_ranks(*arguments):
    port = find_free_port()
    launch_options = (
        "--multi_gpu",
        "--num_processes",
        2,
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        port,
    )
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
    process = run_command(
        sys.executable, "-m", "accelerate.commands.launch", *launch_options, *arguments, env=environment
    )
    assert "2 rank(s)" in process.stderr


def kill_at_call(hook_directory, module, function, call_number, *arguments):
    """Run Python with `arguments`, and send it SIGKILL on call `call_number` (1-based) of `module.function`."""
    code = f"""
calls, original = [], module.{function}
def count_and_call(*arguments):
    calls.append(1)
    if len(calls) == {call_number}:
        os.kill(os.getpid(), 9)
    return original(*arguments)
module.{function} = count_and_call
"""
    assert (
        run_command(
            sys.executable, *arguments, env=create_hook_environment(hook_directory, module, code), check=False
        ).returncode
        == -9
    )


def read_predictions(output_directory):
    with (output_directory / "predictions.csv").open() as file:
        return list(csv.DictReader(file))


def read_scores(output_directory):
    return [
        [float(value) for key, value in row.items() if key.startswith("score_")]
        for row in read_predictions(output_directory)
    ]


def test_ensemble_trained_on_table_loads_in_pipeline(script, table, study, tmp_path):
    assert script("train_phase.py", "--data", table, "--output", tmp_path, "--folds", 3, "--epochs", 12) == 0
    rows = read_predictions(tmp_path)
    assert (len(rows), len({(row["patient"], row["fold"]) for row in rows})) == (24, 6)
    assert json.loads((tmp_path / "metrics.json").read_text())["right"] >= 18
    assert list(tmp_path.glob("training/fold-2/logs/events.*"))
    classify = pipeline("ct-phase", model=str(tmp_path))
    assert len(classify.model.heads) == 3
    true_indices = np.array([PHASES.index(row["phase"]) for row in rows])
    config, calibration = classify.model.config, fit_calibration(np.array(read_scores(tmp_path)), true_indices)
    assert (config.temperature, config.review_threshold) == pytest.approx(calibration, abs=0.011)
    assert json.loads((tmp_path / "metrics.json").read_text())["calibration"]["temperature"] == config.temperature
    assert [record["label"] for record in classify(study)][:2] == list(PHASES[:2])
    assert script("train_phase.py", "--data", table, "--output", tmp_path, "--folds", 3, "--epochs", 13) == 2


def test_small_signal_with_large_offset_is_learned_and_saved(script, tmp_path):
    rng, true_indices = np.random.default_rng(0), np.arange(40) % 4
    embeddings = rng.normal(size=16) + 0.02 * (np.eye(16)[true_indices, None] + 0.2 * rng.normal(size=(40, 5, 16)))
    scan_metadata = [
        {"id": str(row), "patient": str(row // 4), "phase": PHASES[true_index]}
        for row, true_index in enumerate(true_indices)
    ]
    Dataset(build_arrow_table(scan_metadata, embeddings)).save_to_disk(table := tmp_path / "table")
    build_encoder().save_pretrained(table / "encoder")
    write_table_description(table, build_encoder().fingerprint(), embedded_in=None)
    assert script("train_phase.py", "--data", table, "--output", tmp_path, "--folds", 2, "--epochs", 20) == 0
    assert np.argmax(read_scores(tmp_path), 1).tolist() == true_indices.tolist()
    heads = AutoModel.from_pretrained(tmp_path).heads
    scans = torch.from_numpy(embeddings.astype(np.float16))
    saved_logits = [
        heads[int(row["fold"])](scan[None]).logits for row, scan in zip(read_predictions(tmp_path), scans, strict=True)
    ]
    np.testing.assert_allclose(torch.cat(saved_logits).softmax(1).detach(), read_scores(tmp_path), atol=1e-4)


def test_training_rejects_encoder_that_did_not_embed_table(script, table, tmp_path, capsys):
    build_encoder().save_pretrained(tmp_path / "other")
    assert script("train_phase.py", "--data", table, "--encoder", tmp_path / "other", "--output", tmp_path / "out") == 2
    assert "was embedded by encoder" in capsys.readouterr().err


@pytest.mark.slow
def test_killed_embedding_resumes_to_same_table(script, manifest, table, tmp_path):
    arguments = ("--data", manifest, "--output", tmp_path)
    kill_at_call(tmp_path, "ct_phase.training.embedding", "embed_slices", 11, SCRIPT_DIRECTORY / "embed.py", *arguments)
    assert (len(list(tmp_path.glob("unfinished-shards/*.json"))), (tmp_path / "table.json").exists()) == (1, False)
    assert script("embed.py", *arguments) == 0
    assert load_from_disk(tmp_path).to_list() == load_from_disk(table).to_list()


@pytest.mark.slow
def test_killed_training_resumes_to_same_weights(script, table, tmp_path):
    def build_arguments(name):
        return (
            "--data",
            table,
            "--output",
            tmp_path / name,
            *SHORT_TRAINING_OPTIONS,
            "--checkpoint-seconds",
            0,
            "--batch-size",
            2,
        )

    kill_at_call(
        tmp_path,
        "ct_phase.training.loop",
        "Schedule.compute_learning_rate",
        7,
        SCRIPT_DIRECTORY / "train_phase.py",
        *build_arguments("killed"),
    )
    assert torch.load(tmp_path / "killed/training/fold-0/checkpoint.pt")["optimizer"] is not None
    assert [script("train_phase.py", *build_arguments(name)) for name in ("killed", "uninterrupted")] == [0, 0]
    assert_close(
        load_file(tmp_path / "killed/model.safetensors"),
        load_file(tmp_path / "uninterrupted/model.safetensors"),
        atol=0,
        rtol=0,
    )
    assert (tmp_path / "killed/history.json").read_text() == (tmp_path / "uninterrupted/history.json").read_text()


@pytest.mark.slow
def test_two_ranks_match_single_rank_table_and_scores(script, manifest, table, tmp_path):
    launch_two_ranks(SCRIPT_DIRECTORY / "embed.py", "--data", manifest, "--output", tmp_path / "table")
    two_rank_table, single_rank_table = (
        load_from_disk(tmp_path / "table").with_format("numpy"),
        load_from_disk(table).with_format("numpy"),
    )
    assert list(two_rank_table["id"]) == list(single_rank_table["id"])
    np.testing.assert_allclose(
        np.concatenate(list(two_rank_table["embeddings"])),
        np.concatenate(list(single_rank_table["embeddings"])),
        atol=0.01,
        rtol=0.01,
    )

    # Dropout draws differ between ranks; batches of 7 leave one rank without an example in the last step.
    arguments = ("--data", table, *SHORT_TRAINING_OPTIONS, "--dropout", 0, "--batch-size", 7)
    launch_two_ranks(SCRIPT_DIRECTORY / "train_phase.py", *arguments, "--output", tmp_path / "two")
    script("train_phase.py", *arguments, "--output", tmp_path / "one")
    np.testing.assert_allclose(read_scores(tmp_path / "two"), read_scores(tmp_path / "one"), atol=2e-3)


@pytest.mark.slow
def test_two_rank_baseline_scores_match_saved_model(manifest, tmp_path):
    options = ("--size", 16, "--folds", 2, "--epochs", 1, "--batch-size", 6)
    launch_two_ranks(SCRIPT_DIRECTORY / "train_baseline.py", "--data", manifest, "--output", tmp_path, *options)
    model = AutoModel.from_pretrained(tmp_path)
    members, expected = list(model.networks), []
    for scan, row in zip(read_labeled_scans(manifest), read_predictions(tmp_path), strict=True):
        model.networks = torch.nn.ModuleList([members[int(row["fold"])]])
        pixel_values = torch.from_numpy(model.config.get_preprocessing().read(scan.open_scan(), np.float16))
        expected.append((model(pixel_values[None]).logits[0] * model.config.temperature).softmax(0).tolist())
    np.testing.assert_allclose(read_scores(tmp_path), expected, atol=1e-4)


def build_examples(lengths):
    rng = np.random.default_rng(0)
    scans = [rng.normal(size=(length, 16)).astype(np.float32) for length in lengths]
    return ScanExamples(
        "inputs_embeds", scans.__getitem__, np.arange(len(scans)), rng.integers(4, size=len(scans)), lengths
    )


def test_gradient_accumulation_does_not_change_losses(tmp_path):
    def compute_training_losses(accumulation):
        model = build_head(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        schedule = Schedule(epochs=3, batch_size=5, learning_rate=1e-2, accumulation=accumulation)
        return [
            epoch["train_loss"]
            for epoch in fit_model(
                model, build_examples(range(1, 12)), schedule, tmp_path / str(accumulation), Accelerator()
            )
        ]

    assert compute_training_losses(3) == pytest.approx(compute_training_losses(1), rel=1e-3)


def test_best_epoch_weights_are_restored(tmp_path):
    validation_losses, fingerprints = iter([3.0, 1.0, 2.0]), []

    def compute_validation_loss(model):
        fingerprints.append(model.fingerprint())
        return next(validation_losses)

    fit_model(
        model := build_head(),
        build_examples([3] * 4),
        Schedule(epochs=3, batch_size=2, learning_rate=1e-2),
        tmp_path,
        Accelerator(),
        compute_validation_loss,
    )
    assert model.fingerprint() == fingerprints[1] != fingerprints[2]


def test_length_batching_limits_padding():
    lengths = np.random.default_rng(0).integers(50, 1500, 600)
    batches = plan_epoch_batches(build_examples(lengths), 20, np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(600))
    assert sum(len(batch) * lengths[batch].max() for batch in batches) < 1.15 * lengths.sum()


def test_pretrained_encoder_embeds_manifest(script, manifest, tmp_path):
    (tmp_path / "test.csv").write_text("patient\nsecret0\n")
    options = ("--size", 32, "--epochs", 5, "--warmup-epochs", 0.5, "--exclude", tmp_path / "test.csv")
    assert script("pretrain_mae.py", "--data", manifest, "--output", tmp_path / "mae", *options) == 0
    metrics = json.loads((tmp_path / "mae/metrics.json").read_text())
    assert [metrics[f"{role}_patients"] for role in ("training", "held_out", "excluded")] == [4, 1, 1]
    assert metrics["history"][-1]["train_loss"] < metrics["history"][0]["train_loss"] / 2
    assert (tmp_path / "mae/reconstructions.png").exists()
    assert script("embed.py", "--data", manifest, "--encoder", tmp_path / "mae", "--output", tmp_path / "table") == 0
    assert np.shape(load_from_disk(tmp_path / "table")[0]["embeddings"]) == (11, 192)


@pytest.mark.slow
def test_baseline_uses_same_folds_as_head_and_scores_external_set(script, manifest, table, tmp_path, capsys):
    (tmp_path / "cut.nii").write_bytes(build_nifti(build_volume()).to_bytes()[:100_000])  # The header is intact.
    rows = [f"{manifest.parent}/{row}" for row in manifest.read_text().splitlines()[1:]]
    (data := tmp_path / "m.csv").write_text("\n".join(["path,patient,phase", "cut.nii,x,venous", *rows]))
    options = ("--folds", 2, "--epochs", 1, "--mixed-precision", "no")
    assert script("train_baseline.py", "--data", data, "--output", tmp_path / "r3d", "--size", 16, *options) == 1
    assert "cut.nii: it is truncated" in capsys.readouterr().err
    script("train_phase.py", "--data", table, "--output", tmp_path / "bert", *options, "--select-on-reported-fold")
    baseline, bert = (
        [(row["id"], row["fold"]) for row in read_predictions(tmp_path / name)] for name in ("r3d", "bert")
    )
    assert baseline == bert
    assert "flatters" in (tmp_path / "bert/report.html").read_text()

    models = ("--model", tmp_path / "r3d", "--model", tmp_path / "bert")
    assert script("score.py", "--data", manifest, *models, "--output", tmp_path / "external") == 0
    assert json.loads((tmp_path / "external/metrics.json").read_text())["mcnemar"][0]["scans"] == 24


def test_rare_class_and_unreadable_scan_are_reported(script, manifest, tmp_path, capsys):
    (tmp_path / "broken.nii").write_text("no")
    rows = [
        f"{manifest.parent}/{row}"
        for row in manifest.read_text().splitlines()[1:]
        if "delayed" not in row or "T0" in row
    ]
    (tmp_path / "m.csv").write_text("\n".join(["path,patient,phase", *rows, "broken.nii,x,venous"]))
    assert script("embed.py", "--data", tmp_path / "m.csv", "--output", tmp_path / "table") == 1
    assert (
        script(
            "train_phase.py", "--data", tmp_path / "table", "--output", tmp_path / "out", "--folds", 3, "--epochs", 1
        )
        == 0
    )
    message = capsys.readouterr().err
    assert "broken.nii" in message and "delayed has 1 patient(s) for 3 folds" in message


@pytest.mark.slow
def test_bundled_recipe_finetunes_on_manifest(script, manifest, tmp_path):
    from ct_phase.runtimes.onnx_runtime import OnnxRuntime, has_current_onnx_model

    rows = [
        f"{manifest.parent}/{row}"
        for row in manifest.read_text().splitlines()[1:]
        if row.startswith(("SECRET0-a", "SECRET1-v"))
    ]
    (tmp_path / "m.csv").write_text("\n".join(["path,patient,phase", *rows]))
    assert (
        script(
            "build_bundled.py",
            "--data",
            tmp_path / "m.csv",
            "--output",
            tmp_path / "out",
            "--start",
            "--folds",
            2,
            "--slices",
            32,
        )
        == 0
    )
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    model = AutoModel.from_pretrained(tmp_path / "out")
    assert model.config.review_threshold == metrics["calibration"]["review_threshold"]
    assert OnnxRuntime(tmp_path / "out").info.identity.endswith(model.fingerprint())
    assert has_current_onnx_model(tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert f"{metrics['right']} of 2" in card and "SECRET" not in card
    assert "/encoder-3: 1 of 1, loss " in (tmp_path / "out/training/progress.log").read_text()


@pytest.mark.slow
def test_every_network_trains_twice_in_bf16(tmp_path):
    # Accelerate sets the precision once per process, so this test needs a separate process.
    stdout = run_command(
        sys.executable,
        ROOT / "tests/training/mixed_precision.py",
        tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
    ).stdout
    assert stdout.split() == ["torch.bfloat16"] * 6


def test_completed_table_is_rejected_after_scans_change(script, tmp_path, capsys):
    manifest = write_manifest(tmp_path, patients=1, phases=["venous"])
    arguments = ("embed.py", "--data", manifest, "--output", tmp_path / "table")
    assert [script(*arguments), script(*arguments)] == [0, 0]
    build_nifti(build_volume("arterial")).to_filename(next(tmp_path.glob("*.nii.gz")))
    assert (script(*arguments), "have changed" in capsys.readouterr().err) == (2, True)
