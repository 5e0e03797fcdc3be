"""ONNX Runtime's profiler, and the model's own layer names for the nodes that an engine has fused."""

import json
import re
from collections import deque
from pathlib import Path

import onnx

from pipeline.onnx_io.graphs import scopes_of
from pipeline.profiling.records import Detail, Operator, Profile

_LAYERS = re.compile(r"Conv|Gemm|MatMul|FullyConnected")
_ADDED_BY_ENGINES = re.compile(r"(_nchwc|_token_\d+|_quant|_kernel_time|/WithoutBiases)+$")
_WEIGHT_NAME = re.compile(r"(.+)[./](weight|W\b)")
_MAX_NODES_SEARCHED = 12


class LayerNames:
    """Maps an engine's node names to the names of the modules that they came from."""

    def __init__(self, path: Path) -> None:
        graph = onnx.load(path, load_external_data=False).graph
        self._producers = {name: node for node in graph.node for name in (node.name, *node.output)}

    def of(self, engine_name: str, kind: str) -> str:
        name = _ADDED_BY_ENGINES.sub("", engine_name)
        node = self._producers.get(name)
        if node is not None and _LAYERS.search(kind):
            node = self._layer_upstream_of(node)
        return name if node is None else _module_name(node)

    def _layer_upstream_of(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        """Find the convolution or matrix product of a fused layer, which may be named after its last node."""
        queue = deque([node])
        for _ in range(_MAX_NODES_SEARCHED):
            if not queue or _LAYERS.search(queue[0].op_type):
                break
            inputs = queue.popleft().input
            queue.extend(self._producers[name] for name in inputs if name in self._producers)
        return queue[0] if queue else None


def _module_name(node: onnx.NodeProto) -> str:
    """Name a node by its weight, or else by its innermost scope, or else by its own name."""
    if _LAYERS.search(node.op_type) and len(node.input) > 1:
        match = _WEIGHT_NAME.match(node.input[1])
        if match:
            return match[1]
    scopes = scopes_of(node)
    if scopes and scopes[-1]:
        return scopes[-1]
    return str(node.name or node.output[0])


def read(trace: Path, model: Path, detail: Detail) -> Profile:
    """Return the profile of the last runs in a session's trace. The earlier runs were the warm-up."""
    events = json.loads(trace.read_bytes())
    names = LayerNames(model)
    start = [event["ts"] for event in events if event["name"] == "model_run"][-detail.runs]
    kept = [event for event in events if event["ts"] >= start]
    calls = [
        Operator(
            names.of(event["name"], event["args"]["op_name"]),
            event["args"]["op_name"],
            event["dur"] / 1000,
            memory_mb=int(event["args"].get("output_size", 0)) / 1e6,
            shapes=_shapes(event["args"].get("input_type_shape", [])) if detail.shapes else None,
        )
        for event in kept
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time")
    ]
    return Profile.of_calls(calls, detail.runs, json.dumps({"traceEvents": kept}))


def _shapes(inputs: list[dict[str, list[int]]]) -> str:
    shapes = [shape for shape_by_type in inputs for shape in shape_by_type.values() if shape]
    return ", ".join("x".join(map(str, shape)) for shape in shapes)
