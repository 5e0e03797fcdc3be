"""An ONNX model as the quantizer sees it: tensors with shapes, constants as arrays, and layers."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from pipeline.images.preprocessing import Floats
from pipeline.onnx_io.graphs import attribute, names_read_by, producers_in, scopes_of, shapes_in

LAYOUT_OPS = ("Reshape", "Transpose")
_HARDSWISH_FLOOR = -3.0  # it maps every lower value to 0


@dataclass(frozen=True, eq=False)
class OnnxLayer:
    """A convolution, or a matrix product with constant weights."""

    name: str
    """The name of its PyTorch module, if the file records that."""
    node: NodeProto
    weight: Floats
    """In PyTorch's layout: [out_channels, in_channels / groups, *kernel]."""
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
        """Reshape one value per input channel to broadcast over the weight."""
        rows = values.reshape(self.groups, -1)
        if self.groups > 1:
            rows = np.repeat(rows, len(self.weight) // self.groups, axis=0)
        return rows.reshape(*rows.shape, *[1] * (self.weight.ndim - 2))

    def along_outputs(self, values: NDArray[Any]) -> NDArray[Any]:
        """Reshape one value per output channel to broadcast over the weight."""
        return values.reshape(-1, *[1] * (self.weight.ndim - 1))

    def input_energy(self) -> Floats:
        """Return the sum of the squared weights of each input channel."""
        kernel_size = math.prod(self.weight.shape[2:])
        grouped = self.weight.reshape(self.groups, -1, self.weight.shape[1], kernel_size)
        return np.asarray(np.einsum("goik,goik->gi", grouped, grouped).ravel())


class Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = onnx.shape_inference.infer_shapes(model)
        graph = self.model.graph
        self.nodes = list(graph.node)
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        del graph.initializer[:]
        self.input = graph.input[0].name
        self.output = graph.output[0].name
        self.shapes = {name: shape for name, shape in shapes_in(graph).items() if name not in self.constants}
        """The shapes of the float activations. A dynamic axis, such as the batch, is 0."""
        self.producers = producers_in(graph)
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(names_read_by(node)):
                self.consumers[name].append(node)
        self.layers: list[OnnxLayer] = []
        for node in self.nodes:
            if layer := self._parse_layer(node):
                self.layers.append(layer)
        self._layer_by_output = {layer.node.output[0]: layer for layer in self.layers}
        self._channels_last = {layer.input for layer in self.layers if layer.node.op_type == "MatMul"}

    def layer_of(self, node: NodeProto | None) -> OnnxLayer | None:
        return self._layer_by_output.get(node.output[0]) if node else None

    def channel_axis(self, tensor: str) -> int:
        return len(self.shapes[tensor]) - 1 if tensor in self._channels_last else 1

    def channels(self, tensor: str) -> int:
        """Return the tensor's number of channels, or 0 if it has no channel axis of a fixed size."""
        shape = self.shapes.get(tensor, ())
        return shape[self.channel_axis(tensor)] if len(shape) > 1 else 0

    def floor_of(self, tensor: str) -> float:
        """Return the value at which the tensor can be clipped from below without changing any result."""
        return _HARDSWISH_FLOOR if self.only_consumer(tensor, "HardSwish") else -np.inf

    def only_consumer(self, tensor: str, *op_types: str) -> NodeProto | None:
        """Return the node that reads the tensor, if there is just one and it is of one of these types."""
        consumers = self.consumers[tensor]
        if len(consumers) == 1 and consumers[0].op_type in op_types and tensor != self.output:
            return consumers[0]
        return None

    def steps_after(self, tensor: str, *op_types: str) -> list[NodeProto]:
        """Return the run of nodes of these types after the tensor, as far as each is the only reader."""
        steps = []
        while step := self.only_consumer(tensor, *op_types):
            steps.append(step)
            tensor = step.output[0]
        return steps

    def tensor_after(self, tensor: str, *op_types: str) -> str:
        """Return the last output of `steps_after`, or the tensor itself if there are no such steps."""
        steps = self.steps_after(tensor, *op_types)
        return str(steps[-1].output[0]) if steps else tensor

    def to_model(self, nodes: list[NodeProto], new_constants: dict[str, NDArray[Any]]) -> onnx.ModelProto:
        """Build a model from these nodes, with those of the old and new constants that they read."""
        graph = self.model.graph
        constants = self.constants | new_constants
        computed = {name for node in nodes for name in node.output}
        inputs = dict.fromkeys(name for node in nodes for name in names_read_by(node))
        initializers = [
            numpy_helper.from_array(np.asarray(constants[name], order="C"), name)
            for name in inputs
            if name in constants and name not in computed
        ]
        return helper.make_model(
            helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers),
            opset_imports=self.model.opset_import,
            ir_version=self.model.ir_version,
            functions=self.model.functions,
            producer_name="pipe",
        )

    def _parse_layer(self, node: NodeProto) -> OnnxLayer | None:
        """Return the node as a layer, or None if it cannot be quantized."""
        if node.op_type not in ("Conv", "Gemm", "MatMul") or len(self.shapes.get(node.input[0], ())) < 2:
            return None
        parameters = self._weight_and_bias(node)
        if parameters is None:
            return None
        weight, bias = parameters
        bias_node = None
        if node.op_type == "MatMul" and (add := self.only_consumer(node.output[0], "Add")):
            addends = [self.constants[name] for name in add.input if name in self.constants]
            if addends and addends[0].shape == bias.shape:
                bias = addends[0]
                bias_node = add
        output_size = math.prod(size or 1 for size in self.shapes.get(node.output[0], ()))
        return OnnxLayer(
            name=self._layer_name(node, bias_node),
            node=node,
            weight=weight,
            bias=bias,
            bias_node=bias_node,
            groups=attribute(node, "group", 1),
            multiply_adds=output_size // len(weight) * weight.size,
        )

    def _weight_and_bias(self, node: NodeProto) -> tuple[Floats, Floats] | None:
        """Return the node's parameters in PyTorch's layout, or None if their form is not supported."""
        names = [name for name in node.input[1:] if name]
        if any(name not in self.constants for name in names):
            return None
        weight, *biases = (self.constants[name] for name in names)
        if node.op_type == "Conv":
            if weight.ndim != 4 or attribute(node, "auto_pad", b"NOTSET") != b"NOTSET":
                return None
        else:
            if weight.ndim != 2 or attribute(node, "transA"):
                return None
            if not attribute(node, "transB"):
                weight = weight.T
            weight = weight * np.float32(attribute(node, "alpha", 1))
            biases = [bias * np.float32(attribute(node, "beta", 1)) for bias in biases]
        bias = biases[0] if biases else np.zeros(len(weight), np.float32)
        return (weight, bias) if bias.shape == weight.shape[:1] else None

    def _layer_name(self, node: NodeProto, bias_node: NodeProto | None) -> str:
        """Name a layer after its module. A module that runs again is `name#2`, `name#3` and so on."""
        inputs = [*node.input[1:], *(bias_node.input if bias_node else ())]
        modules = [name.rpartition(".")[0] for name in inputs if name in self.constants]
        modules += scopes_of(node)[-1:]  # a weight that the exporter transposed has lost its name
        name = next(filter(None, modules), node.name or node.output[0])
        earlier_calls = sum(layer.name.partition("#")[0] == name for layer in self.layers)
        return f"{name}#{earlier_calls + 1}" if earlier_calls else str(name)
