"""Cuts a captured program down to its backbone."""

from collections.abc import Iterator
from typing import Any

import torch

from pipeline.models.capture.program import IMAGES, Program

Step = dict[str, Any]

_HEAD_OPS = ("linear", "conv2d", "matmul")
# What may follow a head: views, pooling, and what turns logits into other scores and back.
_OPS_AFTER_HEAD = (
    *("view", "_unsafe_view", "reshape", "flatten", "squeeze", "unsqueeze", "to", "_to_copy", "clone"),
    *("contiguous", "alias", "detach", "adaptive_avg_pool2d", "avg_pool2d", "mean", "dropout"),
    *("softmax", "log_softmax", "log", "clamp", "constant_pad_nd"),
)


def without_head(program: Program) -> Program | None:
    """Return a program that ends at the input of the last layer, or None if it ends in no such layer."""
    value = program.output
    from_images = _values_from_images(program)
    for index, step in reversed(list(enumerate(program.steps))):
        if value not in _outputs(step):
            continue
        op = _op_name(step)
        if op not in (*_HEAD_OPS, *_OPS_AFTER_HEAD):
            return None
        value = step["args"][0].get("value")
        if op in _HEAD_OPS:
            # A weight may be computed, as it is under weight norm or a pruning mask.
            is_layer = value in from_images and step["args"][1].get("value") not in from_images
            return pruned(Program(program.steps[:index], value, program.state)) if is_layer else None
    return None


def _values_from_images(program: Program) -> set[str]:
    values = {IMAGES}
    for step in program.steps:
        if not values.isdisjoint(_references(step, "value")):
            values.update(_outputs(step))
    return values


def pruned(program: Program) -> Program:
    """Return the program without the steps and weights that its output does not need."""
    needed = {program.output}
    steps = []
    for step in reversed(program.steps):
        is_in_place = _op_name(step).endswith("_")  # it may change a needed value through a view
        if is_in_place or not needed.isdisjoint(_outputs(step)):
            needed.update(_references(step, "value"))
            steps.append(step)
    steps.reverse()
    keys = [key for step in steps for key in _references(step, "weight")]
    return Program(steps, program.output, {key: program.state[key] for key in keys})


def with_resampling_folded(program: Program, image_shape: tuple[int, ...]) -> Program:
    """Store the result of resampling a weight, as a transformer's position embedding is for each new size."""
    folded = Program(list(program.steps), program.output, dict(program.state))
    for index, step in enumerate(program.steps):
        if "upsample" not in _op_name(step):
            continue
        inputs = pruned(Program(folded.steps[: index + 1], step["out"], folded.state))
        if IMAGES in _references(inputs.steps, "value") or any(_references(inputs.steps, "batch")):
            continue
        result = inputs.module()(torch.zeros(1, *image_shape))
        weight = folded.add_weight(f"resampled_{index}", result.contiguous())
        folded.steps[index] = {"op": "alias.default", "args": [weight], "kwargs": {}, "out": step["out"]}
    return pruned(folded)


def _op_name(step: Step) -> str:
    return str(step["op"]).partition(".")[0]


def _outputs(step: Step) -> list[str]:
    return [step["out"]] if isinstance(step["out"], str) else list(step["out"])


def _references(argument: Any, kind: str) -> Iterator[Any]:
    """Yield what steps or their arguments refer to, of one kind: value, weight or batch."""
    if isinstance(argument, list):
        for item in argument:
            yield from _references(item, kind)
    elif isinstance(argument, dict) and "op" in argument:
        yield from _references([argument["args"], *argument["kwargs"].values()], kind)
    elif isinstance(argument, dict) and kind in argument:
        yield argument[kind]
