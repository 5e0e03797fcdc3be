"""The only place where the user's code runs: a class that they name, or a file that they trust."""

import importlib
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.errors import BadInput, near_matches, summarise
from pipeline.models import checkpoint, file_kinds


@contextmanager
def importable(*folders: Path) -> Iterator[None]:
    """As if the user's script had been started there. A model may import more as it runs."""
    before = sys.path.copy(), sys.argv
    sys.path[:0] = [str(folder.resolve()) for folder in (*folders, Path.cwd())]
    sys.argv = sys.argv[:1]  # a script that parses its arguments on import would choke on pipe's
    try:
        yield
    finally:
        sys.path[:], sys.argv = before


def construct(place: str, name: str, args: dict[str, Any], *, has_weights: bool) -> nn.Module:
    """`place` is a file or a module, and `name` a class or function in it, or a model."""
    with _their_fault(f"Cannot import {place}"):
        found = (
            runpy.run_path(place, run_name=Path(place).stem)
            if place.endswith(".py")
            else vars(importlib.import_module(place))
        )
    if name not in found:
        raise BadInput(
            f"{place} has no '{name}'.{near_matches(name, found) or ' Name a class or a function.'}"
        )
    if isinstance(found[name], nn.Module):
        if not has_weights:
            raise BadInput(
                f"{name} may hold random weights. Add --weights FILE, or name a function that loads them."
            )
        model: nn.Module = found[name]
        return model
    with _their_fault(f"{name} could not be made", "Give its arguments as --model-arg NAME=VALUE."):
        models = [found[name](**args) for _ in range(1 if has_weights else 2)]
    if not isinstance(model := models[0], nn.Module):
        raise BadInput(
            f"{name} gives a {type(model).__name__}, not a torch.nn.Module. Name the model's class."
        )
    again = models[-1].state_dict()
    for key in (
        key
        for key, tensor in model.state_dict().items()
        if not has_weights and not torch.equal(tensor, again[key])
    ):
        raise BadInput(f"{name} is made with random weights, such as {key}. Add --weights FILE.")
    return model


def read_trusted(path: Path) -> Any:
    kind = file_kinds.kind_of(path)
    with _their_fault(
        f"Cannot open {path}", "Run pipe where the model's classes can be imported, or save its state_dict()."
    ):
        if kind == file_kinds.TORCHSCRIPT:
            return torch.jit.load(path, map_location="cpu")
        if kind == file_kinds.PICKLE:
            return torch.load(path, map_location="cpu", weights_only=False)
    return checkpoint.read(path)


@contextmanager
def _their_fault(what: str, remedy: str = "--debug shows where.") -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise BadInput(f"{what} ({summarise(error)}). {remedy}") from error
