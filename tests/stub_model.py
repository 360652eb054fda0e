"""A stub model that classifies the phantom's phases by brightness alone, and fault injection for worker processes."""

import json
import os

import numpy as np
import onnx
from builders import SPACING, build_volume
from onnx import TensorProto, helper
from safetensors.numpy import save_file

from ct_phase.models.preprocessing import Preprocessing
from ct_phase.phases import PHASES
from ct_phase.runtimes.onnx_runtime import write_onnx_description

PREPROCESSING = Preprocessing(windows=((80, 20), (110, 30), (210, 40)), size=96, field_of_view_mm=380)
LOGIT_SCALE = 2e5


def write_stub_model(directory, labels=PHASES):
    """Write an ONNX model that predicts the phase with the nearest mean brightness in three windows."""

    def compute_brightness(phase):
        return np.mean(
            [PREPROCESSING.window(PREPROCESSING.resample(hu, SPACING[1:])) for hu in build_volume(phase)], (0, 2, 3)
        )

    means = np.array([compute_brightness(phase) for phase in PHASES], np.float32)
    weights = {"weight": 2 * LOGIT_SCALE * means.T.copy(), "bias": -LOGIT_SCALE * np.square(means).sum(1)}
    initializers = [onnx.numpy_helper.from_array(values, name) for name, values in weights.items()]
    for tensor in initializers:
        onnx.external_data_helper.set_external_data(tensor, "model.safetensors")
        tensor.ClearField("raw_data")
    nodes = [
        helper.make_node("ReduceMean", ["pixel_values"], ["brightness"], axes=[0, 2, 3], keepdims=0),
        helper.make_node("MatMul", ["brightness", "weight"], ["weighted"]),
        helper.make_node("Add", ["weighted", "bias"], ["logits"]),
    ]
    inputs = [helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, ["slices", 3, 96, 96])]
    outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [len(PHASES)])]
    graph = helper.make_graph(nodes, "stand-in", inputs, outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    config = {"name": "stand-in", "format_version": 1, "review_threshold": 0.8, "id2label": dict(enumerate(labels))}
    directory.mkdir(exist_ok=True)
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    (directory / "config.json").write_text(json.dumps(config | {"preprocessing": PREPROCESSING.to_dict()}))
    save_file(weights, directory / "model.safetensors")
    write_onnx_description(directory, list(weights))
    return directory


def create_hook_environment(directory, module, code):
    """Return environment variables that make Python run `code`, with `module` in scope, after importing it."""
    (directory := directory / "hook").mkdir(exist_ok=True)
    hook = f"import os, time, wrapt\nwrapt.register_post_import_hook(lambda module: exec({code!r}, globals() | locals()), {module!r})"
    (directory / "sitecustomize.py").write_text(hook)
    return os.environ | {"PYTHONPATH": str(directory), "PYTHONDONTWRITEBYTECODE": "1"}


def create_faulty_environment(directory, size, statement):
    """Return environment variables that make workers execute `statement` for each slice with `size` rows."""
    code = f"""
resample = module.Preprocessing.resample
def resample_with_fault(self, hu, spacing):
    if len(hu) == {size}:
        {statement}
    return resample(self, hu, spacing)
module.Preprocessing.resample = resample_with_fault
"""
    return create_hook_environment(directory, "ct_phase.models.preprocessing", code)


def create_blocking_environment(directory, size):
    """Return environment variables that block workers at slices with `size` rows, and the gate file.

    Deleting the gate file unblocks the workers.
    """
    (gate := directory / "gate").touch()
    return create_faulty_environment(directory, size, f"while os.path.exists({str(gate)!r}): time.sleep(0.01)"), gate
