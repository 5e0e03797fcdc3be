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


class _MissingMainClass(BadInput):
    """A pickle needs a class that was defined in the script that saved it."""


@contextmanager
def importable(*folders: Path) -> Iterator[None]:
    """Put these folders and the current one on `sys.path`. A model may import more as it runs."""
    original_path = sys.path.copy()
    original_argv = sys.argv
    sys.path[:0] = [str(folder.resolve()) for folder in (*folders, Path.cwd())]
    sys.argv = sys.argv[:1]  # a script that parses its arguments on import would reject pipe's
    try:
        yield
    finally:
        sys.path[:] = original_path
        sys.argv = original_argv


def import_namespace(source: str, required_name: str) -> dict[str, Any]:
    """Import a `.py` file or a module, and return its globals."""
    with _as_bad_input(f"Cannot import {source}"):
        if source.endswith(".py"):
            namespace = runpy.run_path(source, run_name=Path(source).stem)
        else:
            namespace = vars(importlib.import_module(source))
    if required_name not in namespace:
        hint = near_matches(required_name, namespace) or " Name a class or a function."
        raise BadInput(f"{source} has no '{required_name}'.{hint}")
    return namespace


def construct(namespace: dict[str, Any], name: str, args: dict[str, Any], *, has_weights: bool) -> nn.Module:
    """Return the model that `name` is, or that calling it makes.

    Unless a checkpoint will be loaded into it, it is made twice, to detect random weights.
    """
    definition = namespace[name]
    if isinstance(definition, nn.Module):
        if not has_weights:
            raise BadInput(
                f"{name} may hold random weights. Add --weights FILE, or name a function that loads them."
            )
        return definition

    def instantiate() -> nn.Module:
        with _as_bad_input(f"{name} could not be made", "Give its arguments as --model-arg NAME=VALUE."):
            model = definition(**args)
        if not isinstance(model, nn.Module):
            raise BadInput(
                f"{name} returns a {type(model).__name__}, not a torch.nn.Module. Name the model's class."
            )
        return model

    model = instantiate()
    if not has_weights:
        second_state = instantiate().state_dict()
        for key, tensor in model.state_dict().items():
            if not torch.equal(tensor, second_state[key]):
                raise BadInput(f"{name} is made with random weights, such as {key}. Add --weights FILE.")
    return model


def read_trusted(path: Path, script: dict[str, Any] | None = None) -> Any:
    """Open a file with no restrictions. `script` holds the globals of the `__main__` that saved it."""
    kind = file_kinds.kind_of(path)
    with _as_bad_input(
        f"Cannot open {path}", "Run pipe where the model's classes can be imported, or save its state_dict()."
    ):
        if kind == file_kinds.TORCHSCRIPT:
            return torch.jit.load(path, map_location="cpu")
        if kind == file_kinds.PICKLE:
            pickle_module = _pickle_module(path, script or {})
            return torch.load(path, map_location="cpu", pickle_module=pickle_module, weights_only=False)
    return checkpoint.read(path)


def _pickle_module(path: Path, script: dict[str, Any]) -> Any:
    """Return a stand-in for `pickle` that looks up the classes of `__main__` in `script`."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            outer, *inner = name.split(".")
            if module == "__main__" and outer in script:
                return reduce(getattr, inner, script[outer])
            if module == "__main__" and not hasattr(sys.modules[module], outer):
                raise _MissingMainClass(
                    f"{path} needs {outer} from the script that saved it. Name the file that defines it, as "
                    f"in `pipe load my_net.py:{outer} --weights {path} --trust`."
                )
            return super().find_class(module, name)

    return SimpleNamespace(
        __name__=__name__,
        Unpickler=Unpickler,
        load=lambda source, **options: Unpickler(source, **options).load(),
    )


@contextmanager
def _as_bad_input(problem: str, remedy: str = "--debug shows where.") -> Iterator[None]:
    """Report any failure of the user's code as BadInput."""
    try:
        yield
    except _MissingMainClass:
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(f"{problem} ({summarize(error)}). {remedy}") from error
