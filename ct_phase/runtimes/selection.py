"""Selects the runtime from the device and the files in a model directory."""

from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

from ct_phase.errors import require_extra
from ct_phase.runtimes.onnx_runtime import OnnxRuntime, has_current_onnx_model
from ct_phase.runtimes.runtime import Runtime

BUNDLED_MODEL = Path(__file__).parents[1] / "bundled"


@dataclass(frozen=True)
class ModelSpec:
    """A picklable description of a model, from which a worker process loads it."""

    name: str = str(BUNDLED_MODEL)  # a directory or a Hub id
    device: str | None = None
    # Forces a reload in each run: Dask workers outlive a run, and the model directory may be overwritten between runs.
    run_id: str = field(default_factory=lambda: uuid4().hex)

    @property
    def uses_onnx(self) -> bool:
        """Whether the model runs with ONNX Runtime, which is the default whenever a current ONNX model exists.

        Only small models are exported, and for those, importing torch takes longer than a GPU saves on one study.
        """
        return self.device in (None, "cpu") and has_current_onnx_model(Path(self.name))

    def load_runtime(self) -> Runtime:
        """Load the model with ONNX Runtime if `uses_onnx` is true, otherwise with torch."""
        if self.uses_onnx:
            return OnnxRuntime(Path(self.name))
        require_extra("torch")
        from ct_phase.runtimes.torch_runtime import TorchRuntime, load_model

        return TorchRuntime(load_model(self.name, self.device))
