"""Reads what `torch.save` wrote, and runs no code from it."""

import pickle
import tarfile
from collections import OrderedDict
from contextlib import suppress
from types import SimpleNamespace
from typing import IO, Any, ClassVar

import torch

# No training script saves these, so a file that names one is refused whole.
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
_SINISTER_BUILTINS = ("eval", "exec", "compile", "open", "__import__")
_TENSOR_MAKERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")


class HoldsCode(pickle.UnpicklingError):
    pass


class Inert(dict[Any, Any]):
    """Stands in for an object of any other class, such as a config or a scheduler. It keeps its fields."""

    origin: ClassVar[str] = ""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.update(state if isinstance(state, dict) else {})

    def __call__(self, *_: object) -> "Inert":
        return Inert()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def extend(self, _: object) -> None:
        pass

    append = add = extend


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_builtin = module in ("builtins", "__builtin__")
        if module.partition(".")[0] in _BLOCKED_MODULES or (is_builtin and name in _SINISTER_BUILTINS):
            raise HoldsCode(f"{module}.{name}")
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        # Each through a function of its own, since a pickle may set attributes on what it is given.
        if module == "torch._utils" and name in _TENSOR_MAKERS:
            return lambda *arguments: getattr(torch._utils, name)(*arguments)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return type("Inert", (Inert,), {"origin": f"{module}.{name}"})


def load(file: IO[bytes]) -> Any:
    """torch's own safe reader comes first. It refuses the configs that most training scripts save."""
    with suppress(pickle.UnpicklingError):
        return torch.load(file, map_location="cpu", weights_only=True)
    file.seek(0)
    if tarfile.is_tarfile(file):  # torch would unpack this oldest of its formats
        raise pickle.UnpicklingError("it is a tar archive")
    file.seek(0)
    reader = SimpleNamespace(
        __name__=__name__, Unpickler=_Unpickler, load=lambda source, **how: _Unpickler(source, **how).load()
    )
    return torch.load(file, map_location="cpu", weights_only=False, pickle_module=reader, encoding="latin1")


def is_module(value: object) -> bool:
    """Whether it was, or is, a whole nn.Module."""
    return isinstance(value, torch.nn.Module) or (isinstance(value, Inert) and "_modules" in value)
