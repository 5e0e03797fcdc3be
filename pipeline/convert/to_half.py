"""Converts the fp32 parts of an ONNX graph to fp16 or bf16. Its input and its output stay in fp32.

The converters of ONNX Runtime and onnxconverter-common produce graphs that fail ONNX's checker.
"""

from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, defs, helper, numpy_helper

from pipeline.errors import BadInput, Unavailable, near_matches
from pipeline.onnx_io.contract import BF16_OPSET, QDQ_OPSET
from pipeline.onnx_io.graphs import attribute, modules_of, names_read_by, opset_of, with_opset

# LayerNormalization is not here: it computes its statistics in fp32 whatever its input's type.
_NORMALIZATION_OPS = (
    *("InstanceNormalization", "GroupNormalization", "RMSNormalization"),
    *("LpNormalization", "LRN", "ReduceL2", "ReduceSumSquare", "Pow"),
)
# In a normalization that is written out in basic operators, these pass a variance or a norm along.
_STATISTIC_OPS = ("ReduceMean", "ReduceSum", "Add", "Sqrt", "Reciprocal", "Max", "Clip", "Expand")
_SQUARING_OPS = ("Pow", "ReduceL2", "ReduceSumSquare")
_LAYER_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SHAPE_OPS = ("Shape", "Size")
_QDQ_OPS = ("QuantizeLinear", "DequantizeLinear")
_OPS_WITHOUT_BF16 = ("HardSwish", "Resize", "GridSample")  # ONNX allows it, and TensorRT does not


class HalfType(NamedTuple):
    name: str
    element_type: int


FP16 = HalfType("fp16", TensorProto.FLOAT16)
BF16 = HalfType("bf16", TensorProto.BFLOAT16)


def to_half(model: onnx.ModelProto, keep_float: Sequence[str] = (), half: HalfType = FP16) -> onnx.ModelProto:
    """The modules in `keep_float` stay in fp32, and so do their results up to the next layer.

    In a quantized graph the scales are converted too, because a cast beside Q/DQ keeps it from fusing.
    """
    requested = _outputs_of_modules(model.graph, keep_float)  # first, as a change of opset drops the names
    is_quantized = any(node.op_type in _QDQ_OPS for node in model.graph.node)
    if half == BF16:
        model = with_opset(model, BF16_OPSET)
    elif is_quantized:
        model = with_opset(model, QDQ_OPSET)
    model = onnx.shape_inference.infer_shapes(model)
    unfolded = _fold_batch_norm_statistics(model.graph)
    in_half = _choose_half_nodes(model.graph, requested | unfolded)
    rewriter = _HalfRewriter(model, half)
    for node, is_half in zip(model.graph.node, in_half, strict=True):
        rewriter.add(node, in_half=is_half)
    rewriter.finish()
    has_half_weights = any(tensor.data_type == half.element_type for tensor in model.graph.initializer)
    if not keep_float and not has_half_weights:
        raise Unavailable(f"This graph has no weights that can be put in {half.name}. Use --precision fp32.")
    return model


def half_name(name: str, half: HalfType = FP16) -> str:
    """Return the name that `to_half` gives to the converted form of a tensor."""
    return f"{name}/{half.name}"


