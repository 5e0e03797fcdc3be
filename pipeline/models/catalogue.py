"""Models by name. timm and torchvision take seconds to import, so each waits until a name needs it."""

import importlib
from typing import Protocol, cast

import torch
from torch import nn

from pipeline.errors import BadInput, near_matches, summarise
from pipeline.models import cifar_resnet
from pipeline.models.architecture import Architecture
from pipeline.models.pretrained import Pretrained
from pipeline.preprocess import Preprocess

# In the order in which a bare name, such as resnet18, is looked up.
HUBS = ("torchvision", "timm")


class Family(Protocol):
    def describe(self, name: str, classes: int) -> tuple[Architecture, Preprocess]: ...
    def build(self, architecture: Architecture) -> nn.Module: ...


class Hub(Family, Protocol):
    def names(self) -> list[str]: ...
    def pretrained(self, name: str) -> Pretrained: ...


def describe(name: str, classes: int) -> tuple[Architecture, Preprocess]:
    """The architecture of this name, and the preprocessing that is usual for it."""
    name = _full_name(name)
    return _family(name).describe(name, classes)


def build(architecture: Architecture) -> nn.Module:
    """The model with fresh random weights."""
    return _family(architecture.name).build(architecture)


def pretrained(name: str) -> Pretrained:
    loaded = _hub(name.partition("/")[0]).pretrained(name)
    if loaded.architecture.classes < 2:
        raise BadInput(f"{name} has no classifier head. Choose weights that were trained on classes.")
    return loaded


def require_fit(model: nn.Module, architecture: Architecture, preprocess: Preprocess) -> None:
    """Fail now, and not in a later stage, if the model cannot take images of this size."""
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, *preprocess.shape))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise BadInput(
            f"{architecture.name} cannot take {preprocess.flags()['size']} ({summarise(error)}). "
            "Use the size that it was made for."
        ) from error


def _full_name(name: str) -> str:
    if name.partition("/")[0] in HUBS or cifar_resnet.depth_of(name):
        return name
    known = list(cifar_resnet.NAMES)
    # Only timm tags a name in lower case, as in resnet18.a1_in1k.
    for hub in ("timm",) if name.partition(".")[2].islower() else HUBS:
        known += _hub(hub).names()
        if name.partition(".")[0] in known:
            return f"{hub}/{name}"
    hint = near_matches(name, dict.fromkeys(known)) or " Use cifar_resnetN, torchvision/NAME or timm/NAME."
    raise BadInput(f"Unknown architecture '{name}'.{hint}")


def _family(name: str) -> Family:
    hub = name.partition("/")[0]
    return _hub(hub) if hub in HUBS else cifar_resnet


def _hub(name: str) -> Hub:
    return cast(Hub, importlib.import_module(f"pipeline.models.from_{name}"))
