"""The user's own PyTorch model, as a Program that takes RGB images and gives logits."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from pipeline.errors import BadInput, summarize
from pipeline.images.preprocessing import Preprocess, PreprocessChanges
from pipeline.models import layout
from pipeline.models.capture import from_pt2, probing, tracing
from pipeline.models.capture.program import IMAGES, Program

Captured = tuple[Program, Preprocess, int]
"""With the number of classes."""
_UNSTEADY = "The model's answer for an image changes with its batch, or from run to run."
_ONLY_MOVES = (
    *("view", "_unsafe_view", "reshape", "flatten", "squeeze", "unsqueeze", "select", "slice"),
    *("to", "_to_copy", "clone", "contiguous", "alias", "detach"),
)


def from_module(model: nn.Module, changes: PreprocessChanges) -> Captured:
    """The model is put in eval mode, on the CPU and in fp32."""
    model = (
        model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model
    )
    model = getattr(model, "_orig_mod", model).to("cpu", torch.float32).eval()
    first = next((each for each in model.parameters() if each.ndim == 4), None)
    may_be_grey = _takes(model, 1, changes) if first is None else first.shape[1] == 1
    channels = 1 if may_be_grey and not _takes(model, 3, changes) else 3
    preprocess = probing.preprocess_for(changes, (None, None), channels=channels)
    try:
        scores = _run(model)(_as_taken(preprocess, channels))
    except BadInput:
        raise
    except Exception as error:  # it is the user's code
        raise BadInput(
            f"The model cannot take {preprocess.flags()['size']} ({summarize(error)}). "
            "Give the --size that it was made for."
        ) from error
    _require_scores(scores)
    program = tracing.capture(model, (channels, *preprocess.size))
    if found := _finished([program], scores, preprocess, channels):
        return found
    raise BadInput(f"{_UNSTEADY} Turn off any randomness, and any step that mixes a batch's images.")


def from_archive(path: Path, changes: PreprocessChanges) -> Captured:
    program, shape = from_pt2.read(path)
    if len(shape) != 4 or shape[1] not in (1, 3):
        raise BadInput(f"{path} is no image classifier: its input is {list(shape)}, not [N, 3 or 1, H, W].")
    channels, preprocess = shape[1] or 3, probing.preprocess_for(changes, shape[2:], channels=shape[1] or 3)
    images, batch = _as_taken(preprocess, channels), shape[0]
    try:
        run = _run(program.module())
        scores = probing.in_fixed_batches(run, images, batch)
    except BadInput:
        raise
    except Exception as error:  # it is the file's graph
        raise BadInput(
            f"{path} does not run ({summarize(error)}). Check --size, or export it again."
        ) from error
    _require_scores(scores)
    ways = [program, *([from_pt2.for_any_batch(program, batch)] if batch else [])]
    if found := _finished(ways, scores, preprocess, channels):
        return found
    # One image fills the batch, so the only thing that differs is its company.
    if batch and np.allclose(probing.in_fixed_batches(run, images[:1], batch), scores[:1], 1e-3, 1e-5):
        raise BadInput(
            f"A batch size of {batch} is built into {path}. Export it again with two images or more, as "
            "torch.export.export(model.eval(), (images,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))."
        )
    raise BadInput(f"{_UNSTEADY} Turn off any randomness, and export it after model.eval().")


def _finished(
    ways: list[Program], scores: NDArray[Any], preprocess: Preprocess, channels: int
) -> Captured | None:
    """The first of these that gives the original's answers, one image at a time and all at once."""
    scores, images = scores.reshape(len(scores), -1), probing.images_for(preprocess)
    is_sigmoid = _last_step(ways[0]).get("op", "").startswith("sigmoid")
    probing.require_classes(scores, ends_in_sigmoid=is_sigmoid)
    for way in ways:
        program = _adapted(way, scores, channels, is_sigmoid=is_sigmoid)
        module = program.module()
        layout.to_channels_last(module, torch.device("cpu"))  # as the engine will run it
        try:
            answers = [probing.in_fixed_batches(_run(module), images, size) for size in (None, 1)]
        except (RuntimeError, ValueError, IndexError):
            continue
        if all(probing.gives_the_same(each, scores, ends_in_sigmoid=is_sigmoid) for each in answers):
            return program, preprocess, answers[0].shape[1]
    return None


def _adapted(original: Program, scores: NDArray[Any], channels: int, *, is_sigmoid: bool) -> Program:
    program = Program(copy.deepcopy(original.steps), original.output, dict(original.state))
    last, are_probabilities = _last_step(program), probing.are_probabilities(scores)
    is_softmax = are_probabilities and last.get("op", "").lstrip("_").startswith("softmax")
    if is_softmax or is_sigmoid:
        last |= {"op": "clone.default", "args": last["args"][:1], "kwargs": {}}
    program.add("reshape.default", [{"batch": [1, 0]}, scores.shape[1]])
    if are_probabilities and not (is_softmax or is_sigmoid):
        program.add("clamp.default", probing.SMALLEST_PROBABILITY)
        program.add("log.default")
    if scores.shape[1] == 1:  # a softmax over 0 and z is the sigmoid of z
        program.add("constant_pad_nd.default", [1, 0])
    if channels == 1:
        luma = program.keep("to_grey", torch.from_numpy(probing.LUMA))
        grey = {"op": "conv2d.default", "args": [{"value": IMAGES}, luma], "kwargs": {}, "out": IMAGES}
        program.steps.insert(0, grey)
    return program


def _last_step(program: Program) -> dict[str, Any]:
    """The last that computes, passing over those that only reshape or pick."""
    wanted = program.output
    for step in reversed(program.steps):
        if step["out"] == wanted:
            if step["op"].partition(".")[0] not in _ONLY_MOVES:
                return step  # type: ignore[no-any-return]
            wanted = step["args"][0].get("value")
    return {}


def _require_scores(scores: NDArray[Any]) -> None:
    if not probing.is_scores(scores):
        raise BadInput(
            f"The model is no image classifier: it gives {list(scores.shape[1:])} for an image, "
            "not one score for each class."
        )


def _run(model: nn.Module) -> Callable[[NDArray[Any]], NDArray[Any]]:
    @torch.no_grad()
    def run(images: NDArray[Any]) -> NDArray[Any]:
        scores = tracing.scores_in(model(torch.from_numpy(np.array(images)))).numpy()
        return scores[:, None] if scores.shape == (len(images),) else scores

    return run


def _as_taken(preprocess: Preprocess, channels: int) -> NDArray[Any]:
    images = probing.images_for(preprocess)
    return images if channels == 3 else (images * probing.LUMA).sum(axis=1, keepdims=True)


def _takes(model: nn.Module, channels: int, changes: PreprocessChanges) -> bool:
    try:
        _run(model)(np.zeros((2, channels, *(changes.size or (224, 224))), np.float32))
    except Exception:  # it is the user's code
        return False
    return True