def _fold_batch_norm_statistics(graph: GraphProto) -> set[str]:
    """Move each batch norm's mean and variance, which may not fit in fp16, into its scale and bias.

    Returns the outputs of those whose parameters are not constants.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    unfolded = set()
    for node in graph.node:
        if node.op_type != "BatchNormalization":
            continue
        if not all(name in constants for name in node.input[1:]):
            unfolded.add(node.output[0])
            continue
        scale, bias, mean, variance = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
        epsilon = attribute(node, "epsilon", 1e-5)
        factor = scale / np.sqrt(variance + epsilon)
        folded = (factor, bias - mean * factor, np.zeros_like(mean), np.full_like(variance, 1 - epsilon))
        for index, values in enumerate(folded, start=1):
            node.input[index] = f"{node.output[0]}/folded{index}"
            graph.initializer.append(numpy_helper.from_array(values, node.input[index]))
    return unfolded


def _choose_half_nodes(graph: GraphProto, requested: set[str]) -> list[bool]:
    """Return, for each node, whether it should run in half precision. `requested` outputs must not."""
    activations = {graph.input[0].name}  # the tensors that depend on the pixels
    statistics: set[str] = set()  # squares, and the variances and norms made from them
    kept_in_float: set[str] = set()
    in_half = []
    for node in graph.node:
        inputs = set(names_read_by(node))

        # Arithmetic on constants and shapes is folded away later, and must stay exact until then.
        is_activation = node.op_type not in _SHAPE_OPS and not inputs.isdisjoint(activations)
        if is_activation:
            activations.update(node.output)

        is_square = node.op_type in _SQUARING_OPS or (node.op_type == "Mul" and len(inputs) == 1)
        reads_statistics = not inputs.isdisjoint(statistics)
        reads_only_statistics = reads_statistics and (inputs & activations) <= statistics
        if is_square or (reads_only_statistics and node.op_type in _STATISTIC_OPS):
            statistics.update(node.output)
        is_normalization = is_square or reads_statistics or node.op_type in _NORMALIZATION_OPS

        follows_kept = node.op_type not in _LAYER_OPS and not inputs.isdisjoint(kept_in_float)
        is_kept = node.output[0] in requested or follows_kept
        if is_kept and is_activation:
            kept_in_float.update(node.output)

        is_converted = is_activation or node.op_type in _QDQ_OPS
        in_half.append(is_converted and not is_kept and not is_normalization)
    return in_half


def _outputs_of_modules(graph: GraphProto, names: Sequence[str]) -> set[str]:
    """Return the first output of each node in these modules."""
    modules_by_output = {node.output[0]: modules_of(node) for node in graph.node}
    known = sorted({name for modules in modules_by_output.values() for name in modules})
    unknown = [name for name in names if name not in known]
    if unknown:
        raise BadInput(
            f"The model has no module '{unknown[0]}' to keep in float.{near_matches(unknown[0], known)} "
            "`pipe summary` lists its layers."
        )
    return {output for output, modules in modules_by_output.items() if modules.intersection(names)}


class _HalfRewriter:
    """Rewrites a model in place.

    A tensor keeps its name in fp32, and is `NAME/fp16` or `NAME/bf16` in half precision. A cast is inserted
    when a node first needs the form that does not exist yet.
    """

    def __init__(self, model: onnx.ModelProto, half: HalfType) -> None:
        graph = model.graph
        self._half = half
        self._scales = {node.input[1] for node in graph.node if node.op_type in _QDQ_OPS}
        self._graph = graph
        self._opset = opset_of(model)
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        infos = (*graph.input, *graph.value_info, *graph.output)
        self._floats = {info.name for info in infos if info.type.tensor_type.elem_type == TensorProto.FLOAT}
        self._floats |= {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
        self._in_half: set[str] = set()
        self._only_in_half: set[str] = set()
        self._nodes: list[NodeProto] = []

    def add(self, node: NodeProto, *, in_half: bool) -> None:
        if node.op_type in _SHAPE_OPS and node.input[0] in self._only_in_half:
            node.input[0] = self._half_name(node.input[0])
        has_kernel = self._half != BF16 or node.op_type not in _OPS_WITHOUT_BF16
        if in_half and has_kernel and _is_typed_by_inputs(node):
            self._convert(node)
        for name in names_read_by(node):
            self._ensure_float(name)
        self._nodes.append(node)

    def finish(self) -> None:
        graph = self._graph
        self._ensure_float(graph.output[0].name)
        used = {name for node in self._nodes for name in names_read_by(node)}
        constants = [tensor for name, tensor in self._constants.items() if name in used]
        graph.CopyFrom(helper.make_graph(self._nodes, graph.name, graph.input, graph.output, constants))

    def _convert(self, node: NodeProto) -> None:
        """Convert all that shares a type with the node's first float input, if its operator allows."""
        schema = defs.get_schema(node.op_type, self._opset)
        inputs = _with_type_variables(node.input, schema.inputs)
        outputs = _with_type_variables(node.output, schema.outputs)
        float_type = next((variable for name, variable in inputs if name in self._floats), None)
        if float_type not in _type_variables_allowing(schema, self._half):
            return
        # ONNX lets a batch norm's parameters differ in type, but ONNX Runtime would then run it on the CPU.
        takes_one_type = node.op_type == "BatchNormalization"
        for index, (name, variable) in enumerate(inputs):
            if name and (variable == float_type or takes_one_type):
                self._ensure_half(name)
                node.input[index] = self._half_name(name)
        for index, (name, variable) in enumerate(outputs):
            if name and variable == float_type:
                node.output[index] = self._half_name(name)
                self._in_half.add(name)
                self._only_in_half.add(name)

    def _ensure_half(self, name: str) -> None:
        if name in self._in_half:
            return
        self._in_half.add(name)
        if name in self._constants:
            self._constants[self._half_name(name)] = self._half_constant(name)
        else:
            self._cast(name, self._half_name(name), self._half.element_type)

    def _ensure_float(self, name: str) -> None:
        if name in self._only_in_half:
            self._only_in_half.remove(name)
            self._cast(self._half_name(name), name, TensorProto.FLOAT)

    def _cast(self, source: str, output: str, to: int) -> None:
        self._nodes.append(helper.make_node("Cast", [source], [output], name=f"{output}/cast", to=to))

    def _half_name(self, name: str) -> str:
        return half_name(name, self._half)

    def _half_constant(self, name: str) -> TensorProto:
        values = numpy_helper.to_array(self._constants[name])
        dtype = helper.tensor_dtype_to_np_dtype(self._half.element_type)
        limits = ml_dtypes.finfo(dtype)
        if name in self._scales:  # TensorRT refuses a scale of 0
            values = np.maximum(values, float(limits.smallest_subnormal))
        elif values.size == 1:  # a bound or a mask value. A weight that overflows must fail the parity check
            values = np.clip(values, float(limits.min), float(limits.max))
        with np.errstate(over="ignore"):
            return numpy_helper.from_array(np.asarray(values, dtype), self._half_name(name))


def _is_typed_by_inputs(node: NodeProto) -> bool:
    """Return whether it is a standard operator whose output types follow from its input types alone."""
    has_subgraph = any(attr.type in (attr.GRAPH, attr.GRAPHS) for attr in node.attribute)
    return node.domain in ("", "ai.onnx") and not has_subgraph and node.op_type != "Cast"


def _with_type_variables(
    names: Sequence[str], parameters: Sequence[defs.OpSchema.FormalParameter]
) -> list[tuple[str, str]]:
    """Pair each name with its type variable in the schema, such as `T`. The last one may be variadic."""
    return [(name, parameters[min(index, len(parameters) - 1)].type_str) for index, name in enumerate(names)]


def _type_variables_allowing(schema: defs.OpSchema, half: HalfType) -> set[str]:
    type_name = f"tensor({TensorProto.DataType.Name(half.element_type).lower()})"
    return {
        constraint.type_param_str
        for constraint in schema.type_constraints
        if type_name in constraint.allowed_type_strs
    }
