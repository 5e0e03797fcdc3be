"""PyTorch's profiler, with each operator attributed to the layer that called it, forward or backward."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.profiler import ProfilerActivity, record_function

from pipeline.profiling.records import Detail, Operator, Profile

_LAYER = "layer "
_PHASE = "phase "
_BACKWARD = "autograd::engine::evaluate_function: "
_OPERATOR = re.compile(r"\w+::|triton_|graph_\d|cpp_fused")
_FRAMEWORK_FRAMES = re.compile(
    r"torch/(nn/modules/module|autograd|profiler|utils|fx)|pipeline/profiling|<built-in|nn\.Module|contextlib"
)
_MAX_STACK_DEPTH = 4


def phase(name: str) -> AbstractContextManager[object]:
    return record_function(_PHASE + name)


def with_named_layers(
    model: nn.Module, mark: Callable[[str], AbstractContextManager[object]] = record_function
) -> Callable[..., Any]:
    """Return the model, instrumented to run each layer inside a profiler range with the layer's name."""
    if isinstance(model, fx.GraphModule):
        return _MarkingInterpreter(model, mark).run
    open_ranges: list[AbstractContextManager[object]] = []

    def enter(name: str) -> None:
        open_ranges.append(mark(_LAYER + name))
        open_ranges[-1].__enter__()

    def leave(*_: object) -> None:
        open_ranges.pop().__exit__(None, None, None)

    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: enter(name or "(model)"))  # type: ignore[misc]
        module.register_forward_hook(leave)
    return model


class _MarkingInterpreter(fx.Interpreter):
    """A captured model has no modules, so a layer is named after its weights."""

    def __init__(self, model: fx.GraphModule, mark: Callable[[str], AbstractContextManager[object]]) -> None:
        super().__init__(model)
        self._mark = mark

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        weights = [source for source in node.all_input_nodes if source.op == "get_attr"]
        owners = [str(weight.target).rpartition(".")[0] for weight in weights]
        with self._mark(_LAYER + next(filter(None, owners), node.name)):
            return super().run_node(node)


def record(work: Callable[[], int], detail: Detail, *, on_gpu: bool) -> Profile:
    """Profile `work`, which returns its number of runs. On a GPU, the times and the memory are the GPU's."""
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with torch.profiler.profile(
        activities=activities,
        profile_memory=True,
        record_shapes=detail.shapes,
        with_stack=detail.stacks,
        experimental_config=torch.profiler._ExperimentalConfig(verbose=detail.stacks),  # type: ignore[attr-defined]
    ) as profiler:
        runs = work()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        trace = path.read_text(encoding="utf-8", errors="replace")
    on_host = [event for event in profiler.events() if event.device_type.name == "CPU"]
    return Profile.of_calls(_calls(on_host, detail, on_gpu=on_gpu), runs, trace)


def _calls(events: list[Any], detail: Detail, *, on_gpu: bool) -> Iterator[Operator]:
    """Yield every call of an outermost operator and, on a CPU, the time that no operator accounts for."""
    forward_layers: dict[int, str] = {}  # by sequence number, which a backward operator shares
    accounted_us: Counter[int] = Counter()  # by the id of the enclosing layer or phase
    for event in sorted(events, key=lambda event: event.time_range.start):
        ancestors = list(_ancestors(event))
        enclosing = next((ancestor for ancestor in ancestors if _is_range(ancestor)), None)
        layer = "" if enclosing is None else _range_label(enclosing)
        if any(caller.name.startswith(_BACKWARD) for caller in (event, *ancestors)):
            layer = forward_layers.get(event.sequence_nr, layer)
        elif event.sequence_nr >= 0:
            forward_layers[event.sequence_nr] = layer  # of those with one number, the last has the gradient
        is_outermost = _is_operator(event) and not any(map(_is_operator, ancestors))
        if is_outermost or _is_range(event):
            accounted_us[id(enclosing)] += event.cpu_time_total
        if is_outermost:
            yield _operator(event, layer, detail, on_gpu=on_gpu)
    if on_gpu:
        return
    for event in events:
        own_ms = max(event.cpu_time_total - accounted_us[id(event)], 0) / 1000
        if event.name.startswith(_LAYER):
            yield Operator(_range_label(event), "Python", own_ms)
        elif event.name.startswith(f"{_PHASE}data"):
            yield Operator("(data)", "waiting", own_ms)


def _operator(event: Any, layer: str, detail: Detail, *, on_gpu: bool) -> Operator:
    microseconds = event.device_time_total if on_gpu else event.cpu_time_total
    allocated = event.device_memory_usage if on_gpu else event.cpu_memory_usage
    return Operator(
        layer,
        kind=event.name.removeprefix(_BACKWARD).removeprefix("aten::"),
        ms=microseconds / 1000,
        memory_mb=max(allocated, 0) / 1e6,
        shapes=_shapes(event) if detail.shapes else None,
        stack=_user_frames(event) if detail.stacks else None,
    )


def _is_operator(event: Any) -> bool:
    return _OPERATOR.match(event.name) is not None


def _is_range(event: Any) -> bool:
    return bool(event.name.startswith((_LAYER, _PHASE)))


def _range_label(event: Any) -> str:
    """Return a layer's name, or a phase's name in parentheses."""
    name: str = event.name
    return f"({name.removeprefix(_PHASE)})" if name.startswith(_PHASE) else name.removeprefix(_LAYER)


def _ancestors(event: Any) -> Iterator[Any]:
    while event := event.cpu_parent:
        yield event


def _user_frames(event: Any) -> tuple[str, ...]:
    return tuple(frame for frame in event.stack if not _FRAMEWORK_FRAMES.search(frame))[:_MAX_STACK_DEPTH]


def _shapes(event: Any) -> str:
    shapes: list[Any] = event.input_shapes
    if not shapes and event.cpu_children:
        shapes = event.cpu_children[0].input_shapes
    return ", ".join("x".join(map(str, shape)) for shape in shapes if shape and isinstance(shape[0], int))
