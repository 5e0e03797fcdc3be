"""Writes the int8 graph: the fp32 one, with QuantizeLinear and DequantizeLinear around what is rounded."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper

from pipeline.images.preprocessing import Floats
from pipeline.int8.channels import ChannelGroup
from pipeline.int8.graph import Graph, Layer
from pipeline.int8.ranges import QuantParams


@dataclass(frozen=True)
class Parameters:
    weight: NDArray[Any]
    """Integers if there are scales, and else floats."""
    bias: Floats
    scales: Floats | None = None


def assemble(
    graph: Graph,
    parameters: dict[Layer, Parameters],
    grids: dict[str, QuantParams],
    equalised: list[tuple[ChannelGroup, Floats]],
    *,
    integer_biases: bool,
) -> onnx.ModelProto:
    writer = _Writer(graph, grids, equalised)
    writer.hand_on(graph.input, graph.input)
    bias_outputs = {layer.output for layer in graph.layers if layer.bias_node}
    for node in graph.nodes:
        if layer := graph.layer_of(node):
            writer.layer(layer, parameters[layer], integer_biases)
        elif node.output[0] not in bias_outputs:
            writer.copy(node)
    return graph.rebuilt(writer.nodes, writer.constants)


class _Writer:
    def __init__(
        self, graph: Graph, grids: dict[str, QuantParams], equalised: list[tuple[ChannelGroup, Floats]]
    ) -> None:
        self._graph, self._grids = graph, grids
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, NDArray[Any]] = {}
        self._current: dict[str, str] = {}
        self._entries = {name: divisors for strand, divisors in equalised for name in strand.entries}
        self._exits = {
            (name, node.output[0]): divisors for strand, divisors in equalised for name, node in strand.exits
        }
        self._norms = {
            node.output[0]: divisors
            for strand, divisors in equalised
            for node in strand.writers
            if isinstance(node, NodeProto)
        }

    def copy(self, node: NodeProto) -> None:
        inputs = [self._read(name, node) for name in node.input]
        if (divisors := self._norms.get(node.output[0])) is not None:
            for place in range(1, len(inputs)):
                scaled = self._graph.constants[inputs[place]] / divisors
                inputs[place] = self._constant(f"{node.output[0]}/{place}", scaled)
        self._append(node, inputs)
        for name in node.output:
            self.hand_on(name, name)

    def layer(self, layer: Layer, parameters: Parameters, integer_biases: bool) -> None:
        node, scales, is_matmul = layer.node, parameters.scales, layer.node.op_type == "MatMul"
        source = self._read(layer.input, node)
        weight = self._parameter(
            f"{layer.name}.W", parameters.weight.T if is_matmul else parameters.weight, scales, is_matmul
        )
        if scales is not None and integer_biases and not is_matmul:
            steps = scales * np.float32(self._grids[layer.input].scale)
            bias = self._parameter(
                f"{layer.name}.B", np.rint(parameters.bias / steps).astype(np.int32), steps
            )
        else:
            bias = self._constant(f"{layer.name}.B", parameters.bias)
        if is_matmul:
            product = self._emit("MatMul", [source, weight], f"{layer.name}/product")
            self._emit("Add", [product, bias], layer.output)
        else:
            self._append(node, [source, weight, bias])
        if node.op_type == "Gemm":  # the layer's weight has taken in the old attributes
            del self.nodes[-1].attribute[:]
            self.nodes[-1].attribute.append(helper.make_attribute("transB", 1))
        self.hand_on(layer.output, layer.output)

    def hand_on(self, tensor: str, value: str) -> None:
        """Settle what the readers of a tensor get."""
        if tensor in self._entries:
            value = self._times(tensor, value, np.reciprocal(self._entries[tensor]), f"{tensor}/evened")
        if grid := self._grids.get(tensor):
            scale = self._constant(f"{tensor}/scale", np.array(grid.scale, np.float32))
            zero = self._constant(
                f"{tensor}/zero", np.array(grid.zero_point, np.int8 if grid.signed else np.uint8)
            )
            value = self._emit("QuantizeLinear", [value, scale, zero], f"{tensor}/bytes")
            value = self._emit("DequantizeLinear", [value, scale, zero], f"{tensor}/rounded")
        self._current[tensor] = value

    def _read(self, tensor: str, reader: NodeProto) -> str:
        value = self._current.get(tensor, tensor)
        if (divisors := self._exits.get((tensor, reader.output[0]))) is not None:
            return self._times(tensor, value, divisors, f"{tensor}/restored{len(self.nodes)}")
        return value

    def _times(self, tensor: str, value: str, factors: Floats, name: str) -> str:
        trailing = len(self._graph.shapes[tensor]) - 1 - self._graph.channel_axis(tensor)
        return self._emit(
            "Mul", [value, self._constant(f"{name}/by", factors.reshape(-1, *[1] * trailing))], name
        )

    def _parameter(self, name: str, values: NDArray[Any], scales: Floats | None, axis: int = 0) -> str:
        if scales is None:
            return self._constant(name, values)
        parts = {"integers": values, "scale": scales, "zero": np.zeros(len(scales), values.dtype)}
        inputs = [self._constant(f"{name}/{part}", array) for part, array in parts.items()]
        return self._emit("DequantizeLinear", inputs, name, axis=int(axis))

    def _constant(self, name: str, values: NDArray[Any]) -> str:
        self.constants[name] = values
        return name

    def _emit(self, kind: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [output], name=output, **attributes))
        return output

    def _append(self, node: NodeProto, inputs: list[str]) -> None:
        self.nodes.append(copied := NodeProto())
        copied.CopyFrom(node)
        copied.input[:] = inputs
