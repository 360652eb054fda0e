"""`ct-phase finetune` on synthetic phantoms."""

import numpy as np
import pytest
from builders import build_nifti

from ct_phase import predict, predict_to_file, read_results
from ct_phase.phases import PHASES
from ct_phase.runtimes.selection import ModelSpec
from ct_phase.synthetic.phantom import FIELD_OF_VIEW_MM, Phantom

POSITIONS_MM, MATRIX_SIZE = np.arange(-160.0, 120.0, 28.0), 128


def prepare_finetune_arguments(directory, patient_count, render_volume, get_correction):
    """Write one volume per patient, its results and a corrections file, and return the `finetune` arguments.

    `render_volume(patient_index)` returns the HU array, and `get_correction(record)` returns the corrected phase.
    """
    for patient_index in range(patient_count):
        (directory / f"in/SECRET{patient_index}").mkdir(parents=True)
        image = build_nifti(
            render_volume(patient_index), spacing=(28, FIELD_OF_VIEW_MM / MATRIX_SIZE, FIELD_OF_VIEW_MM / MATRIX_SIZE)
        )
        image.to_filename(directory / f"in/SECRET{patient_index}/ct.nii")
    predict_to_file(directory / "in", directory / "results.csv")
    rows = [f"{record['id']},{get_correction(record)}" for record in read_results(directory / "results.csv")]
    (directory / "corrections.csv").write_text("\n".join(["id,phase", *rows]))
    return directory / "results.csv", "--corrections", directory / "corrections.csv", "--output", directory / "tuned"


def render_venous_delayed_blend(patient_index):
    venous, delayed = (
        Phantom(patient_index).render_volume(phase, POSITIONS_MM, MATRIX_SIZE, phase_progress=progress)
        for phase, progress in (("venous", 1), ("delayed", 0))
    )
    return (0.25 * venous + 0.75 * delayed).astype(np.int16)


@pytest.mark.slow
def test_finetuning_learns_site_boundary_and_retains_all_phases(cli, study, tmp_path):
    status, stdout, _ = cli(
        "finetune", *prepare_finetune_arguments(tmp_path, 12, render_venous_delayed_blend, lambda record: "venous")
    )
    assert (status, "12 scans of 12 patients" in stdout, "is better" in stdout) == (0, True, True), stdout
    assert ModelSpec(str(tmp_path / "tuned")).uses_onnx
    assert {record["label"] for record in predict(tmp_path / "in", model=tmp_path / "tuned")} == {"venous"}
    records = predict(study, model=tmp_path / "tuned")
    assert [(record["label"], record["status"]) for record in records] == [(phase, "ok") for phase in PHASES]
    assert not any(b"SECRET" in file.read_bytes() for file in (tmp_path / "tuned").iterdir())


@pytest.mark.slow
def test_finetuning_reports_no_improvement_and_rejects_nonempty_output(cli, tmp_path):
    arguments = prepare_finetune_arguments(
        tmp_path,
        10,
        lambda index: Phantom(index).render_volume(PHASES[index % 2], POSITIONS_MM, MATRIX_SIZE),
        lambda record: record["label"],
    )
    assert "is no better" in cli("finetune", *arguments)[1]
    assert "new or empty directory" in cli("finetune", *arguments)[2]


def test_too_few_corrections_are_rejected(cli, tmp_path):
    status, _, stderr = cli(
        "finetune", *prepare_finetune_arguments(tmp_path, 1, render_venous_delayed_blend, lambda record: "venous")
    )
    assert (status, "at least 10 scans" in stderr, (tmp_path / "tuned").exists()) == (2, True, False)
