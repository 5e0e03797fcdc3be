"""ONNX Runtime's profiler, and the names that a person knows for the nodes that an engine has fused."""

import json
import re
from collections import deque
from pathlib import Path

import onnx

from pipeline.onnx_io.graphs import scopes_of
from pipeline.profiling.records import Detail, Operator, Profile

_LAYERS = re.compile(r"Conv|Gemm|MatMul|FullyConnected")
_ADDED_BY_ENGINES = re.compile(r"(_nchwc|_token_\d+|_quant|_kernel_time|/WithoutBiases)+$")
_FARTHEST = 12


class Names:
    def __init__(self, path: Path) -> None:
        graph = onnx.load(path, load_external_data=False).graph
        self._makers = {name: node for node in graph.node for name in (node.name, *node.output)}

    def of(self, engines_name: str, kind: str) -> str:
        """A fused layer may bear the name of its last node, so its own is sought from there backwards."""
        name = _ADDED_BY_ENGINES.sub("", engines_name)
        waiting = deque([self._makers[name]] if name in self._makers else [])
        for _ in range(_FARTHEST if _LAYERS.search(kind) else 0):
            if waiting and not _LAYERS.search(waiting[0].op_type):
                waiting.extend(self._makers[each] for each in waiting.popleft().input if each in self._makers)
        return self._module_of(waiting[0]) if waiting else name

    def _module_of(self, node: onnx.NodeProto) -> str:
        weight = node.input[1] if _LAYERS.search(node.op_type) and len(node.input) > 1 else ""
        by_weight = found[1] if (found := re.match(r"(.+)[./](weight|W\b)", weight)) else None
        return by_weight or next(filter(None, scopes_of(node)[-1:]), node.name or node.output[0])


def read(trace: Path, model: Path, detail: Detail) -> Profile:
    """Of the last runs in a session's trace. Those before them warmed it up."""
    events, names = json.loads(trace.read_bytes()), Names(model)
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
    return ", ".join("x".join(map(str, shape)) for each in inputs for shape in each.values() if shape)
