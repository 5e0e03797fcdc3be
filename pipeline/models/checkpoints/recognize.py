"""Which architecture a checkpoint holds, from its keys and shapes."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline import events
from pipeline.bundle.architecture import Architecture
from pipeline.errors import BadInput
from pipeline.models import heads, state_dicts
from pipeline.models.checkpoints import checkpoint
from pipeline.models.state_dicts import State
from pipeline.models.zoo import registry

Candidate = tuple[str, dict[str, Any]]
"""A name, and the arguments that it implies."""

_LIKELIEST_FAMILIES = 3
_NAMED = 4
_MOST_IN_A_HEAD = 6  # tensors


def recognize(path: Path, content: Any, state: State, args: dict[str, Any]) -> Candidate:
    """torchvision's comes before timm's, whose plain ResNets have the same keys and compute the same."""
    events.begin(f"Finding the architecture of {path}", minor=True)
    for candidates in (_stated(content), _cifar_resnets(state), _torchvision(), _timm(state)):
        found = [(name, implied) for name, implied in candidates if _fits(state, name, implied | args)]
        if len(found) == 1:
            events.note(f"Taking {path} as {found[0][0]}, which its keys and shapes fit.")
            return found[0]
        if found:
            names = ", ".join(name for name, _ in found[:_NAMED]) + " and more" * (len(found) > _NAMED)
            raise BadInput(f"The keys and shapes of {path} fit {names}. Say which it is with --arch.")
    raise BadInput(
        f"{path} fits no CIFAR ResNet, torchvision or timm model. Name the nearest with --arch to see which "
        f"keys differ, or name your own class, as in `pipe load my_net.py:Net --weights {path}`."
    )


def _stated(content: Any) -> Iterator[Candidate]:
    """As the ImageNet example and timm's script save it. Only the second saves `args`."""
    if isinstance(name := content.get("arch"), str) and re.fullmatch(r"[\w.]+", name):
        with suppress(BadInput):
            yield (
                f"timm/{name}" if "args" in content and "version" in content else registry.full_name(name),
                {},
            )


def _cifar_resnets(state: State) -> Iterator[Candidate]:
    blocks = {found[1] for key in state if (found := re.search(r"\blayer1\.(\d+)\.", key))}
    for args in ({}, {"shortcut": "projection"}) if blocks else ():
        yield f"cifar_resnet{6 * len(blocks) + 2}", args


def _torchvision() -> Iterator[Candidate]:
    from pipeline.models.zoo import from_torchvision

    yield from ((f"torchvision/{name}", {}) for name in from_torchvision.names())


def _timm(state: State) -> Iterator[Candidate]:
    """Making all of its models would take minutes, so one of each family shows which families are near."""
    import timm

    ours, families = _patterns(state), [timm.list_models(module=each) for each in timm.list_modules()]

    def likeness(family: list[str]) -> float:
        theirs = _patterns(_keys_of(Architecture(f"timm/{min(family, key=len)}", 2)))
        return len(ours & theirs) / len(ours | theirs)

    tracked = events.track(filter(None, families), "Looking through timm's models", len(families))
    scored = sorted(((likeness(family), family) for family in tracked), reverse=True)[:_LIKELIEST_FAMILIES]
    yield from (
        (f"timm/{name}", {}) for score, family in scored if score > scored[0][0] / 2 for name in family
    )


def _patterns(keys: Iterable[str]) -> set[str]:
    return {re.sub(r"\d+", "", state_dicts.bare(key)) for key in keys}


def _keys_of(architecture: Architecture) -> State:
    with suppress(BadInput):
        return registry.outline(architecture).state_dict()
    return {}


def _fits(state: State, name: str, args: dict[str, Any]) -> bool:
    try:
        usual, _ = registry.describe(name, classes=2)
    except BadInput:
        return False
    architecture = replace(usual, args=usual.args | args)
    state = (
        checkpoint.without_auxiliary_heads(state) if architecture.args.get("aux_logits") is False else state
    )
    expected = _keys_of(architecture)
    state = state_dicts.aligned(state, expected)
    if not expected or not state.keys() <= expected.keys():
        return False
    if sum(tensor.shape != expected[key].shape for key, tensor in state.items()) > _MOST_IN_A_HEAD:
        return False
    return state_dicts.fits(
        state, _keys_of(replace(architecture, classes=heads.count_classes(state, architecture)))
    )
