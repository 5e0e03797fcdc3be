"""Makes a model give its features too, and makes one that says whether each answer is accepted."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pipeline.bundle.threshold import Threshold
from pipeline.convert import onnx_head
from pipeline.images.preprocessing import Floats
from pipeline.onnx_io import graphs
from pipeline.onnx_io.contract import ACCEPTED, BATCH_AXIS, OUTPUT

_SCORES = "with_features/logits"


def features_only(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy whose output is the input of the last layer, or the logits if it ends in no layer."""
    return onnx_head.backbone_of(model, onnx_head.find_head(model))


def append_features(model: onnx.ModelProto, classes: int, scales: Floats) -> None:
    """Widen the output, in place: each image's logits are followed by its features, times `scales`.

    One output is all that an engine's buffers and copies handle.
    """
    graph = model.graph
    graphs.rename(graph, {OUTPUT: _SCORES})
    features = onnx_head.features_chain(graph, onnx_head.find_head(model, _SCORES), _SCORES, "with_features")
    features.then("Mul", scales)
    graph.node.extend(
        [*features.nodes, helper.make_node("Concat", [_SCORES, features.output], [OUTPUT], axis=1)]
    )
    onnx_head.declare_output(model, classes + len(scales))


def add_acceptance(model: onnx.ModelProto, classes: int, threshold: Threshold, temperature: float) -> None:
    """Change a model from `append_features`, in place, to give `logits` and `accepted`.

    The graph does what `Threshold.rejections` does, for a server that runs nothing else.
    """
    graph = model.graph
    scores, features = graph.node.pop().input  # the Concat that joined them

    def constant(name: str, values: object, dtype: type = np.float32) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), f"accept/{name}"))
        return f"accept/{name}"

    def node(op_type: str, inputs: list[str], name: str, **attributes: int) -> str:
        graph.node.append(helper.make_node(op_type, inputs, [f"accept/{name}"], **attributes))  # type: ignore[arg-type]
        return f"accept/{name}"

    columns = constant("columns", [1], np.int64)
    calibrated = node("Div", [scores, constant("temperature", temperature)], "calibrated")
    confidence = node(
        "ReduceMax", [node("Softmax", [calibrated], "probabilities", axis=1), columns], "confidence"
    )
    is_sure = node(
        "GreaterOrEqual", [confidence, constant("min_confidence", threshold.confidence)], "is_sure"
    )

    direction = node("Div", [features, node("ReduceL2", [features, columns], "length")], "direction")
    similarities = node(
        "MatMul", [direction, constant("known", threshold.known.directions.T)], "similarities"
    )
    count = constant("count", [threshold.known.neighbours], np.int64)
    graph.node.append(
        helper.make_node("TopK", [similarities, count], ["accept/highest", "accept/neighbours"])
    )
    nearest = node("ReduceMean", ["accept/highest", columns], "nearest")
    is_familiar = node(
        "GreaterOrEqual", [nearest, constant("min_similarity", threshold.similarity)], "is_familiar"
    )

    graph.node.append(helper.make_node("And", [is_sure, is_familiar], [ACCEPTED]))
    graphs.rename(graph, {scores: OUTPUT})
    onnx_head.declare_output(model, classes)
    graph.output.append(helper.make_tensor_value_info(ACCEPTED, TensorProto.BOOL, [BATCH_AXIS, 1]))
