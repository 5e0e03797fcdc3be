"""Writes the int8 graph: the fp32 graph with QuantizeLinear and DequantizeLinear (QDQ) nodes inserted."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper

from pipeline.images.preprocessing import Floats
from pipeline.int8.channels import ChannelGroup
from pipeline.int8.graph import Graph, OnnxLayer
from pipeline.int8.ranges import QuantParams


@dataclass(frozen=True)
class LayerWeights:
    weight: NDArray[Any]
    """int8 or fp8 if there are scales, and otherwise float32."""
    bias: Floats
    scales: Floats | None = None
    """One for each output channel."""


def assemble(
    graph: Graph,
    weights: dict[OnnxLayer, LayerWeights],
    quant_params: dict[str, QuantParams],
    equalized: list[tuple[ChannelGroup, Floats]],
    *,
    integer_biases: bool,
) -> onnx.ModelProto:
    """Rebuild the graph with these weights, and with a QDQ pair on each tensor in `quant_params`."""
    writer = _GraphWriter(graph, quant_params, equalized)
    writer.insert_qdq(graph.input)
    bias_outputs = {layer.output for layer in graph.layers if layer.bias_node}
    for node in graph.nodes:
        if layer := graph.layer_of(node):
            writer.add_layer(layer, weights[layer], integer_biases=integer_biases)
        elif node.output[0] not in bias_outputs:
            writer.add_node(node)
    return graph.to_model(writer.nodes, writer.constants)


def quantized_name(tensor: str) -> str:
    """Return the name that the int8 graph gives to the quantized form of an activation."""
    return f"{tensor}/bytes"


class _GraphWriter:
    def __init__(
        self, graph: Graph, quant_params: dict[str, QuantParams], equalized: list[tuple[ChannelGroup, Floats]]
    ) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, NDArray[Any]] = {}
        self._graph = graph
        self._quant_params = quant_params
        self._replacements: dict[str, str] = {}
        """For a tensor of the fp32 graph, the tensor that its consumers read instead."""
        self._entry_divisors: dict[str, Floats] = {}
        self._exit_divisors: dict[tuple[str, str], Floats] = {}
        self._norm_divisors: dict[str, Floats] = {}
        for group, divisors in equalized:
            for tensor in group.entries:
                self._entry_divisors[tensor] = divisors
            for tensor, consumer in group.exits:
                self._exit_divisors[tensor, consumer.output[0]] = divisors
            for norm in group.norms:
                self._norm_divisors[norm.output[0]] = divisors

    def add_node(self, node: NodeProto) -> None:
        """Copy a node that is not a layer."""
        inputs = [self._input_for(node, name) for name in node.input]
        divisors = self._norm_divisors.get(node.output[0])
        if divisors is not None:
            for index in range(1, len(inputs)):
                scaled = self._graph.constants[inputs[index]] / divisors
                inputs[index] = self._constant(f"{node.output[0]}/{index}", scaled)
        self._copy(node, inputs)
        for name in node.output:
            self.insert_qdq(name)

    def add_layer(self, layer: OnnxLayer, weights: LayerWeights, *, integer_biases: bool) -> None:
        node = layer.node
        source = self._input_for(node, layer.input)
        if node.op_type == "MatMul":
            weight = self._parameter(f"{layer.name}.W", weights.weight.T, weights.scales, axis=1)
            bias = self._constant(f"{layer.name}.B", weights.bias)
            product = self._emit("MatMul", [source, weight], f"{layer.name}/product")
            self._emit("Add", [product, bias], layer.output)
        else:
            weight = self._parameter(f"{layer.name}.W", weights.weight, weights.scales, axis=0)
            bias = self._bias(layer, weights, as_integers=integer_biases)
            copy = self._copy(node, [source, weight, bias])
            if node.op_type == "Gemm":  # alpha, beta and the transpose are folded into the weights
                del copy.attribute[:]
                copy.attribute.append(helper.make_attribute("transB", 1))
        self.insert_qdq(layer.output)

    def insert_qdq(self, tensor: str) -> None:
        """Equalize and quantize a tensor, as far as it needs either, before its consumers read it."""
        value = tensor
        if tensor in self._entry_divisors:
            factors = np.reciprocal(self._entry_divisors[tensor])
            value = self._scale_channels(tensor, value, factors, f"{tensor}/evened")
        if params := self._quant_params.get(tensor):
            scale = self._constant(f"{tensor}/scale", np.array(params.scale, np.float32))
            zero_point = self._constant(f"{tensor}/zero", np.array(params.zero_point, params.dtype))
            value = self._emit("QuantizeLinear", [value, scale, zero_point], quantized_name(tensor))
            value = self._emit("DequantizeLinear", [value, scale, zero_point], f"{tensor}/rounded")
        self._replacements[tensor] = value

    def _input_for(self, consumer: NodeProto, tensor: str) -> str:
        """Return what a node reads in place of `tensor`. Equalization is undone where it leaves its group."""
        value = self._replacements.get(tensor, tensor)
        divisors = self._exit_divisors.get((tensor, consumer.output[0]))
        if divisors is None:
            return value
        return self._scale_channels(tensor, value, divisors, f"{tensor}/restored{len(self.nodes)}")

    def _scale_channels(self, tensor: str, value: str, factors: Floats, output: str) -> str:
        """Multiply `value`, which has the shape of `tensor`, by one factor per channel."""
        trailing_axes = len(self._graph.shapes[tensor]) - 1 - self._graph.channel_axis(tensor)
        constant = self._constant(f"{output}/by", factors.reshape(-1, *[1] * trailing_axes))
        return self._emit("Mul", [value, constant], output)

    def _bias(self, layer: OnnxLayer, weights: LayerWeights, *, as_integers: bool) -> str:
        name = f"{layer.name}.B"
        if weights.scales is None or not as_integers:
            return self._constant(name, weights.bias)
        scales = weights.scales * np.float32(self._quant_params[layer.input].scale)
        integers = np.rint(weights.bias / scales).astype(np.int32)
        return self._parameter(name, integers, scales, axis=0)

    def _parameter(self, name: str, values: NDArray[Any], scales: Floats | None, *, axis: int) -> str:
        """Add a float constant, or with `scales` an integer constant and its DequantizeLinear."""
        if scales is None:
            return self._constant(name, values)
        zero_points = np.zeros(len(scales), values.dtype)
        inputs = [
            self._constant(f"{name}/integers", values),
            self._constant(f"{name}/scale", scales),
            self._constant(f"{name}/zero", zero_points),
        ]
        return self._emit("DequantizeLinear", inputs, name, axis=axis)

    def _constant(self, name: str, values: NDArray[Any]) -> str:
        self.constants[name] = values
        return name

    def _emit(self, op_type: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [output], name=output, **attributes))
        return output

    def _copy(self, node: NodeProto, inputs: list[str]) -> NodeProto:
        copy = NodeProto()
        copy.CopyFrom(node)
        copy.input[:] = inputs
        self.nodes.append(copy)
        return copy
