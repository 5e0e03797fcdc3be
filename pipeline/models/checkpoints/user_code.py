"""The only place where the user's code runs: a class that they name, or a file that they trust."""

import importlib
import pickle
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from pipeline.errors import BadInput, near_matches, summarize
from pipeline.models.checkpoints import checkpoint, file_kinds


class _NotInScript(BadInput):
    """A pickle names a class that the script which saved it defined."""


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


def names_in(place: str, wanted: str) -> dict[str, Any]:
    """What a file or a module defines, which must include `wanted`."""
    with _their_fault(f"Cannot import {place}"):
        found = (
            runpy.run_path(place, run_name=Path(place).stem)
            if place.endswith(".py")
            else vars(importlib.import_module(place))
        )
    if wanted not in found:
        raise BadInput(
            f"{place} has no '{wanted}'.{near_matches(wanted, found) or ' Name a class or a function.'}"
        )
    return found


def construct(found: dict[str, Any], name: str, args: dict[str, Any], *, has_weights: bool) -> nn.Module:
    """`name` is a class, a function or a model among those `found`."""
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


def read_trusted(path: Path, script: dict[str, Any] | None = None) -> Any:
    """`script` has the names of the file that was running as `__main__` when this one was saved."""
    kind = file_kinds.kind_of(path)
    with _their_fault(
        f"Cannot open {path}", "Run pipe where the model's classes can be imported, or save its state_dict()."
    ):
        if kind == file_kinds.TORCHSCRIPT:
            return torch.jit.load(path, map_location="cpu")
        if kind == file_kinds.PICKLE:
            return torch.load(path, "cpu", _pickle_for(path, script or {}), weights_only=False)
    return checkpoint.read(path)


def _pickle_for(path: Path, script: dict[str, Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            outer, *inner = name.split(".")
            if module == "__main__" and outer in script:
                return reduce(getattr, inner, script[outer])
            if module == "__main__" and not hasattr(sys.modules[module], outer):
                raise _NotInScript(
                    f"{path} needs {outer} from the script that saved it. Name the file that defines it, as "
                    f"in `pipe load my_net.py:{outer} --weights {path} --trust`."
                )
            return super().find_class(module, name)

    return SimpleNamespace(
        __name__=__name__, Unpickler=Unpickler, load=lambda source, **how: Unpickler(source, **how).load()
    )


@contextmanager
def _their_fault(what: str, remedy: str = "--debug shows where.") -> Iterator[None]:
    try:
        yield
    except _NotInScript:
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(f"{what} ({summarize(error)}). {remedy}") from error
