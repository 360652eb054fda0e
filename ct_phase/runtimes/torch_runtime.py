"""Runs any checkpoint through torch, on any device."""

from dataclasses import fields
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch
from transformers import AutoModel

from ct_phase.errors import UsageError
from ct_phase.runtimes.runtime import ModelInfo, Outputs

_INFERENCE_LOCK = Lock()  # a model may temporarily replace its weights with cast copies during a forward pass


class TorchRuntime:
    """A `Runtime` for a torch `model`. Raises `UsageError` if the model is not a complete classifier."""

    def __init__(self, model: Any) -> None:
        if not hasattr(model.config, "review_threshold"):
            raise UsageError(
                f"{type(model).__name__} is not a complete classifier; pass the output directory of a training run"
            )
        self.model = model.eval()
        self.info = ModelInfo.from_config(model.config.to_dict(), model.fingerprint())
        if hasattr(model, "encoder"):
            model.encoder.to(memory_format=torch.channels_last)  # convolutions are 1.5 times as fast on a CPU

    @torch.no_grad()
    def __call__(self, pixel_values: np.ndarray) -> Outputs:
        with _INFERENCE_LOCK:
            output = self.model(torch.from_numpy(pixel_values)[None].to(self.model.device))
        output_names = [field.name for field in fields(Outputs) if field.name in output]
        return Outputs(**{name: output[name][0].float().cpu().numpy() for name in output_names})


def load_model(name: str | Path, device: str | torch.device | None = None) -> Any:
    """Load a model from the directory or Hub id `name` onto `device` (default: an accelerator if available).

    Raises `UsageError` if the model cannot be loaded or the device cannot be used.
    """
    if not Path(name).is_dir() and (str(name).count("/") != 1 or Path(name).parent.is_dir()):
        raise UsageError(f"there is no model directory {name}; a Hub id has the form org/name")
    try:
        model = AutoModel.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"the model {name} cannot be loaded: {str(error).splitlines()[0]}") from error
    try:
        return model.to(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"the device {device} cannot be used: {str(error).splitlines()[0]}") from error
