"""ONNX export, verified by comparing onnxruntime's outputs with the model's."""

import json
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from caps_plugins.engine.inference.predictor import Predictor
from caps_plugins.routing.agreement import AgreementRouting

try:
    import onnxruntime
    from onnxscript import optimizer

    from caps_plugins.engine.deployment.onnx_ops import TRANSLATIONS, add_nested_functions
except ModuleNotFoundError as error:
    advice = "Run: pip install onnx onnxruntime onnxscript"
    if error.name == "onnxruntime" and sys.version_info >= (3, 15):
        advice += " (use Python 3.14 if pip finds no onnxruntime for this version)"
    raise ImportError(f"ONNX export needs {error.name}. {advice}") from error

OPSET = 18
TOLERANCE = 1e-3  # Relative to an output's largest value. float32 rounding gives about 1e-5.
# Batch sizes and point counts. The first pair is traced, and the others verify the file.
_EXAMPLE_SIZES = ((2, 300), (1, 1024), (3, 173))


def write_onnx(predictor: Predictor, metadata: dict[str, Any], path: Path) -> None:
    """Write a model as an ONNX file, and raise ValueError unless onnxruntime reproduces it.

    Args:
        predictor: The model, on the CPU.
        metadata: The value of the file's `caps_plugins` metadata, stored as JSON.
        path: The output file. The caller deletes it if verification fails.
    """
    graph = predictor.model.build_onnx_graph(predictor.input).eval()
    for module in graph.modules():
        if isinstance(module, AgreementRouting):
            module.backend = "auto"  # A fused kernel named in the config has no ONNX operator.
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        traced_inputs, *test_inputs = (graph.make_example_inputs(*size) for size in _EXAMPLE_SIZES)
        expected_outputs = [graph(**inputs) for inputs in test_inputs]
        try:
            with _suppress_exporter_warnings():
                program: Any = torch.onnx.export(
                    graph,
                    kwargs=traced_inputs,
                    input_names=list(traced_inputs),
                    output_names=list(expected_outputs[0]),
                    dynamic_shapes=dict.fromkeys(traced_inputs, graph.dynamic_axes),
                    custom_translation_table=TRANSLATIONS,
                    opset_version=OPSET,
                    optimize=False,  # It rewrites `x + 1e-8` to `x`, which then divides by 0.
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise ValueError(
                f"torch cannot convert {predictor.trained.path} to ONNX ({cause}). Export it as"
                " safetensors."
            ) from error
    _finalize_model(program.model)
    program.model.metadata_props["caps_plugins"] = json.dumps(metadata)
    program.save(path, external_data=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4  # On any machine, because data races need several threads.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    for inputs, expected in zip(test_inputs, expected_outputs, strict=True):
        _verify_outputs(session, inputs, expected)


def _finalize_model(model: Any) -> None:
    """Simplify the ONNX `model`, strip its debug metadata and reject nondeterministic nodes."""
    add_nested_functions(model)
    optimizer.inline(model)
    with _suppress_exporter_warnings():
        optimizer.fold_constants(model)
    optimizer.remove_unused_nodes(model)
    output_names = {value.name for value in model.graph.outputs}
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # It has stack traces with local paths.
        for value in node.outputs:
            if value.name in output_names and not value.is_graph_output():
                value.name += "_inner"  # torch names a value after its operator: `embedding`.
        reduction = node.attributes.get("reduction")
        if node.op_type == "ScatterND" and reduction is not None and reduction.value != "none":
            raise ValueError(
                "The model needs a ScatterND with a reduction, which has a data race in"
                " onnxruntime. Export it as safetensors."
            )


def _verify_outputs(
    session: Any, inputs: dict[str, Tensor], expected_outputs: dict[str, Tensor]
) -> None:
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    actual_outputs = session.run(list(expected_outputs), arrays)
    for (name, tensor), array in zip(expected_outputs.items(), actual_outputs, strict=True):
        expected, actual = tensor.double(), torch.from_numpy(array).double()
        error = (actual - expected).abs().max() if actual.shape == expected.shape else torch.inf
        if not error <= TOLERANCE * expected.abs().max():
            raise ValueError(
                f"onnxruntime's and the model's {name} differ by {error:.2g}, so no file was"
                " written. Export the model as safetensors."
            )


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Hide the exporter's warnings about its internals. The outputs are verified instead."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
