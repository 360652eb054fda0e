import json

import numpy as np
import pytest
from builders import build_nifti, build_volume
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from ct_phase.phases import PHASES


def write_predictions(path, true_indices, scores, patients=None, folds=None, labels=PHASES):
    lines = [
        ",".join(["id", "patient", "phase", *(f"score_{label}" for label in labels), *["fold"] * (folds is not None)])
    ]
    for row_index, (true_index, values) in enumerate(zip(true_indices, scores, strict=True)):
        cells = [
            row_index,
            row_index if patients is None else patients[row_index],
            PHASES[true_index],
            *values,
            *([] if folds is None else [folds[row_index]]),
        ]
        lines.append(",".join(map(str, cells)))
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def evaluate(cli, tmp_path):
    def run_evaluate(*arguments):
        status, _, stderr = cli("evaluate", *arguments, "--output", tmp_path / "report")
        assert status == 0, stderr
        return json.loads((tmp_path / "report/metrics.json").read_text())

    return run_evaluate


def generate_noisy_predictions(scan_count, seed=0):
    true_indices = np.arange(scan_count) % 4
    scores = np.random.default_rng(seed).random((scan_count, 4)) + 0.4 * np.eye(4)[true_indices]
    return true_indices, (scores / scores.sum(1, keepdims=True)).round(2)


def test_metrics_reproduce_paper_table_3_and_power_analysis(evaluate, tmp_path):
    true_indices, predicted_indices = [0] * 200 + [1] * 654, [0] * 170 + [1] * 30 + [0] * 19 + [1] * 635
    metrics = evaluate(write_predictions(tmp_path / "p.csv", true_indices, np.eye(4)[predicted_indices]))
    expected = {
        "sensitivity": 0.850,
        "specificity": 0.971,
        "ppv": 0.899,
        "f1": 0.874,
        "accuracy": 0.943,
        "support": 200,
    }
    assert {key: round(metrics["classes"]["non-contrast"][key], 3) for key in expected} == expected
    assert metrics["classes"]["delayed"]["auroc"] is None
    assert metrics["power_analysis"]["patients_needed"] == 272.56


def test_auroc_uses_probabilities_and_reports_fold_mean_and_sd(evaluate, tmp_path):
    (true_indices, scores), folds = generate_noisy_predictions(120), np.arange(120) // 40
    metrics = evaluate(write_predictions(tmp_path / "p.csv", true_indices, scores, folds=folds))
    fold_aurocs = [roc_auc_score(true_indices[folds == fold] == 1, scores[folds == fold, 1]) for fold in range(3)]
    assert metrics["classes"]["arterial"]["auroc"] == pytest.approx(
        auroc := roc_auc_score(true_indices == 1, scores[:, 1])
    )
    assert [metrics["folds"][key]["arterial"]["auroc"] for key in ("mean", "sd")] == pytest.approx(
        [np.mean(fold_aurocs), np.std(fold_aurocs, ddof=1)]
    )
    assert np.mean(metrics["intervals"]["arterial"]["auroc"]) == pytest.approx(auroc, abs=0.015)


def test_repeated_scans_per_patient_do_not_narrow_intervals(evaluate, tmp_path):
    true_indices, scores = generate_noisy_predictions(40)
    original_metrics = evaluate(write_predictions(tmp_path / "a.csv", true_indices, scores))
    repeated_metrics = evaluate(
        write_predictions(tmp_path / "b.csv", true_indices.repeat(9), scores.repeat(9, 0), np.arange(40).repeat(9))
    )
    assert repeated_metrics["intervals"]["venous"]["f1"] == pytest.approx(original_metrics["intervals"]["venous"]["f1"])


