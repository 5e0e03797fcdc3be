"""PyTorch's profiler, with each operator put down to the layer that called it, forward or backward."""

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

_LAYER, _PHASE = "layer ", "phase "
_BACKWARD = "autograd::engine::evaluate_function: "
_OPERATOR = re.compile(r"\w+::|triton_|graph_\d|cpp_fused")
_PLUMBING = re.compile(
    r"torch/(nn/modules/module|autograd|profiler|utils|fx)|pipeline/profiling|<built-in|nn\.Module|contextlib"
)
_DEEPEST = 4


def phase(name: str) -> AbstractContextManager[object]:
    return record_function(_PHASE + name)


def with_named_layers(
    model: nn.Module, mark: Callable[[str], AbstractContextManager[object]] = record_function
) -> Callable[..., Any]:
    """The model, running each of its layers inside a range that bears its name."""
    if isinstance(model, fx.GraphModule):
        return _Marking(model, mark).run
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


class _Marking(fx.Interpreter):
    """A captured model has no modules, so a layer is known by its weights."""

    def __init__(self, model: fx.GraphModule, mark: Callable[[str], AbstractContextManager[object]]) -> None:
        super().__init__(model)
        self._mark = mark

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        owners = (
            str(each.target).rpartition(".")[0] for each in node.all_input_nodes if each.op == "get_attr"
        )
        with self._mark(_LAYER + next(filter(None, owners), node.name)):
            return super().run_node(node)


def record(work: Callable[[], int], detail: Detail, *, on_gpu: bool) -> Profile:
    """`work` returns how many runs it made. On a GPU, the times and the memory are the GPU's."""
    with torch.profiler.profile(
        activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu],
        profile_memory=True,
        record_shapes=detail.shapes,
        with_stack=detail.stacks,
        experimental_config=torch.profiler._ExperimentalConfig(verbose=detail.stacks),  # type: ignore[attr-defined]
    ) as profiler:
        runs = work()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := f"{folder}/trace.json")
        trace = Path(path).read_text(encoding="utf-8", errors="replace")
    on_host = [event for event in profiler.events() if event.device_type.name == "CPU"]
    return Profile.of_calls(_calls(on_host, detail, on_gpu=on_gpu), runs, trace)


def _calls(events: list[Any], detail: Detail, *, on_gpu: bool) -> Iterator[Operator]:
    layers: dict[int, str] = {}  # of forward operators, by the number that their backward ones share
    to_pipe_error: Counter[int] = Counter()
    for event in sorted(events, key=lambda event: event.time_range.start):
        above = list(_ancestors(event))
        around = next((each for each in above if each.name.startswith((_LAYER, _PHASE))), None)
        place = around.name.removeprefix(_LAYER) if around else ""
        place = f"({place.removeprefix(_PHASE)})" if place.startswith(_PHASE) else place
        is_backward = any(each.name.startswith(_BACKWARD) for each in (event, *above))
        if not is_backward and event.sequence_nr >= 0:
            layers[event.sequence_nr] = place  # the last to have a number is the one that used it up
        is_outermost = _OPERATOR.match(event.name) and not any(_OPERATOR.match(each.name) for each in above)
        if is_outermost or event.name.startswith((_LAYER, _PHASE)):
            to_pipe_error[id(around)] += event.cpu_time_total
        if is_outermost:
            yield Operator(
                layers.get(event.sequence_nr, place) if is_backward else place,
                event.name.removeprefix(_BACKWARD).removeprefix("aten::"),
                (event.device_time_total if on_gpu else event.cpu_time_total) / 1000,
                memory_mb=max(event.device_memory_usage if on_gpu else event.cpu_memory_usage, 0) / 1e6,
                shapes=_shapes(event) if detail.shapes else None,
                stack=tuple(line for line in event.stack if not _PLUMBING.search(line))[:_DEEPEST]
                if detail.stacks
                else None,
            )
    # A layer can also be slow in Python, and a feed in waiting.
    for event in (each for each in events if not on_gpu and each.name.startswith((_LAYER, f"{_PHASE}data"))):
        name, kind = (
            (event.name.removeprefix(_LAYER), "Python")
            if event.name.startswith(_LAYER)
            else ("(data)", "waiting")
        )
        yield Operator(name, kind, max(event.cpu_time_total - to_pipe_error[id(event)], 0) / 1000)


def _ancestors(event: Any) -> Iterator[Any]:
    while event := event.cpu_parent:
        yield event


def _shapes(event: Any) -> str:
    shapes: list[Any] = event.input_shapes or next((each.input_shapes for each in event.cpu_children), [])
    return ", ".join("x".join(map(str, shape)) for shape in shapes if shape and isinstance(shape[0], int))
