"""Reads what `torch.save` wrote, and runs no code from it."""

import pickle
import tarfile
from collections import OrderedDict
from contextlib import suppress
from types import SimpleNamespace
from typing import IO, Any, ClassVar

import torch

# No training script saves these, so a file that names one is rejected outright.
_BLOCKED_MODULES = (
    "os",
    "posix",
    "nt",
    "subprocess",
    "sys",
    "shutil",
    "socket",
    "runpy",
    "importlib",
    "pty",
)
_BLOCKED_BUILTINS = ("eval", "exec", "compile", "open", "__import__")
_TENSOR_REBUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")


class UnsafePickle(pickle.UnpicklingError):
    """The file refers to a blocked module or builtin, which the message names."""


class Placeholder(dict[Any, Any]):
    """Stands in for an object of any other class, such as a config or a scheduler. It keeps its fields."""

    origin: ClassVar[str] = ""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.update(state if isinstance(state, dict) else {})

    def __call__(self, *_: object) -> "Placeholder":
        return Placeholder()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def extend(self, _: object) -> None:
        pass

    append = add = extend


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_builtin = module in ("builtins", "__builtin__")
        if module.partition(".")[0] in _BLOCKED_MODULES or (is_builtin and name in _BLOCKED_BUILTINS):
            raise UnsafePickle(f"{module}.{name}")
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        # A pickle can set attributes on whatever is returned, so torch's functions are wrapped.
        if module == "torch._utils" and name in _TENSOR_REBUILDERS:
            return lambda *arguments: getattr(torch._utils, name)(*arguments)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return type("Placeholder", (Placeholder,), {"origin": f"{module}.{name}"})


def load(file: IO[bytes]) -> Any:
    """Try `weights_only=True` first. It rejects the configs that most training scripts save, so fall back."""
    with suppress(pickle.UnpicklingError):
        return torch.load(file, map_location="cpu", weights_only=True)
    file.seek(0)
    if tarfile.is_tarfile(file):  # torch's oldest format, which it would extract to disk
        raise pickle.UnpicklingError("it is a tar archive")
    file.seek(0)
    pickle_module = SimpleNamespace(
        __name__=__name__,
        Unpickler=_RestrictedUnpickler,
        load=lambda source, **options: _RestrictedUnpickler(source, **options).load(),
    )
    return torch.load(
        file, map_location="cpu", weights_only=False, pickle_module=pickle_module, encoding="latin1"
    )


def is_module(value: object) -> bool:
    """Return whether the value is an nn.Module, or the placeholder of one."""
    return isinstance(value, torch.nn.Module) or (isinstance(value, Placeholder) and "_modules" in value)
