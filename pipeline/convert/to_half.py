"""Converts an fp32 ONNX graph to fp16. Its input, its output and its normalization layers stay in fp32.

The converters of ONNX Runtime and onnxconverter-common produce graphs that fail ONNX's checker.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, defs, helper, numpy_helper

from pipeline.errors import BadInput, Unavailable, near_matches
from pipeline.onnx_io.graphs import modules_of, names_read_by

_NORMALIZATION_OPS = (
    *("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization"),
    *("BatchNormalization", "LpNormalization", "LRN", "ReduceL2", "ReduceSumSquare", "Pow"),
)
# In a normalization that is written out in basic operators, these pass a variance or a norm along.
_STATISTIC_OPS = ("ReduceMean", "ReduceSum", "Add", "Sqrt", "Reciprocal", "Max", "Clip", "Expand")
_SQUARING_OPS = ("Pow", "ReduceL2", "ReduceSumSquare")
_LAYER_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SHAPE_OPS = ("Shape", "Size")
_FP16_MAX = float(np.finfo(np.float16).max)


def to_half(model: onnx.ModelProto, keep_float: Sequence[str] = ()) -> onnx.ModelProto:
    """The modules in `keep_float` stay in fp32, and so do their results up to the next layer."""
    model = onnx.shape_inference.infer_shapes(model)
    in_half = _choose_half_nodes(model.graph, keep_float)
    rewriter = _HalfRewriter(model)
    for node, is_half in zip(model.graph.node, in_half, strict=True):
        rewriter.add(node, in_half=is_half)
    rewriter.finish()
    has_half_weights = any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer)
    if not keep_float and not has_half_weights:
        raise Unavailable("This graph has no weights that can be put in fp16. Use --precision fp32.")
    return model


def _choose_half_nodes(graph: GraphProto, keep_float: Sequence[str]) -> list[bool]:
    """Return, for each node, whether it should run in fp16."""
    requested = _outputs_of_modules(graph, keep_float)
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

        in_half.append(is_activation and not is_kept and not is_normalization)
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

    A tensor keeps its name in fp32, and is `NAME/fp16` in fp16. A cast is inserted when a node first needs
    the form that does not exist yet.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self._graph = graph
        self._opset = next(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        infos = (*graph.input, *graph.value_info, *graph.output)
        self._floats = {info.name for info in infos if info.type.tensor_type.elem_type == TensorProto.FLOAT}
        self._floats |= {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
        self._in_half: set[str] = set()
        self._only_in_half: set[str] = set()
        self._nodes: list[NodeProto] = []

    def add(self, node: NodeProto, *, in_half: bool) -> None:
        if node.op_type in _SHAPE_OPS and node.input[0] in self._only_in_half:
            node.input[0] = _half_name(node.input[0])
        if in_half and _is_typed_by_inputs(node):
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
        """Switch to fp16 all that shares a type with the node's first float input, if its operator allows."""
        schema = defs.get_schema(node.op_type, self._opset)
        inputs = _with_type_variables(node.input, schema.inputs)
        outputs = _with_type_variables(node.output, schema.outputs)
        float_type = next((variable for name, variable in inputs if name in self._floats), None)
        if float_type not in _half_type_variables(schema):
            return
        for index, (name, variable) in enumerate(inputs):
            if name and variable == float_type:
                self._ensure_half(name)
                node.input[index] = _half_name(name)
        for index, (name, variable) in enumerate(outputs):
            if name and variable == float_type:
                node.output[index] = _half_name(name)
                self._in_half.add(name)
                self._only_in_half.add(name)

    def _ensure_half(self, name: str) -> None:
        if name in self._in_half:
            return
        self._in_half.add(name)
        if name in self._constants:
            self._constants[_half_name(name)] = _half_constant(self._constants[name])
        else:
            self._cast(name, _half_name(name), TensorProto.FLOAT16)

    def _ensure_float(self, name: str) -> None:
        if name in self._only_in_half:
            self._only_in_half.remove(name)
            self._cast(_half_name(name), name, TensorProto.FLOAT)

    def _cast(self, source: str, output: str, to: int) -> None:
        self._nodes.append(helper.make_node("Cast", [source], [output], name=f"{output}/cast", to=to))


def _half_name(name: str) -> str:
    return f"{name}/fp16"


def _half_constant(tensor: TensorProto) -> TensorProto:
    values = numpy_helper.to_array(tensor)
    # A huge scalar is a bound or a mask value. A weight that overflows must fail the parity check.
    if values.size == 1:
        values = np.clip(values, -_FP16_MAX, _FP16_MAX)
    with np.errstate(over="ignore"):
        return numpy_helper.from_array(np.asarray(values, np.float16), _half_name(tensor.name))


def _is_typed_by_inputs(node: NodeProto) -> bool:
    """Return whether it is a standard operator whose output types follow from its input types alone."""
    has_subgraph = any(attr.type in (attr.GRAPH, attr.GRAPHS) for attr in node.attribute)
    return node.domain in ("", "ai.onnx") and not has_subgraph and node.op_type != "Cast"


def _with_type_variables(
    names: Sequence[str], parameters: Sequence[defs.OpSchema.FormalParameter]
) -> list[tuple[str, str]]:
    """Pair each name with its type variable in the schema, such as `T`. The last one may be variadic."""
    return [(name, parameters[min(index, len(parameters) - 1)].type_str) for index, name in enumerate(names)]


def _half_type_variables(schema: defs.OpSchema) -> set[str]:
    return {
        constraint.type_param_str
        for constraint in schema.type_constraints
        if "tensor(float16)" in constraint.allowed_type_strs
    }
