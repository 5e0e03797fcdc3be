"""An ONNX model as the quantiser sees it: tensors with shapes, constants as arrays, and layers."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from pipeline.images.preprocessing import Floats
from pipeline.onnx_io.graphs import attribute, names_read_by, scopes_of, shapes_in


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution, or a matrix product with constant weights."""

    name: str
    """Its module's name in PyTorch, where the file tells it."""
    node: NodeProto
    weight: Floats
    """Outputs, inputs of one group, and then the kernel's axes."""
    bias: Floats
    bias_node: NodeProto | None
    """The Add that follows a MatMul, which has no bias of its own."""
    groups: int
    multiply_adds: int

    @property
    def input(self) -> str:
        return str(self.node.input[0])

    @property
    def output(self) -> str:
        return str((self.bias_node or self.node).output[0])

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    def along_inputs(self, values: NDArray[Any]) -> NDArray[Any]:
        """A value for each input channel, shaped to broadcast over the weight."""
        grouped = values.reshape(self.groups, -1)
        spread = grouped if self.groups == 1 else np.repeat(grouped, len(self.weight) // self.groups, axis=0)
        return spread.reshape(*spread.shape, *[1] * (self.weight.ndim - 2))

    def along_outputs(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(-1, *[1] * (self.weight.ndim - 1))

    def input_energy(self) -> Floats:
        """For each input channel, the sum of the squares of the weights that read it."""
        grouped = self.weight.reshape(self.groups, -1, self.weight.shape[1], math.prod(self.weight.shape[2:]))
        return np.asarray(np.einsum("goik,goik->gi", grouped, grouped).ravel())


class Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = onnx.shape_inference.infer_shapes(model)
        graph = self.model.graph
        self.nodes = list(graph.node)
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        del graph.initializer[:]
        self.input, self.output = graph.input[0].name, graph.output[0].name
        self.shapes = {name: shape for name, shape in shapes_in(graph).items() if name not in self.constants}
        """Of the float tensors that are computed. An axis that varies, as the batch does, is 0."""
        self.makers = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(names_read_by(node)):
                self.readers[name].append(node)
        self.layers: list[Layer] = []
        for node in self.nodes:
            if layer := self._as_layer(node):
                self.layers.append(layer)
        self._layers = {layer.node.output[0]: layer for layer in self.layers}
        self._channels_last = {layer.input for layer in self.layers if layer.node.op_type == "MatMul"}

    def layer_of(self, node: NodeProto | None) -> Layer | None:
        return self._layers.get(node.output[0]) if node else None

    def channel_axis(self, tensor: str) -> int:
        return len(self.shapes[tensor]) - 1 if tensor in self._channels_last else 1

    def channels(self, tensor: str) -> int:
        """0 if it has no axis of channels with a fixed length."""
        shape = self.shapes.get(tensor, ())
        return shape[self.channel_axis(tensor)] if len(shape) > 1 else 0

    def floor_of(self, tensor: str) -> float:
        """Below this, all its values have the same effect."""
        return -3.0 if self.only_reader(tensor, "HardSwish") else -np.inf

    def only_reader(self, tensor: str, *kinds: str) -> NodeProto | None:
        readers = self.readers[tensor]
        return (
            readers[0]
            if len(readers) == 1 and readers[0].op_type in kinds and tensor != self.output
            else None
        )

    def rebuilt(self, nodes: list[NodeProto], constants: dict[str, NDArray[Any]]) -> onnx.ModelProto:
        """A model of these nodes, with whichever of the old and new constants they read."""
        graph, known = self.model.graph, self.constants | constants
        made = {name for node in nodes for name in node.output}
        read = dict.fromkeys(
            name for node in nodes for name in names_read_by(node) if name in known and name not in made
        )
        tensors = [numpy_helper.from_array(np.asarray(known[name], order="C"), name) for name in read]
        return helper.make_model(
            helper.make_graph(nodes, graph.name, graph.input, graph.output, tensors),
            opset_imports=self.model.opset_import,
            ir_version=self.model.ir_version,
            functions=self.model.functions,
            producer_name="pipe",
        )

    def _as_layer(self, node: NodeProto) -> Layer | None:
        if node.op_type not in ("Conv", "Gemm", "MatMul") or node.input[0] not in self.shapes:
            return None
        parameters = [self.constants.get(name) for name in node.input[1:] if name]
        if any(parameter is None for parameter in parameters) or len(self.shapes[node.input[0]]) < 2:
            return None
        weight, *biases = (np.asarray(parameter) for parameter in parameters)
        bias_node = None
        if node.op_type == "Conv":
            if weight.ndim != 4 or attribute(node, "auto_pad", b"NOTSET") != b"NOTSET":
                return None
        elif weight.ndim != 2 or attribute(node, "transA"):
            return None
        else:
            weight = (weight if attribute(node, "transB") else weight.T) * np.float32(
                attribute(node, "alpha", 1)
            )
            biases = [bias * np.float32(attribute(node, "beta", 1)) for bias in biases]
        if node.op_type == "MatMul" and (add := self.only_reader(node.output[0], "Add")):
            added = [self.constants[name] for name in add.input if name in self.constants]
            if added and added[0].shape == weight.shape[:1]:
                biases, bias_node = added, add
        if biases and biases[0].shape != weight.shape[:1]:
            return None
        bias = biases[0] if biases else np.zeros(len(weight), np.float32)
        uses = math.prod(side or 1 for side in self.shapes.get(node.output[0], ())) // len(weight)
        groups = attribute(node, "group", 1)
        return Layer(self._name(node, bias_node), node, weight, bias, bias_node, groups, uses * weight.size)

    def _name(self, node: NodeProto, bias_node: NodeProto | None) -> str:
        parameters = [*node.input[1:], *(bias_node.input if bias_node else ())]
        modules = (name.rpartition(".")[0] for name in parameters if name in self.constants)
        known = (*modules, *scopes_of(node)[-1:])  # a weight that the exporter transposed has lost its name
        name = next(filter(None, known), node.name or node.output[0])
        twins = sum(layer.name.partition("#")[0] == name for layer in self.layers)
        return f"{name}#{twins + 1}" if twins else str(name)