def test_mcnemar_pairs_scans_by_id(evaluate, tmp_path):
    first_path = write_predictions(tmp_path / "a.csv", [0] * 20, np.eye(4)[[0] * 18 + [1] * 2])
    second_path = write_predictions(tmp_path / "b.csv", [0] * 20, np.eye(4)[[1] * 9 + [0] * 11])
    header, *rows = second_path.read_text().splitlines()
    second_path.write_text("\n".join([header, *reversed(rows)]))
    mcnemar_result = evaluate(first_path, second_path)["mcnemar"][0]["classes"]["non-contrast"]
    assert mcnemar_result == {
        "only_first_right": 9,
        "only_second_right": 2,
        "p_value": pytest.approx(binomtest(2, 11).pvalue),
    }


def test_label_mapping_is_required_and_reported(cli, evaluate, tmp_path):
    predictions_path = write_predictions(
        tmp_path / "<b>x.csv", *generate_noisy_predictions(20), labels=[*PHASES[:3], "other"]
    )
    status, _, stderr = cli("evaluate", predictions_path, "--output", tmp_path / "report")
    assert (status, "--map delayed=CLASS" in stderr) == (2, True)
    assert evaluate(predictions_path, "--map", "delayed=other")["classes"]["other"]["support"] == 5
    report_html = (tmp_path / "report/report.html").read_text()
    assert "&lt;b&gt;x: scans whose true phase is <b>delayed</b>" in report_html
    assert (
        all(f"Table {table_number}." in report_html for table_number in range(1, 5))
        and "http" not in report_html.split("base64")[0]
    )


def test_spreadsheet_export_gives_same_metrics(evaluate, tmp_path):
    expected = evaluate(predictions_path := write_predictions(tmp_path / "p.csv", *generate_noisy_predictions(20)))
    predictions_path.write_text(
        "\ufeffResults\n\n" + predictions_path.read_text().upper().replace(",", ";").replace(".", ",") + "\n;;;\n"
    )
    assert evaluate(predictions_path) == expected


def test_invalid_score_error_names_row(cli, tmp_path):
    predictions_path = write_predictions(tmp_path / "p.csv", [0, 1], [[1, 0, 0, 0], ["", 0, 0, 0]])
    status, _, stderr = cli("evaluate", predictions_path, "--output", tmp_path / "report")
    assert (status, "row 3: scores must be numbers" in stderr) == (2, True)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_predict_output_is_evaluated_against_manifest(cli, evaluate, study, tmp_path, suffix):
    (tmp_path / "broken.nii").write_text("no")
    rows = [
        f"{study}/series-{series_number},p,{phase}" for series_number, phase in enumerate([*PHASES[:3], "venous"], 1)
    ]
    (tmp_path / "m.csv").write_text(
        "\n".join(["path,patient,phase", *rows, "broken.nii,q,venous", "unseen.nii,q,venous"])
    )
    cli("predict", study, tmp_path / "broken.nii", "--output", output := tmp_path / f"out.{suffix}")
    metrics = evaluate(output, "--labels", tmp_path / "m.csv")
    assert metrics["statuses"] == {"ok": 4, "error": 1, "missing": 1}
    assert (metrics["right"], metrics["scans"], metrics["not_ok"], metrics["wrong_and_ok"]) == (3, 4, 2, 1)


def test_misclassified_scans_are_listed_in_report_but_not_in_metrics(cli, evaluate, stub_model, tmp_path):
    for name, phase in {"<b>mislabelled": "arterial", "right": "venous"}.items():
        build_nifti(build_volume(phase)).to_filename(tmp_path / f"{name}.nii")
    (tmp_path / "labels.csv").write_text("path,patient,phase\n<b>mislabelled.nii,A,venous\nright.nii,B,venous\n")
    cli("predict", *tmp_path.glob("*.nii"), "--output", tmp_path / "results.csv", "--model", stub_model)
    metrics = evaluate(tmp_path / "results.csv", "--labels", tmp_path / "labels.csv")
    report_html = (tmp_path / "report/report.html").read_text()
    assert (
        f"{tmp_path}/&lt;b&gt;mislabelled.nii</td><td>venous</td><td>arterial" in report_html
        and "right.nii" not in report_html
    )
    assert "mislabelled" not in json.dumps(metrics)
