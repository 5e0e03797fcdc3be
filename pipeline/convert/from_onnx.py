"""Imports an ONNX classifier from another tool, and gives it the input and output of pipe's own files."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from pipeline import events
from pipeline.convert import dynamic_batch, simplify
from pipeline.convert.final_activation import FinalActivation, find_final_activation
from pipeline.data.labels import Labels
from pipeline.errors import BadInput, near_matches, summarize
from pipeline.images.preprocessing import FLOAT32, Floats, Preprocess, PreprocessChanges
from pipeline.models.capture import probing
from pipeline.onnx_io.contract import BATCH_AXIS, INPUT, OUTPUT
from pipeline.onnx_io.graphs import Chain, rename
from pipeline.onnx_io.ort_session import open_session

_NUMPY_TYPES: dict[int, Any] = {
    TensorProto.FLOAT: np.float32,
    TensorProto.FLOAT16: np.float16,
    TensorProto.DOUBLE: np.float64,
    TensorProto.UINT8: np.uint8,
}
_MAX_FIXED_BATCH = 4096


class ImportedOnnx(NamedTuple):
    model: onnx.ModelProto
    preprocess: Preprocess
    classes: int
    labels: Labels | None
    has_preprocess: bool
    """Whether the file records its preprocessing, as pipe's own files do."""


@dataclass(frozen=True)
class _InputSpec:
    """The input of the original file. A dynamic axis is None."""

    name: str
    elem_type: int
    batch: int | None
    channels: int
    size: tuple[int | None, ...]
    layout: str
    """NCHW, NHWC, or NHW for grayscale."""

    def convert(self, images: Floats) -> NDArray[Any]:
        """Convert NCHW RGB floats to this input. It is the reference for what `_input_adapter` builds."""
        if self.channels == 1:
            images = probing.to_grayscale(images)
        if self.layout == "NHWC":
            images = images.transpose(0, 2, 3, 1)
        elif self.layout == "NHW":
            images = images[:, 0]
        if self.elem_type == TensorProto.UINT8:
            images = images.round()
        return np.ascontiguousarray(images, _NUMPY_TYPES[self.elem_type])


def import_onnx(path: Path, changes: PreprocessChanges, output: str | None = None) -> ImportedOnnx:
    """Read an ONNX classifier, adapt it to pipe's input and output, and check it against the original."""
    original = _read(path)
    spec = _input_spec(original, path)
    metadata = {entry.key: entry.value for entry in original.metadata_props}
    recorded = _recorded_preprocess(metadata)
    preprocess = probing.preprocess_for(
        PreprocessChanges(**vars(changes.apply(recorded))) if recorded else changes,
        spec.size,
        channels=spec.channels,
        keras_layout=spec.layout != "NCHW",
        takes_bytes=spec.elem_type == TensorProto.UINT8,
    )
    images = probing.images_for(preprocess)
    if spec.channels == 1:  # so that rounding the grayscale value to uint8 changes nothing
        images = images[:, :1].repeat(3, axis=1)
    output, scores = _run_original(original, path, spec, spec.convert(images), output)
    _warn_if_reduced_precision(original, path)

    activation = find_final_activation(original.graph, output, scores)
    probing.require_classes(scores, ends_in_sigmoid=activation is not None and activation.is_sigmoid)
    adapted = _adapt(original, spec, preprocess, output, scores)
    candidates = dynamic_batch.candidates(adapted, spec.batch)
    model = next((model for model in candidates if _matches(model, images, scores, activation)), None)
    if model is None:
        raise BadInput(
            f"The output of {path} for an image depends on the rest of its batch, or changes between runs. "
            "Export it in eval mode."
        )
    if dynamic_batch.is_looped(model):
        events.warn(
            f"The batch size is built into {path}, so it runs an image at a time. "
            "For speed, export it with a dynamic batch."
        )
    simplify.make_padding_explicit(model)
    classes = max(scores.shape[1], 2)
    labels = _recorded_labels(metadata, classes)
    return ImportedOnnx(model, preprocess, classes, labels, has_preprocess=recorded is not None)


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
        onnx.load_external_data_for_model(model, str(path.parent))  # it refuses a path outside that folder
        model.SerializeToString()
    except Exception as error:
        raise BadInput(
            f"Cannot read the weights of {path} ({summarize(error)}). Its external data files must be in "
            "the same folder, and under 2 GB in total."
        ) from error
    weights = {tensor.name for tensor in model.graph.initializer}  # old files list these as inputs too
    inputs = [info for info in model.graph.input if info.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 8)
    return model


