"""An fp32 ONNX graph in fp16. Its input, its output and its normalisation layers stay in fp32.

The converters of ONNX Runtime and onnxconverter-common give graphs that fail the checker.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, defs, helper, numpy_helper

from pipeline.errors import BadInput, Unavailable, near_matches
from pipeline.onnx_io.graphs import modules_of, names_read_by

_NORMALISATIONS = (
    *("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization"),
    *("BatchNormalization", "LpNormalization", "LRN", "ReduceL2", "ReduceSumSquare", "Pow"),
)
# What carries a variance or a norm onward, in a normalisation that is spelt out.
_STATISTICS = ("ReduceMean", "ReduceSum", "Add", "Sqrt", "Reciprocal", "Max", "Clip", "Expand")
_SQUARES = ("Pow", "ReduceL2", "ReduceSumSquare")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SHAPE_ONLY = ("Shape", "Size")
_LARGEST = float(np.finfo(np.float16).max)


def to_half(model: onnx.ModelProto, keep_float: Sequence[str] = ()) -> onnx.ModelProto:
    """The modules in `keep_float` stay in fp32, and so do their results up to the next layer."""
    model = onnx.shape_inference.infer_shapes(model)
    graph, rewriter = model.graph, _Rewriter(model)
    kept = _nodes_named(list(graph.node), keep_float)
    from_pixels, statistics, wide = {graph.input[0].name}, set[str](), set[str]()
    for node in graph.node:
        inputs = set(names_read_by(node))
        # Arithmetic on constants and shapes is folded away, and must stay exact until then.
        is_live = node.op_type not in _SHAPE_ONLY and not inputs.isdisjoint(from_pixels)
        from_pixels.update(node.output if is_live else ())
        is_square = node.op_type in _SQUARES or (node.op_type == "Mul" and len(inputs) == 1)
        takes_statistics = not inputs.isdisjoint(statistics)
        if is_square or (
            takes_statistics and node.op_type in _STATISTICS and inputs & from_pixels <= statistics
        ):
            statistics.update(node.output)
        is_wide = node.output[0] in kept or (node.op_type not in _LAYERS and not inputs.isdisjoint(wide))
        wide.update(node.output if is_wide and is_live else ())
        is_normalising = is_square or takes_statistics or node.op_type in _NORMALISATIONS
        rewriter.add(node, in_half=is_live and not (is_wide or is_normalising))
    half = rewriter.finished()
    if not keep_float and not any(each.data_type == TensorProto.FLOAT16 for each in half.graph.initializer):
        raise Unavailable("This graph has no weights that can be put in fp16. Use --precision fp32.")
    return half


def _nodes_named(nodes: list[NodeProto], names: Sequence[str]) -> set[str]:
    """The first outputs of the nodes in these modules."""
    modules = {node.output[0]: modules_of(node) for node in nodes}
    known = sorted({name for each in modules.values() for name in each})
    for name in (name for name in names if name not in known):
        raise BadInput(
            f"The model has no module '{name}' to keep in float.{near_matches(name, known)} "
            "`pipe summary` lists its layers."
        )
    return {output for output, each in modules.items() if each.intersection(names)}


class _Rewriter:
    """A tensor keeps its name in fp32, and has another in fp16. Either is made when it is first read."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, graph = model, model.graph
        self._opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self._constants = {each.name: each for each in graph.initializer}
        infos = (*graph.input, *graph.value_info, *graph.output)
        self._floats = {each.name for each in infos if each.type.tensor_type.elem_type == TensorProto.FLOAT}
        self._floats |= {each.name for each in graph.initializer if each.data_type == TensorProto.FLOAT}
        self._halves: set[str] = set()
        self._only_half: set[str] = set()
        self._nodes: list[NodeProto] = []

    def add(self, node: NodeProto, *, in_half: bool) -> None:
        if node.op_type in _SHAPE_ONLY and node.input[0] in self._only_half:
            node.input[0] = _half(node.input[0])
        schema = defs.get_schema(node.op_type, self._opset) if in_half and self._is_plain(node) else None
        variables = _half_variables(schema, node, self._floats) if schema else set()
        if schema and variables:
            for place, (name, variable) in enumerate(_typed(node.input, schema.inputs)):
                node.input[place] = self._as_half(name) if name and variable in variables else name
            for place, (name, variable) in enumerate(_typed(node.output, schema.outputs)):
                if name and variable in variables:
                    node.output[place] = _half(name)
                    self._halves.add(name)
                    self._only_half.add(name)
        for name in names_read_by(node):
            self._restore(name)
        self._nodes.append(node)

    def finished(self) -> onnx.ModelProto:
        graph = self._model.graph
        self._restore(graph.output[0].name)
        read = {name for node in self._nodes for name in names_read_by(node)}
        constants = [tensor for name, tensor in self._constants.items() if name in read]
        graph.CopyFrom(helper.make_graph(self._nodes, graph.name, graph.input, graph.output, constants))
        return self._model

    def _is_plain(self, node: NodeProto) -> bool:
        """Whether its results are typed by its inputs alone."""
        typed_within = any(each.type in (each.GRAPH, each.GRAPHS) for each in node.attribute)
        return node.domain in ("", "ai.onnx") and not typed_within and node.op_type != "Cast"

    def _as_half(self, name: str) -> str:
        if name not in self._halves:
            self._halves.add(name)
            if name in self._constants:
                values = numpy_helper.to_array(self._constants[name])
                # A lone huge number is a bound or a mask. A weight that overflows must fail the check.
                values = np.clip(values, -_LARGEST, _LARGEST) if values.size == 1 else values
                with np.errstate(over="ignore"):
                    self._constants[_half(name)] = numpy_helper.from_array(
                        np.asarray(values, np.float16), _half(name)
                    )
            else:
                self._cast(name, _half(name), TensorProto.FLOAT16)
        return _half(name)

    def _restore(self, name: str) -> None:
        if name in self._only_half:
            self._only_half.remove(name)
            self._cast(_half(name), name, TensorProto.FLOAT)

    def _cast(self, source: str, result: str, to: int) -> None:
        self._nodes.append(helper.make_node("Cast", [source], [result], name=f"{result}/cast", to=to))


def _half(name: str) -> str:
    return f"{name}/fp16"


def _typed(
    names: Sequence[str], formals: Sequence[defs.OpSchema.FormalParameter]
) -> Iterator[tuple[str, str]]:
    """Each name with its type variable. The last formal parameter may stand for many."""
    return ((name, formals[min(place, len(formals) - 1)].type_str) for place, name in enumerate(list(names)))


def _half_variables(schema: defs.OpSchema, node: NodeProto, floats: set[str]) -> set[str]:
    """The type variable of the node's first float input, if the operator allows fp16 for it."""
    allowed = {
        each.type_param_str for each in schema.type_constraints if "tensor(float16)" in each.allowed_type_strs
    }
    first = [variable for name, variable in _typed(node.input, schema.inputs) if name in floats][:1]
    return allowed.intersection(first)
