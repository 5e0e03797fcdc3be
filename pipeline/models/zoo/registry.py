"""Models by name. timm and torchvision take seconds to import, so each is imported only when needed."""

import importlib
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, cast

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from pipeline.bundle.architecture import PATCHVAE, Architecture
from pipeline.errors import BadInput, near_matches, summarize
from pipeline.images.preprocessing import Preprocess
from pipeline.models.zoo import cifar_resnet, patchvae
from pipeline.models.zoo.pretrained import Pretrained

# In the order in which a bare name, such as resnet18, is looked up.
HUBS = ("torchvision", "timm")
_INIT_METHODS = ("normal_", "uniform_", "fill_", "zero_", "erfinv_", "mul_", "add_", "div_", "clamp_")
# Most of these would read a file or the network, which an untrusted bundle must not be able to cause.
_RESERVED_ARGS = {
    "num_classes": "The head is fitted to the data or the checkpoint.",
    "in_chans": "Images always have three channels.",
    **dict.fromkeys(
        ("pretrained", "weights", "checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir"),
        "Use --pretrained.",
    ),
}


class Family(Protocol):
    def describe(self, name: str, classes: int) -> tuple[Architecture, Preprocess]: ...
    def build(self, architecture: Architecture) -> nn.Module: ...
    def size_args(self, name: str, size: tuple[int, int]) -> dict[str, Any]: ...


class Hub(Family, Protocol):
    def names(self) -> list[str]: ...
    def pretrained(self, name: str, args: dict[str, Any]) -> Pretrained: ...


def describe(name: str, classes: int) -> tuple[Architecture, Preprocess]:
    """Return the architecture of this name, and its default preprocessing."""
    name = full_name(name)
    return _family(name).describe(name, classes)


def configure(architecture: Architecture, size: tuple[int, int], args: dict[str, Any]) -> Architecture:
    """Add the user's constructor arguments, and the input size if the constructor needs it."""
    size_args = _family(architecture.name).size_args(architecture.name, size)
    return replace(architecture, args=architecture.args | size_args | args)


def build(architecture: Architecture) -> nn.Module:
    """Build the model with random weights."""
    if architecture.is_graph:
        raise BadInput(
            f"{architecture.name} is stored as a graph of operators, which cannot be built anew. Fine-tune "
            "its bundle with --pretrained, or in Python pass the module to pipe_classifier.train_model."
        )
    reserved = [name for name in architecture.args if name in _RESERVED_ARGS]
    if reserved:
        raise BadInput(f"--model-arg {reserved[0]} is pipe's to set. {_RESERVED_ARGS[reserved[0]]}")
    try:
        return _family(architecture.name).build(architecture)
    except (TypeError, ValueError, AssertionError, LookupError, AttributeError, RuntimeError) as error:
        if not architecture.args:
            raise
        args = ", ".join(f"{name}={value!r}" for name, value in architecture.args.items())
        raise BadInput(
            f"{architecture.name} cannot be made with {args} ({summarize(error)}). "
            "Check --model-arg and --size."
        ) from error


class _SkipInit(TorchFunctionMode):
    """Skips weight initialization, which takes most of a constructor's time, even on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_init_function = name.endswith("_") and getattr(func, "__module__", "") == nn.init.__name__
        if is_init_function or name in _INIT_METHODS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def build_meta(architecture: Architecture) -> nn.Module:
    """Build the model quickly, for its shapes alone: uninitialized, and on the meta device if possible."""
    with suppress(RuntimeError, NotImplementedError, BadInput), torch.device("meta"), _SkipInit():
        return build(architecture)
    with _SkipInit():
        return build(architecture)


def pretrained(name: str, args: dict[str, Any] | None = None) -> Pretrained:
    """Download the published weights, and return the model with its preprocessing and labels."""
    name = full_name(name)
    hub = name.partition("/")[0]
    if hub not in HUBS:
        raise BadInput(f"No weights are published for {name}. Train it from scratch with --arch {name}.")
    if args:  # checked first, so that a wrong argument is not reported as a failed download
        default, _ = describe(name, classes=2)
        build_meta(replace(default, args=default.args | args))
    return _hub(hub).pretrained(name, args or {})


def require_fit(model: nn.Module, architecture: Architecture, preprocess: Preprocess) -> None:
    """Fail now, and not in a later stage, if the model cannot take images of this size."""
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, *preprocess.shape))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise BadInput(
            f"{architecture.name} cannot take {preprocess.flags()['size']} ({summarize(error)}). "
            "Use the size that it was made for."
        ) from error


def names() -> list[str]:
    return [*cifar_resnet.NAMES, PATCHVAE, *(f"{hub}/{name}" for hub in HUBS for name in _hub(hub).names())]


def full_name(name: str) -> str:
    """Add the hub to a name that has none: `resnet18` becomes `torchvision/resnet18`."""
    if name.partition("/")[0] in HUBS or name in patchvae.NAMES or cifar_resnet.depth_of(name):
        return name
    known = [*cifar_resnet.NAMES, *patchvae.NAMES]
    model_name, _, tag = name.partition(".")
    hubs = ("timm",) if tag.islower() else HUBS  # only timm's tags are in lower case, as in resnet18.a1_in1k
    for hub in hubs:
        known += _hub(hub).names()
        if model_name in known:
            return f"{hub}/{name}"
    hint = near_matches(name, dict.fromkeys(known)) or " Use cifar_resnetN, torchvision/NAME or timm/NAME."
    raise BadInput(f"Unknown architecture '{name}'.{hint}")


def _family(name: str) -> Family:
    hub = name.partition("/")[0]
    if hub in HUBS:
        return _hub(hub)
    return patchvae if name in patchvae.NAMES else cifar_resnet


def _hub(name: str) -> Hub:
    return cast(Hub, importlib.import_module(f"pipeline.models.zoo.from_{name}"))