def _input_spec(model: onnx.ModelProto, path: Path) -> _InputSpec:
    def not_a_classifier(cause: str) -> BadInput:
        return BadInput(
            f"{path} is not an image classifier: {cause}. "
            "pipe needs a model that takes one batch of images and returns class scores."
        )

    if len(model.graph.input) != 1:
        raise not_a_classifier(f"it has {len(model.graph.input)} inputs")
    info = model.graph.input[0]
    elem_type = info.type.tensor_type.elem_type
    shape = [dim.dim_value if dim.dim_value > 0 else None for dim in info.type.tensor_type.shape.dim]
    if elem_type not in _NUMPY_TYPES or len(shape) not in (3, 4) or (shape[0] or 1) > _MAX_FIXED_BATCH:
        raise not_a_classifier(f"its input is {helper.printable_value_info(info)}")
    batch = shape[0]
    if len(shape) == 3:
        return _InputSpec(info.name, elem_type, batch, channels=1, size=tuple(shape[1:]), layout="NHW")
    if shape[1] in (1, 3) or (shape[1] is None and shape[3] not in (1, 3)):
        return _InputSpec(info.name, elem_type, batch, shape[1] or 3, size=tuple(shape[2:]), layout="NCHW")
    if shape[3] in (1, 3):
        return _InputSpec(info.name, elem_type, batch, shape[3] or 3, size=tuple(shape[1:3]), layout="NHWC")
    raise not_a_classifier(f"its input {shape} has neither one channel nor three")


def _run_original(
    model: onnx.ModelProto, path: Path, spec: _InputSpec, images: NDArray[Any], requested_output: str | None
) -> tuple[str, NDArray[Any]]:
    """Return the name of the output that holds the class scores, and the scores for these images."""
    names = [info.name for info in model.graph.output]
    if requested_output is not None and requested_output not in names:
        hint = near_matches(requested_output, names) or f" It has {', '.join(names)}."
        raise BadInput(f"{path} has no output '{requested_output}'.{hint}")
    batch_size = spec.batch or len(images)
    try:
        session = open_session(model.SerializeToString())
        values = session.run(None, {spec.name: np.resize(images, (batch_size, *images.shape[1:]))})
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        raise BadInput(
            f"ONNX Runtime cannot run {path} ({summarize(error)}). Check --size, or export it again."
        ) from error
    outputs = {
        name: _as_rows(value, batch_size)
        for name, value in zip(names, values, strict=True)
        if isinstance(value, np.ndarray) and requested_output in (None, name)
    }
    output = _choose_output(outputs, batch_size, path)

    def run(batch: NDArray[Any]) -> NDArray[Any]:
        return _as_rows(session.run([output], {spec.name: batch})[0], len(batch))

    scores = probing.run_in_batches(run, images, spec.batch)
    return output, scores.reshape(len(images), -1)


def _choose_output(outputs: dict[str, NDArray[Any]], batch_size: int, path: Path) -> str:
    """Return the output that holds class scores. If several could, they must agree on the top class."""
    candidates = {name: value for name, value in outputs.items() if probing.is_scores(value, batch_size)}
    has_boxes = any(
        value.ndim == 3 and value.shape[2] == 4 and value.shape[1] > 1 for value in outputs.values()
    )
    if not candidates or has_boxes:
        shapes = " and ".join(str(list(value.shape[1:])) for value in outputs.values()) or "no tensor"
        raise BadInput(
            f"{path} is not an image classifier: it returns {shapes} for an image, "
            "not one score for each class."
        )
    top_classes = {int(value[0].argmax()) for value in candidates.values()}
    sizes = {value.size for value in candidates.values()}
    if len(top_classes) > 1 or len(sizes) > 1:
        raise BadInput(
            f"{path} has several outputs that could be class scores: {', '.join(candidates)}. "
            "Choose with --onnx-output."
        )
    return next(iter(candidates))


def _as_rows(output: NDArray[Any], batch_size: int) -> NDArray[Any]:
    return output[:, None] if output.shape == (batch_size,) else np.atleast_2d(output)


def _matches(
    model: onnx.ModelProto, images: Floats, scores: NDArray[Any], activation: FinalActivation | None
) -> bool:
    """Return whether the model reproduces the original's scores, for a whole batch and for single images."""
    is_sigmoid = activation is not None and activation.is_sigmoid
    step = activation.quantization_step if activation else 0
    try:
        session = open_session(model.SerializeToString())
        for batch_size in (None, 1):
            logits = probing.run_in_batches(lambda x: session.run(None, {INPUT: x})[0], images, batch_size)
            if not probing.logits_match(logits, scores, ends_in_sigmoid=is_sigmoid, quantization_step=step):
                return False
    except Exception:  # ONNX Runtime's exceptions share no base class
        return False
    return True


