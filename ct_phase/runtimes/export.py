"""Exports a model of the recipe in the bundled format: half-precision weights and an ONNX model for `OnnxRuntime`."""

import json
import tempfile
import warnings
from dataclasses import fields
from pathlib import Path

import onnx
import torch
from onnxscript import optimizer
from safetensors.torch import save_file

from ct_phase.models.modeling_phase import CTPhaseModel
from ct_phase.runtimes.onnx_runtime import ONNX_MODEL_FILE, write_onnx_description
from ct_phase.runtimes.runtime import Outputs


class _SingleScanModel(torch.nn.Module):
    """A wrapper for tracing that maps the slices of one scan to the fields of `Outputs`, without a batch axis."""

    def __init__(self, model: CTPhaseModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        encoded = self.model.encoder(pixel_values)
        output = self.model.classify(encoded.pooler_output[None])
        assert output.logits is not None and output.foreign_probability is not None
        return output.logits[0], output.foreign_probability[0], encoded.tissue_maps, encoded.levels


def convert_weights_to_half(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the state dict of `model` with its parameters in float16.

    Buffers keep their dtype, because batch norm variances can overflow float16.
    """
    parameters = dict(model.named_parameters())
    return {
        name: (tensor.half() if name in parameters else tensor).contiguous()
        for name, tensor in model.state_dict().items()
    }


def export_bundle(model: CTPhaseModel, output_directory: Path) -> None:
    """Write the configuration, the half-precision weights and the ONNX model of `model` to `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        model.save_pretrained(temporary_directory)
        for name in ("config.json", "preprocessor_config.json"):
            settings = json.loads(Path(temporary_directory, name).read_text())
            del settings["auto_map"]  # the model code is in this package, not in the model directory
            (output_directory / name).write_text(json.dumps(settings, indent=2) + "\n")
    weights = convert_weights_to_half(model)
    save_file(weights, output_directory / "model.safetensors", metadata={"format": "pt"})
    # Make the file world-readable: safetensors creates it readable by its owner only.
    (output_directory / "model.safetensors").chmod(0o644)

    onnx_model = _trace_model(model)
    used_weight_names = _detach_weights(onnx_model, set(weights))
    (output_directory / ONNX_MODEL_FILE).write_bytes(onnx_model.SerializeToString())
    write_onnx_description(output_directory, used_weight_names)


def _trace_model(model: CTPhaseModel) -> onnx.ModelProto:
    preprocessing = model.config.get_preprocessing()
    example = torch.rand(7, len(preprocessing.windows), preprocessing.size, preprocessing.size)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _SingleScanModel(model).eval(),
            (example,),
            input_names=["pixel_values"],
            output_names=[field.name for field in fields(Outputs)],
            dynamic_shapes=({0: torch.export.Dim("slices", max=preprocessing.max_slices)},),
            # Optimization would fold the weights into new tensors. ONNX Runtime does that at load time instead.
            optimize=False,
            verbose=False,
        )
    assert program is not None
    onnx_model = program.model_proto
    initializer_names = {tensor.name for tensor in onnx_model.graph.initializer}
    for node in onnx_model.graph.node:
        # The exporter computes zeros for a missing bias, which keeps ONNX Runtime from fusing the convolution.
        if node.op_type == "Conv" and node.input[-1] not in initializer_names:
            del node.input[2:]
    optimizer.remove_unused_nodes(onnx_model)
    for proto in (
        onnx_model.graph,
        *onnx_model.graph.node,
        *onnx_model.graph.value_info,
        *onnx_model.graph.input,
        *onnx_model.graph.output,
    ):
        del proto.metadata_props[:]  # contains stack traces with local paths
    return onnx_model


def _detach_weights(onnx_model: onnx.ModelProto, names: set[str]) -> list[str]:
    """Replace the initializers in `names` with external references named by their state dict keys.

    Returns the sorted names of those that a node uses.
    """
    new_names = {}
    for tensor in onnx_model.graph.initializer:
        if (name := tensor.name.removeprefix("model.")) in names and tensor.data_type == onnx.TensorProto.FLOAT:
            new_names[tensor.name], tensor.name = name, name
            onnx.external_data_helper.set_external_data(tensor, "model.safetensors")
            tensor.ClearField("raw_data")
    for node in onnx_model.graph.node:
        node.input[:] = [new_names.get(name, name) for name in node.input]
    input_names_in_use = {name for node in onnx_model.graph.node for name in node.input}
    return sorted(name for name in new_names.values() if name in input_names_in_use)
