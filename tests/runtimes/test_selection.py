"""The runtime is selected from the contents of the model directory."""

import json
import shutil

import numpy as np
import pytest
import tiny_models
from builders import SPACING, build_dicom_series, build_volume, write_datasets

from ct_phase import predict
from ct_phase.inference.engine import Engine
from ct_phase.inference.inputs import classify_inputs
from ct_phase.runtimes.onnx_runtime import OnnxRuntime
from ct_phase.runtimes.selection import BUNDLED_MODEL, ModelSpec
from ct_phase.runtimes.torch_runtime import TorchRuntime


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(BUNDLED_MODEL, tmp_path / "model")


def update_config(model_directory, **settings):
    (model_directory / "config.json").write_text(
        json.dumps(json.loads((model_directory / "config.json").read_text()) | settings)
    )


@pytest.mark.parametrize(
    ("modify_model", "expected_runtime"),
    [
        (lambda model_directory: update_config(model_directory, review_threshold=0.5), OnnxRuntime),
        (lambda model_directory: update_config(model_directory, temperature=3.0), TorchRuntime),
        (lambda model_directory: tiny_models.build_model().save_pretrained(model_directory), TorchRuntime),
        (lambda model_directory: (model_directory / "model.onnx").unlink(), TorchRuntime),
    ],
)
def test_onnx_runtime_is_selected_only_if_onnx_model_is_current(model_directory, modify_model, expected_runtime):
    modify_model(model_directory)
    assert type(ModelSpec(str(model_directory), "cpu").load_runtime()) is expected_runtime


@pytest.mark.parametrize(
    ("corrupt_model", "expected_message"),
    [
        (lambda model_directory: update_config(model_directory, format_version=99), "newer ct-phase"),
        (lambda model_directory: (model_directory / "model.onnx").write_text("x"), "cannot be loaded"),
    ],
)
def test_unloadable_model_exits_with_cause(cli, model_directory, tmp_path, corrupt_model, expected_message):
    corrupt_model(model_directory)
    status, _, stderr = cli("predict", tmp_path, "--model", model_directory)
    assert (status, expected_message in stderr) == (2, True)


def test_model_failure_affects_only_one_volume(stub_model, tmp_path):
    class FailingRuntime(OnnxRuntime):
        def __call__(self, pixel_values):
            assert len(pixel_values) == 11
            return super().__call__(pixel_values)

    write_datasets(build_dicom_series()[1:], tmp_path / "a")
    write_datasets(build_dicom_series(number=2), tmp_path / "b")
    assert [record["codes"] for record in predict(tmp_path, model=FailingRuntime(stub_model))] == [["model_failed"], []]


def test_in_memory_inputs_are_classified_with_onnx_model(stub_model):
    with Engine(stub_model) as engine:
        results = classify_inputs(engine, [build_volume("arterial"), np.zeros(3)], spacing=SPACING)
        assert [[result.record["label"] for result in input_results] for input_results in results] == [
            ["arterial"],
            [None],
        ]
