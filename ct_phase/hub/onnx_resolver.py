"""Determines whether the pipeline can use an ONNX model instead of the slower torch model in memory."""

from pathlib import Path
from typing import Any

import torch

from ct_phase.runtimes.onnx_runtime import OnnxRuntime, has_current_onnx_model
from ct_phase.runtimes.runtime import ModelInfo


class OnnxModelResolver:
    """Finds the ONNX model that is equivalent to the torch `model`, and caches the result until the model changes."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cached_result: tuple[object, Path | None] = (None, None)

    def find_model_directory(self, info: ModelInfo) -> Path | None:
        """Return the directory of an equivalent ONNX model whose metadata equals the pipeline's `info`, or None.

        Returns None unless the model is in float32 on the CPU, and after the model has been modified or trained.
        """
        model = self._model
        if (model.device.type, model.dtype) != ("cpu", torch.float32):
            return None
        # `_version` counts the in-place writes to a tensor, and is much faster to check than a fingerprint.
        state = (model.config.temperature, [(id(weight), weight._version) for weight in model.parameters()])
        if state != self._cached_result[0]:
            self._cached_result = (state, self._find_matching_directory(info))
        return self._cached_result[1]

    def _find_matching_directory(self, info: ModelInfo) -> Path | None:
        directory = Path(self._model.name_or_path).resolve()
        is_unchanged = info.identity.endswith(self._model.fingerprint())
        return (
            directory
            if is_unchanged and has_current_onnx_model(directory) and OnnxRuntime(directory).info == info
            else None
        )
