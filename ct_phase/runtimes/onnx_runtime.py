"""Runs an exported model with ONNX Runtime, without torch or transformers."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ct_phase.errors import UsageError
from ct_phase.models.fingerprint import check_format, compute_fingerprint, compute_settings_digest
from ct_phase.runtimes.runtime import ModelInfo, Outputs

ONNX_MODEL_FILE, DESCRIPTION_FILE = "model.onnx", "model.onnx.json"
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"

# The config.json keys whose values become constants of the ONNX model during tracing.
_TRACED_CONFIG_KEYS = (
    "model_type",
    "encoder_config",
    "head_config",
    "ensemble_size",
    "temperature",
    "preprocessing",
    "id2label",
)


def write_onnx_description(model_directory: Path, weight_names: Sequence[str]) -> None:
    """Write model.onnx.json: the `weight_names` that the ONNX model uses, and a digest of its traced settings."""
    description = {
        "settings": _hash_traced_settings(_read_json(model_directory / CONFIG_FILE)),
        "weights": list(weight_names),
    }
    (model_directory / DESCRIPTION_FILE).write_text(json.dumps(description, indent=0) + "\n")


def has_current_onnx_model(model_directory: Path) -> bool:
    """Return whether `model_directory` has an ONNX model whose traced settings match the current config.json."""
    if not all(
        (model_directory / name).is_file() for name in (ONNX_MODEL_FILE, DESCRIPTION_FILE, CONFIG_FILE, WEIGHTS_FILE)
    ):
        return False
    return _read_json(model_directory / DESCRIPTION_FILE)["settings"] == _hash_traced_settings(
        _read_json(model_directory / CONFIG_FILE)
    )


class OnnxRuntime:
    """A single-threaded CPU `Runtime` for the ONNX model in `model_directory`.

    The ONNX file contains no weights. They are read from the model.safetensors that torch also loads, so the two
    runtimes cannot diverge. Raises `UsageError` if the model cannot be loaded.
    """

    def __init__(self, model_directory: Path) -> None:
        from safetensors.numpy import load_file

        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # would cache an allocation plan and its memory for every slice count
        options.add_session_config_entry("session.set_denormal_as_zero", "1")  # denormal arithmetic is slow
        config, weight_names = (
            _read_json(model_directory / CONFIG_FILE),
            _read_json(model_directory / DESCRIPTION_FILE)["weights"],
        )
        try:
            check_format(config["format_version"])
            weights = {
                name: values.astype(np.float32) for name, values in load_file(model_directory / WEIGHTS_FILE).items()
            }
            self.info = ModelInfo.from_config(config, compute_fingerprint(sorted(weights.items()), config))
            values = [onnxruntime.OrtValue.ortvalue_from_numpy(weights[name]) for name in weight_names]
            options.add_external_initializers(weight_names, values)
            model_bytes = (model_directory / ONNX_MODEL_FILE).read_bytes()
            self._session = onnxruntime.InferenceSession(model_bytes, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # the errors of safetensors and ONNX Runtime share no other base class
            raise UsageError(f"the model {model_directory} cannot be loaded: {error}") from None
        self._output_names = [output.name for output in self._session.get_outputs()]

    def __call__(self, pixel_values: np.ndarray) -> Outputs:
        values = self._session.run(self._output_names, {"pixel_values": pixel_values})
        return Outputs(**dict(zip(self._output_names, values, strict=True)))


def import_onnxruntime() -> ModuleType:
    """Import and return `onnxruntime` with telemetry disabled."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import; otherwise telemetry is sent to Microsoft
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _hash_traced_settings(config: Mapping[str, Any]) -> str:
    return compute_settings_digest(config, _TRACED_CONFIG_KEYS)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