def _adapt(
    original: onnx.ModelProto, spec: _InputSpec, preprocess: Preprocess, output: str, scores: NDArray[Any]
) -> onnx.ModelProto:
    """Return a copy with pipe's input and output. Its batch size may still be fixed inside."""
    model = simplify.upgrade_opset(original)
    graph = model.graph
    renamed = {INPUT: f"{INPUT}/original", OUTPUT: f"{OUTPUT}/original"}
    rename(graph, renamed)
    head = _input_adapter(graph, renamed.get(spec.name, spec.name), spec, preprocess)
    tail = _output_adapter(graph, renamed.get(output, output), scores)
    classes = max(scores.shape[1], 2)
    adapted = helper.make_graph(
        [*head, *graph.node, *tail],
        graph.name or "model",
        inputs=[helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, [BATCH_AXIS, *preprocess.shape])],
        outputs=[helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, [BATCH_AXIS, classes])],
        initializer=graph.initializer,
    )
    graph.CopyFrom(adapted)
    del model.metadata_props[:]
    return model


def _input_adapter(
    graph: onnx.GraphProto, original_input: str, spec: _InputSpec, preprocess: Preprocess
) -> list[onnx.NodeProto]:
    """Return the nodes that turn pipe's input into the original's."""
    chain = Chain(graph, INPUT, "input")
    if spec.channels == 1:
        chain.then("Conv", probing.LUMA)
    if spec.layout == "NHWC":
        chain.then("Transpose", perm=[0, 2, 3, 1])
    elif spec.layout == "NHW":
        chain.then("Reshape", np.array([-1, *preprocess.size]))
    if spec.elem_type != TensorProto.FLOAT and not simplify.is_cast_before_use(graph, original_input):
        if spec.elem_type == TensorProto.UINT8:
            chain.then("Add", np.array(0.5, np.float32))  # a cast rounds down
        chain.then("Cast", to=spec.elem_type)
    chain.end_as(original_input)
    return chain.nodes


def _output_adapter(
    graph: onnx.GraphProto, original_output: str, scores: NDArray[Any]
) -> list[onnx.NodeProto]:
    """Return the nodes that turn the original's output into float32 logits."""
    activation = find_final_activation(graph, original_output, scores)
    bypass = activation.bypass() if activation else []
    chain = Chain(graph, bypass[-1].output[0] if bypass else original_output, "output")
    chain.then("Cast", to=TensorProto.FLOAT)
    chain.then("Reshape", np.array([-1, scores.shape[1]]))
    if probing.are_probabilities(scores) and not activation:
        chain.then("Max", np.array(probing.MIN_PROBABILITY, np.float32))
        chain.then("Log")
    if scores.shape[1] == 1:  # a softmax over 0 and z is the sigmoid of z
        chain.then("Mul", np.array([0, 1], np.float32))
    chain.end_as(OUTPUT)
    return [*bypass, *chain.nodes]


def _warn_if_reduced_precision(model: onnx.ModelProto, path: Path) -> None:
    graph = model.graph
    if any("Quantize" in node.op_type or node.op_type.startswith("QLinear") for node in graph.node):
        precision = "int8"
    elif any(
        tensor.data_type == TensorProto.FLOAT16 and len(tensor.dims) > 1 for tensor in graph.initializer
    ):
        precision = "fp16"
    else:
        return
    events.warn(
        f"{path} is already in {precision}, so the rows labelled fp32 run in {precision} too. "
        "To measure the accuracy that this cost, load the fp32 model."
    )


def _recorded_preprocess(metadata: dict[str, str]) -> Preprocess | None:
    try:
        preprocess = Preprocess.from_json(json.loads(metadata["preprocess"]))
    except (BadInput, ValueError, KeyError, TypeError):
        return None
    if metadata.get("input_type", FLOAT32) == FLOAT32:
        return preprocess
    # A file with uint8 input normalizes inside its graph.
    return replace(preprocess, mean=(0.0,) * 3, std=(1.0,) * 3, pixel_range=255, channel_order="rgb")


def _recorded_labels(metadata: dict[str, str], classes: int) -> Labels | None:
    with suppress(BadInput, ValueError, KeyError, TypeError):
        labels = Labels.from_json(json.loads(metadata["labels"]), json.loads(metadata.get("synsets", "null")))
        if labels and len(labels.names) == classes:
            return labels
    return None
