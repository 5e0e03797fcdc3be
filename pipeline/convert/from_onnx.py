"""Someone else's ONNX classifier, given the input and output that all of pipe's files have."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from pipeline import events
from pipeline.convert import dynamic_batch, simplify
from pipeline.data.labels import Labels
from pipeline.errors import BadInput, near_matches, summarize
from pipeline.images.preprocessing import FLOAT32, Floats, Preprocess, PreprocessChanges
from pipeline.models.capture import probing
from pipeline.onnx_io.contract import BATCH_AXIS, INPUT, OUTPUT
from pipeline.onnx_io.graphs import Chain, attribute, rename
from pipeline.onnx_io.ort_session import open_session

_TYPES: dict[int, Any] = {
    TensorProto.FLOAT: np.float32,
    TensorProto.FLOAT16: np.float16,
    TensorProto.DOUBLE: np.float64,
    TensorProto.UINT8: np.uint8,
}
_RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_PICKS = ("Gather", "Slice")
_ROUNDS = ("Cast", "QuantizeLinear", "DequantizeLinear")
_USUAL_STEP = 1 / 255
_MOST_FIXED_BATCH = 4096


class Adopted(NamedTuple):
    model: onnx.ModelProto
    preprocess: Preprocess
    classes: int
    labels: Labels | None
    is_described: bool
    """Whether the file said how its images are prepared, as pipe's own do."""


class _Ending(NamedTuple):
    kind: str
    """Softmax or Sigmoid."""
    node: onnx.NodeProto
    after: list[onnx.NodeProto]
    step: float
    """To which its probabilities are rounded, or 0."""


@dataclass(frozen=True)
class _Input:
    name: str
    element: int
    batch: int | None
    channels: int
    size: tuple[int | None, ...]
    layout: str
    """NCHW, NHWC, or NHW for grey pictures."""

    def given(self, images: Floats) -> NDArray[Any]:
        """What it takes in place of these, worked out apart from the graph that is to do the same."""
        if self.channels == 1:
            images = (images * probing.LUMA).sum(axis=1, keepdims=True)
        arranged = {"NCHW": images, "NHWC": images.transpose(0, 2, 3, 1), "NHW": images[:, 0]}[self.layout]
        return np.ascontiguousarray(
            arranged.round() if self.element == TensorProto.UINT8 else arranged, _TYPES[self.element]
        )


def adopt(path: Path, changes: PreprocessChanges, output: str | None = None) -> Adopted:
    original = _read(path)
    taken, notes = _input_of(original, path), {each.key: each.value for each in original.metadata_props}
    described = _described_in(notes)
    if described and notes.get("input_type", FLOAT32) != FLOAT32:
        described = replace(described, mean=(0.0,) * 3, std=(1.0,) * 3, pixel_range=255, channel_order="rgb")
    preprocess = probing.preprocess_for(
        PreprocessChanges(**vars(changes.apply(described))) if described else changes,
        taken.size,
        channels=taken.channels,
        is_plain=taken.layout != "NCHW",
        takes_bytes=taken.element == TensorProto.UINT8,
    )
    images = probing.images_for(preprocess)
    if taken.channels == 1:  # so that rounding the grey to a byte changes nothing
        images = images[:, :1].repeat(3, axis=1)
    name, scores = _scores(original, path, taken, taken.given(images), output)
    _warn_if_narrow(original, path)

    ending = _ending_of(original.graph, name, scores)
    is_sigmoid, step = (ending.kind == "Sigmoid", ending.step) if ending else (False, 0)
    probing.require_classes(scores, ends_in_sigmoid=is_sigmoid)
    with_contract = _with_contract(original, taken, preprocess, name, scores)

    def is_true(model: onnx.ModelProto) -> bool:
        with suppress(Exception):  # ONNX Runtime's exceptions share no base class
            session = open_session(model.SerializeToString())
            answers = (
                probing.in_fixed_batches(lambda x: session.run(None, {INPUT: x})[0], images, size)
                for size in (None, 1)
            )
            return all(
                probing.gives_the_same(each, scores, ends_in_sigmoid=is_sigmoid, step=step)
                for each in answers
            )
        return False

    model = next(filter(is_true, dynamic_batch.attempts(with_contract, taken.batch)), None)
    if model is None:
        raise BadInput(
            f"The answer of {path} for an image changes with its batch, or from run to run. "
            "Export it in eval mode."
        )
    if dynamic_batch.is_looped(model):
        events.warn(
            f"The batch size is built into {path}, so it runs an image at a time. "
            "For speed, export it with a dynamic batch."
        )
    classes = max(scores.shape[1], 2)
    return Adopted(
        simplify.with_plain_padding(model), preprocess, classes, _labels_in(notes, classes), bool(described)
    )


