"""Recognizes a checkpoint's architecture from its keys and shapes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pipeline import events
from pipeline.bundle.architecture import Architecture
from pipeline.errors import BadInput
from pipeline.models import heads, state_dicts
from pipeline.models.checkpoints.key_matching import match_keys
from pipeline.models.state_dicts import State
from pipeline.models.zoo import registry

_MAX_TIMM_FAMILIES = 3
_MAX_NAMES_SHOWN = 4
_MAX_HEAD_TENSORS = 6


class ArchitectureGuess(NamedTuple):
    name: str
    args: dict[str, Any]
    """The constructor arguments that the guess implies."""


def recognize(path: Path, content: Any, state: State, args: dict[str, Any]) -> ArchitectureGuess:
    """Return the one architecture that fits.

    torchvision is tried before timm, whose plain ResNets have the same keys and compute the same.
    """
    events.begin(f"Finding the architecture of {path}", minor=True)
    for guesses in (
        _named_in_file(content),
        _cifar_resnets(state),
        _torchvision_models(),
        _timm_models(state),
    ):
        matches = [guess for guess in guesses if _fits(state, guess.name, guess.args | args)]
        if len(matches) == 1:
            events.note(f"Taking {path} as {matches[0].name}, which its keys and shapes fit.")
            return matches[0]
        if matches:
            names = ", ".join(match.name for match in matches[:_MAX_NAMES_SHOWN])
            if len(matches) > _MAX_NAMES_SHOWN:
                names += " and more"
            raise BadInput(f"The keys and shapes of {path} fit {names}. Say which it is with --arch.")
    raise BadInput(
        f"{path} fits no CIFAR ResNet, torchvision or timm model. Name the nearest with --arch to see which "
        f"keys differ, or name your own class, as in `pipe load my_net.py:Net --weights {path}`."
    )


def without_unused_heads(state: State, architecture: Architecture) -> State:
    """Drop the weights of auxiliary heads, if the architecture is built without them."""
    if architecture.args.get("aux_logits") is not False:
        return state
    from pipeline.models.zoo.from_torchvision import AUXILIARY_HEADS

    return {
        key: tensor
        for key, tensor in state.items()
        if not state_dicts.strip_wrappers(key).startswith(AUXILIARY_HEADS)
    }


def _named_in_file(content: Any) -> Iterator[ArchitectureGuess]:
    """Yield the `arch` that PyTorch's ImageNet example and timm's training script save."""
    name = content.get("arch")
    if not (isinstance(name, str) and re.fullmatch(r"[\w.]+", name)):
        return
    is_from_timm = "args" in content and "version" in content
    try:
        full_name = f"timm/{name}" if is_from_timm else registry.full_name(name)
    except BadInput:
        return
    yield ArchitectureGuess(full_name, {})


def _cifar_resnets(state: State) -> Iterator[ArchitectureGuess]:
    matches = [re.search(r"\blayer1\.(\d+)\.", key) for key in state]
    blocks_per_stage = len({match[1] for match in matches if match})
    if blocks_per_stage:
        name = f"cifar_resnet{6 * blocks_per_stage + 2}"
        yield ArchitectureGuess(name, {})
        yield ArchitectureGuess(name, {"shortcut": "projection"})


def _torchvision_models() -> Iterator[ArchitectureGuess]:
    from pipeline.models.zoo import from_torchvision

    for name in from_torchvision.names():
        yield ArchitectureGuess(f"torchvision/{name}", {})


def _timm_models(state: State) -> Iterator[ArchitectureGuess]:
    """Yield the models of the most similar families. Building all of timm's models would take minutes."""
    import timm

    patterns = _key_patterns(state)
    families = [timm.list_models(module=module) for module in timm.list_modules()]
    scored = []
    for family in events.track(filter(None, families), "Looking through timm's models", len(families)):
        representative = Architecture(f"timm/{min(family, key=len)}", classes=2)
        family_patterns = _key_patterns(_expected_state(representative))
        similarity = len(patterns & family_patterns) / len(patterns | family_patterns)
        scored.append((similarity, family))
    scored.sort(reverse=True)
    best_similarity = scored[0][0]
    for similarity, family in scored[:_MAX_TIMM_FAMILIES]:
        if similarity > best_similarity / 2:
            yield from (ArchitectureGuess(f"timm/{name}", {}) for name in family)


def _key_patterns(keys: Iterable[str]) -> set[str]:
    """Return the keys without their numbers, which differ with a model's depth."""
    return {re.sub(r"\d+", "", state_dicts.strip_wrappers(key)) for key in keys}


def _expected_state(architecture: Architecture) -> State:
    """Return the architecture's state dict, for its shapes alone. It is empty if that cannot be built."""
    try:
        return registry.build_meta(architecture).state_dict()
    except BadInput:
        return {}


def _fits(state: State, name: str, args: dict[str, Any]) -> bool:
    try:
        default, _ = registry.describe(name, classes=2)
    except BadInput:
        return False
    architecture = replace(default, args=default.args | args)
    expected = _expected_state(architecture)
    state = match_keys(without_unused_heads(state, architecture), expected).state
    if not expected or not state.keys() <= expected.keys():
        return False
    if sum(tensor.shape != expected[key].shape for key, tensor in state.items()) > _MAX_HEAD_TENSORS:
        return False
    architecture = replace(architecture, classes=heads.count_classes(state, architecture))
    return not state_dicts.mismatched_keys(state, state_dicts.without_counters(_expected_state(architecture)))
