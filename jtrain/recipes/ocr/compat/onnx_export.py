"""Exports the compact model's encoder and CTC head as an ONNX graph.

The graph is built node by node, and must match `CompactEncoder`. The releases of jax2onnx that install beside Orbax
cannot convert this model with a dynamic width.
"""

from typing import Any

import numpy as np
import onnx

from jtrain.nn.layers.norm import EPSILON
from jtrain.recipes.ocr.config import PATCH, OcrConfig
from jtrain.recipes.ocr.models.encoders import MIN_STD
from jtrain.storage.weights import Weights

_OPSET, _IR_VERSION = 17, 8


class _Graph:
    """Collects the nodes and constants of an ONNX graph."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(self, operator: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """Add a node and return its output's name. An input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else self._constant(np.asarray(value)) for value in inputs]
        output = output or f"{operator}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, value: np.ndarray) -> str:
        value = value.astype(np.float32 if value.dtype.kind == "f" else np.int64)
        self.constants.append(onnx.numpy_helper.from_array(value, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def mask(self, x: str, lengths: str) -> str:
        """Return ones for the real columns of `x` [b, c, h, w], as [b, 1, 1, w]."""
        columns = self("Range", 0, self("Gather", self("Shape", x), 3), 1)
        return self("Cast", self("Less", columns, self("Reshape", lengths, [-1, 1, 1, 1])), to=onnx.TensorProto.FLOAT)

    def convolve(self, x: str, lengths: str, kernel: np.ndarray, bias: np.ndarray) -> str:
        """Clear the padding, convolve with a kernel [h, w, in, out], and apply ReLU."""
        pads = [size // 2 for size in kernel.shape[:2]] * 2
        x = self("Mul", x, self.mask(x, lengths))
        return self("Relu", self("Conv", x, kernel.transpose(3, 2, 0, 1), bias, pads=pads))


def export_onnx(weights: Weights, config: OcrConfig) -> bytes:
    """Return an ONNX model from `images` and `widths` to each frame's `probabilities` and each line's `frames`."""
    node, model = _Graph(), config.model

    def params(layer: str, *names: str) -> list[np.ndarray]:
        return [weights[f"params/encoder/{layer}/{name}"] for name in names]

    def dense(x: str, layer: str) -> str:
        kernel, bias = params(layer, "kernel", "bias")
        return node("Add", node("MatMul", x, kernel), bias)

    def layer_norm(x: str, layer: str) -> str:
        return node("LayerNormalization", x, *params(layer, "scale", "bias"), epsilon=EPSILON)

    lengths = node("Cast", "widths", to=onnx.TensorProto.INT64)
    x = _standardise(node, lengths, config.data.height)
    fold = np.eye(PATCH**2).reshape(-1, 1, PATCH, PATCH)
    x, lengths = node("Conv", x, fold, strides=[PATCH, PATCH]), node("Div", lengths, PATCH)
    for stage, (depth, window) in enumerate(zip(model.depths, model.pools, strict=True)):
        for name in (f"{stage}_{index}" for index in range(depth)):
            (kernel,) = params(f"backbone/conv_{name}", "kernel")
            scale, bias = params(f"backbone/norm_{name}", "scale", "bias")
            mean, variance = (weights[f"batch_stats/encoder/backbone/norm_{name}/{of}"] for of in ("mean", "variance"))
            scale = scale / np.sqrt(variance + EPSILON)
            x = node.convolve(x, lengths, kernel * scale, bias - mean * scale)
        x, lengths = node("MaxPool", x, kernel_shape=window, strides=window), node("Div", lengths, window[1])
    # From here a line is [b, 1, frames, features].
    x = node("Unsqueeze", node("Reshape", node("Transpose", x, perm=[0, 3, 2, 1]), [0, 0, -1]), [1])
    x = dense(x, "project")
    for index in range(model.encoder_layers):
        inner = node("Transpose", layer_norm(x, f"context_norm_{index}"), perm=[0, 3, 1, 2])
        inner = node.convolve(inner, lengths, *params(f"context_{index}", "kernel", "bias"))
        x = node("Add", x, node("Transpose", inner, perm=[0, 2, 3, 1]))
    node("Softmax", node("Squeeze", dense(layer_norm(x, "norm"), "ctc"), [1]), output="probabilities")
    node("Identity", lengths, output="frames")
    return _as_model(node, config.data.height, len(*params("ctc", "bias"))).SerializeToString()


def _standardise(node: _Graph, widths: str, height: int) -> str:
    x = node("Div", node("Cast", node("Transpose", "images", perm=[0, 3, 1, 2]), to=onnx.TensorProto.FLOAT), 255.0)
    inside = node.mask(x, widths)
    count = node("Mul", node("Max", node("ReduceSum", inside, [3]), 1.0), float(height))

    def mean(values: str) -> str:
        return node("Div", node("ReduceSum", node("Mul", values, inside), [1, 2, 3]), count)

    centred = node("Sub", x, mean(x))
    return node("Div", centred, node("Sqrt", node("Add", mean(node("Mul", centred, centred)), MIN_STD**2)))


def _as_model(graph: _Graph, height: int, tokens: int) -> onnx.ModelProto:
    value_info, dtypes = onnx.helper.make_tensor_value_info, onnx.TensorProto
    inputs = (
        value_info("images", dtypes.UINT8, ["batch", height, "width", 1]),
        value_info("widths", dtypes.INT32, ["batch"]),
    )
    outputs = (
        value_info("probabilities", dtypes.FLOAT, ["batch", "length", tokens]),
        value_info("frames", dtypes.INT64, ["batch"]),
    )
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "compact_ctc", inputs, outputs, graph.constants),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="jtrain",
    )
    onnx.checker.check_model(model)
    return model