def _read(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.node:
            raise ValueError("it has no graph")
    except Exception as error:  # protobuf's and onnx's exceptions share no base class
        raise BadInput(
            f"{path} is damaged, is cut short, or is not ONNX ({summarize(error)}). Fetch it again."
        ) from error
    try:
        onnx.load_external_data_for_model(model, str(path.parent))  # which refuses a path outside that folder
        model.SerializeToString()
    except Exception as error:
        raise BadInput(
            f"Cannot read the weights of {path} ({summarize(error)}). Keep their files beside it; in all "
            "they must be under 2 GB."
        ) from error
    weights = {each.name for each in model.graph.initializer}  # old files list these as inputs too
    inputs = [each for each in model.graph.input if each.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 8)
    return model


def _input_of(model: onnx.ModelProto, path: Path) -> _Input:
    def refuse(cause: str) -> BadInput:
        return BadInput(
            f"{path} is no image classifier: {cause}. "
            "pipe takes models from one batch of images to class scores."
        )

    if len(model.graph.input) != 1:
        raise refuse(f"it has {len(model.graph.input)} inputs")
    name, tensor = model.graph.input[0].name, model.graph.input[0].type.tensor_type
    shape = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
    if tensor.elem_type not in _TYPES or len(shape) not in (3, 4) or (shape[0] or 1) > _MOST_FIXED_BATCH:
        raise refuse(f"its input is {helper.printable_value_info(model.graph.input[0])}")
    if len(shape) == 3:
        return _Input(name, tensor.elem_type, shape[0], 1, tuple(shape[1:]), "NHW")
    if shape[1] in (1, 3) or (shape[1] is None and shape[3] not in (1, 3)):
        return _Input(name, tensor.elem_type, shape[0], shape[1] or 3, tuple(shape[2:]), "NCHW")
    if shape[3] in (1, 3):
        return _Input(name, tensor.elem_type, shape[0], shape[3] or 3, tuple(shape[1:3]), "NHWC")
    raise refuse(f"its input {shape} has neither one channel nor three")


def _scores(
    model: onnx.ModelProto, path: Path, taken: _Input, images: NDArray[Any], named: str | None
) -> tuple[str, NDArray[Any]]:
    """Which output has the class scores, and what they are for these images."""
    names = [each.name for each in model.graph.output]
    if named is not None and named not in names:
        choices = near_matches(named, names) or f" It has {', '.join(names)}."
        raise BadInput(f"{path} has no output '{named}'.{choices}")
    try:
        session, count = open_session(model.SerializeToString()), taken.batch or len(images)
        first = dict(
            zip(
                names,
                session.run(None, {taken.name: np.resize(images, (count, *images.shape[1:]))}),
                strict=True,
            )
        )
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        raise BadInput(
            f"ONNX Runtime cannot run {path} ({summarize(error)}). Check --size, or export it again."
        ) from error
    arrays = {
        name: _as_rows(each, count)
        for name, each in first.items()
        if isinstance(each, np.ndarray) and named in (None, name)
    }
    rows = [name for name, each in arrays.items() if probing.is_scores(each, count)]
    finds_boxes = any(each.ndim == 3 and each.shape[2] == 4 and each.shape[1] > 1 for each in arrays.values())
    if not rows or finds_boxes:
        shapes = " and ".join(str(list(each.shape[1:])) for each in arrays.values()) or "no tensor"
        raise BadInput(
            f"{path} is no image classifier: it gives {shapes} for an image, not one score for each class."
        )
    if (
        len({int(arrays[name][0].argmax()) for name in rows}) > 1
        or len({arrays[name].size for name in rows}) > 1
    ):
        raise BadInput(
            f"{path} has several outputs that could be class scores: {', '.join(rows)}. "
            "Choose with --onnx-output."
        )
    scores = probing.in_fixed_batches(
        lambda x: _as_rows(session.run(rows[:1], {taken.name: x})[0], len(x)), images, taken.batch
    )
    return rows[0], scores.reshape(len(images), -1)


def _as_rows(output: NDArray[Any], images: int) -> NDArray[Any]:
    return output[:, None] if output.shape == (images,) else np.atleast_2d(output)


def _ending_of(graph: onnx.GraphProto, tensor: str, scores: NDArray[Any]) -> _Ending | None:
    """The softmax or sigmoid that gives it, past the nodes that only reshape, pick or round."""
    makers = {name: node for node in graph.node for name in node.output}
    after: list[onnx.NodeProto] = []
    while (node := makers.get(tensor)) and node.op_type in (*_RESHAPES, *_PICKS, *_ROUNDS):
        after.insert(0, node)
        tensor = node.input[0]
    if node is None or (kind := node.op_type.removeprefix("QLinear")) not in ("Softmax", "Sigmoid"):
        return None
    constants = {each.name: each for each in graph.initializer}
    constants |= {
        each.output[0]: attribute(each, "value") for each in graph.node if each.op_type == "Constant"
    }
    scales = [constants.get(each.input[1]) for each in after if each.op_type == "DequantizeLinear"]
    step = sum(float(numpy_helper.to_array(each).max()) if each else _USUAL_STEP for each in scales)
    # Rounded probabilities need not sum to 1, and those of a thousand classes may all be 0.
    is_whole = probing.are_probabilities(scores) or (
        step and all(each.op_type not in _PICKS for each in after)
    )
    return _Ending(kind, node, after, step) if kind == "Sigmoid" or is_whole else None


def _without(ending: _Ending) -> list[onnx.NodeProto]:
    """Nodes that give the logits, arranged as the probabilities were."""
    first = ("DequantizeLinear", 3) if ending.node.op_type.startswith("QLinear") else ("Identity", 1)
    nodes = [helper.make_node(first[0], ending.node.input[: first[1]], ["undone/0"], "undone/0")]
    for node in (each for each in ending.after if each.op_type not in _ROUNDS):
        name = f"undone/{len(nodes)}"
        nodes.append(helper.make_node(node.op_type, [nodes[-1].output[0], *node.input[1:]], [name], name))
        nodes[-1].attribute.extend(node.attribute)
    return nodes


def _with_contract(
    original: onnx.ModelProto, taken: _Input, preprocess: Preprocess, output: str, scores: NDArray[Any]
) -> onnx.ModelProto:
    """Its batch size is still as it was."""
    model = simplify.at_current_opset(original)
    graph, renamed = model.graph, {INPUT: f"{INPUT}/original", OUTPUT: f"{OUTPUT}/original"}
    rename(graph, renamed)
    source, output = renamed.get(taken.name, taken.name), renamed.get(output, output)

    head = Chain(graph, INPUT, "input")
    if taken.channels == 1:
        head.then("Conv", probing.LUMA)
    if taken.layout == "NHWC":
        head.then("Transpose", perm=[0, 2, 3, 1])
    elif taken.layout == "NHW":
        head.then("Reshape", np.array([-1, *preprocess.size]))
    if taken.element != TensorProto.FLOAT and not simplify.is_only_cast(graph, source):
        if taken.element == TensorProto.UINT8:
            head.then("Add", np.array(0.5, np.float32))  # a cast rounds down
        head.then("Cast", to=taken.element)
    head.end_as(source)

    undone = _without(ending) if (ending := _ending_of(graph, output, scores)) else []
    tail = Chain(graph, undone[-1].output[0] if undone else output, "output")
    tail.then("Cast", to=TensorProto.FLOAT)
    tail.then("Reshape", np.array([-1, scores.shape[1]]))
    if probing.are_probabilities(scores) and not undone:
        tail.then("Max", np.array(probing.SMALLEST_PROBABILITY, np.float32))
        tail.then("Log")
    if scores.shape[1] == 1:  # a softmax over 0 and z is the sigmoid of z
        tail.then("Mul", np.array([0, 1], np.float32))
    tail.end_as(OUTPUT)

    nodes = [*head.nodes, *graph.node, *undone, *tail.nodes]
    ends = ((INPUT, preprocess.shape), (OUTPUT, [max(scores.shape[1], 2)]))
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [BATCH_AXIS, *shape])] for name, shape in ends
    )
    graph.CopyFrom(helper.make_graph(nodes, graph.name or "model", inputs, outputs, graph.initializer))
    del model.metadata_props[:]
    return model


def _warn_if_narrow(model: onnx.ModelProto, path: Path) -> None:
    is_int8 = any(
        "Quantize" in node.op_type or node.op_type.startswith("QLinear") for node in model.graph.node
    )
    if is_int8 or any(
        each.data_type == TensorProto.FLOAT16 and len(each.dims) > 1 for each in model.graph.initializer
    ):
        events.warn(
            f"{path} is in {'int8' if is_int8 else 'fp16'} already, and the rows called fp32 run it as it "
            "is. To learn what that cost, load the fp32 model."
        )


def _described_in(notes: dict[str, str]) -> Preprocess | None:
    with suppress(BadInput, ValueError, KeyError, TypeError):
        return Preprocess.from_json(json.loads(notes["preprocess"]))
    return None


def _labels_in(notes: dict[str, str], classes: int) -> Labels | None:
    with suppress(BadInput, ValueError, KeyError, TypeError):
        labels = Labels.from_json(json.loads(notes["labels"]), json.loads(notes.get("synsets", "null")))
        return labels if labels and len(labels.names) == classes else None
    return None
