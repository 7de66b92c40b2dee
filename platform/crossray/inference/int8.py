"""Builds and runs a tower's lower layers as a calibrated int8 OpenVINO graph.

Only the linear modules inside those layers are quantized. The embeddings, attention and heads cost little, and
quantizing them would lower SigLIP 2's cosine to the fp32 embeddings from 0.997 to 0.983.
"""

import importlib.util
import io
import logging
import math
import sys
import threading
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from crossray.model.towers.base import Tower

_GRAPH_FILE = "blocks.xml"
_UNQUANTIZED_OPERATIONS = ["ScaledDotProductAttention", "Add", "Multiply", "MVN"]
_SMOOTH_QUANT_ALPHA = 0.6  # the fraction of the activations' outliers that SmoothQuant moves into the weights
_TOKENS_PER_BATCH = 400  # enough to amortize reading the weights, and few enough to fit in the CPU's caches


def is_int8_supported() -> bool:
    """Return whether this machine can run int8 graphs, which need an x86 CPU with AVX2, OpenVINO and NNCF."""
    return bool(torch.cpu.get_capabilities().get("avx2") and importlib.util.find_spec("nncf"))


def _has_vnni() -> bool:
    """Return whether the CPU has instructions for int8 dot products (VNNI or AMX)."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni", "amx_int8")))


def _import_openvino() -> Any:
    """Import and return `openvino`, with telemetry disabled.

    OpenVINO and NNCF report usage from their first import onward, unless their telemetry package cannot be imported.
    """
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


@cache
def _get_openvino_core() -> Any:
    """Return the process's single `openvino.Core`, which is never destroyed.

    Cores that are destroyed out of order leave a freed signal stack installed, and the next signal crashes the process.
    """
    return _import_openvino().Core()


class _LowerLayers(nn.Module):
    """The first `layer_count` layers of `tower` as a module that `torch.export` can trace.

    The names `layers` and `hidden` appear in the saved graph.
    """

    def __init__(self, tower: Tower, layer_count: int) -> None:
        """Wrap the first `layer_count` layers of `tower`, sharing their weights."""
        super().__init__()
        self.layers = nn.ModuleList(tower.layers[:layer_count])
        self._forward_layer = tower.forward_layer

    def forward(self, hidden: Tensor) -> Tensor:
        """Return the [B, T, H] output of the wrapped layers for the hidden states `hidden` [B, T, H]."""
        for layer in self.layers:
            # The last argument is a placeholder for `lengths`, which the families that support int8 never read.
            hidden = self._forward_layer(layer, hidden, hidden)
        return hidden


@torch.no_grad()
def build_int8_graph(tower: Tower, layer_count: int, calibration_rows: Sequence[bytes], graph_directory: Path) -> None:
    """Quantize the first `layer_count` layers of the fp32 `tower` to an OpenVINO model in `graph_directory`.

    `calibration_rows` are preprocessed inputs from which the activation ranges are measured. Call this in a dedicated
    process, because NNCF creates and destroys many OpenVINO cores (see `_get_openvino_core`).
    """
    openvino = _import_openvino()
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # NNCF makes it warn that CUDA is missing
    import nncf

    nncf.set_log_level(logging.ERROR)
    hidden_states = tower.forward_frozen(tower.collate_rows(calibration_rows), 0)
    advanced_parameters = nncf.AdvancedQuantizationParameters(
        smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=_SMOOTH_QUANT_ALPHA),
        # Limits weights to 7 bits. 8 would overflow on CPUs without VNNI, and one graph has to run on every node.
        overflow_fix=nncf.OverflowFix.ENABLE,
        disable_bias_correction=True,
    )
    calibration_batches = [row_states.numpy() for row_states in hidden_states.split(1)]
    # Both libraries emit warnings and print their progress.
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        exported_program = torch.export.export(_LowerLayers(tower, layer_count), (hidden_states[:1],))
        fp32_graph = openvino.convert_model(exported_program, input=[[1, *hidden_states.shape[1:]]])
        int8_graph = nncf.quantize(
            fp32_graph,
            nncf.Dataset(calibration_batches),
            subset_size=len(calibration_batches),
            model_type=nncf.ModelType.TRANSFORMER,
            ignored_scope=nncf.IgnoredScope(types=_UNQUANTIZED_OPERATIONS, validate=False),
            advanced_parameters=advanced_parameters,
        )
    openvino.save_model(int8_graph, graph_directory / _GRAPH_FILE, compress_to_fp16=False)


def _replace_matmuls_with_convolutions(graph: Any) -> None:
    """Rewrite each quantized MatMul in `graph` as an equivalent convolution with kernel size 1.

    On CPUs without VNNI, OpenVINO's int8 convolution is twice as fast as its int8 MatMul.
    """
    from openvino import opset13 as ops

    for matmul in [node for node in graph.get_ordered_ops() if node.get_type_name() == "MatMul"]:
        # The weight input of a quantized MatMul is Multiply(Convert(int8 constant), scale constant).
        activations, dequantize_node = matmul.input_value(0), matmul.input_value(1).get_node()
        convert_node, scale_node = (value.get_node() for value in dequantize_node.input_values())
        weights = ops.convert(ops.constant(convert_node.input_value(0).get_node().data[..., None]), "f32")
        kernel = ops.multiply(weights, ops.constant(scale_node.data[..., None]))
        convolution = ops.convolution(ops.transpose(activations, [0, 2, 1]), kernel, [1], [0], [0], [1])
        matmul.output(0).replace(ops.transpose(convolution, [0, 2, 1]).output(0))


def _make_batch_size_dynamic(graph: Any) -> None:
    """Rewrite `graph`, which was exported with a batch size of 1, to accept any batch size."""
    from openvino import opset13 as ops

    for reshape in [node for node in graph.get_ordered_ops() if node.get_type_name() == "Reshape"]:
        target_shape = [0, *list(reshape.get_output_shape(0))[1:]]  # with special_zero, 0 copies the input's size
        dynamic_reshape = ops.reshape(reshape.input_value(0), target_shape, special_zero=True)
        reshape.output(0).replace(dynamic_reshape.output(0))
    graph.reshape([-1, *list(graph.input().shape)[1:]])


class Int8Graph:
    """A graph from `build_int8_graph`, compiled for this CPU. Calls from several threads run one at a time."""

    def __init__(self, graph_directory: Path, thread_count: int) -> None:
        """Read the int8 OpenVINO model in `graph_directory`, and compile it to run on `thread_count` threads."""
        core = _get_openvino_core()
        graph = core.read_model(graph_directory / _GRAPH_FILE)
        if _has_vnni():
            self._batch_size = max(1, _TOKENS_PER_BATCH // graph.input().shape[1])
            _make_batch_size_dynamic(graph)
        else:
            self._batch_size = 1  # without VNNI, a static shape is a quarter faster
            _replace_matmuls_with_convolutions(graph)
        options = {"INFERENCE_NUM_THREADS": thread_count, "NUM_STREAMS": 1, "ENABLE_CPU_PINNING": False}
        self._infer_request = core.compile_model(graph, "CPU", options).create_infer_request()
        self._lock = threading.Lock()

    def __call__(self, hidden_states: Tensor) -> Tensor:
        """Return the output of the quantized layers for `hidden_states` [B, T, H], in the same dtype."""
        batches = hidden_states.float().tensor_split(math.ceil(len(hidden_states) / self._batch_size))
        with self._lock:
            outputs = [self._infer_request.infer(batch.contiguous().numpy(), share_inputs=True)[0] for batch in batches]
        return torch.cat([torch.from_numpy(output) for output in outputs]).to(hidden_states.dtype)
