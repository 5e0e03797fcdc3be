"""Divides a model into blocks, such as a ResNet's stem and four stages, so that the first can be frozen."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby

from torch import nn

from pipeline.errors import BadInput
from pipeline.models.graph_classifier import ProgramClassifier

# torchvision's and timm's names for modules that only hold a sequence of blocks.
_CONTAINERS = ("features", "blocks", "stages", "layers", "encoder", "trunk_output", "classifier", "head")


def block_numbers(model: nn.Module, head: Collection[str]) -> dict[str, int]:
    """Return the block number, from 1, of each parameter outside the head."""
    block_of: dict[str, int] = {}
    block = 0
    for layer in _layers(model):
        parameters = {name: parameter for name, parameter in layer if name not in head}
        if not parameters:
            continue
        is_norm = all(parameter.ndim <= 1 for parameter in parameters.values())
        if block == 0 or not is_norm:  # a norm joins the block before it
            block += 1
        block_of |= dict.fromkeys(parameters, block)
    # What is left, such as a class token or a position embedding, belongs to the first block.
    return {name: block_of.get(name, 1) for name, _ in model.named_parameters() if name not in head}


def freeze(model: nn.Module, head: Collection[str], count: int | None) -> None:
    """Freeze the first `count` blocks, or with None all but the head."""
    blocks = block_numbers(model, head)
    block_count = max(blocks.values(), default=0)
    if count and count > block_count:
        raise BadInput(
            f"--freeze {count} is too many: the model has {block_count} blocks. `pipe summary` lists them."
        )
    for name, parameter in model.named_parameters():
        if name in blocks and (count is None or blocks[name] <= count):
            parameter.requires_grad_(False)


def set_training(model: nn.Module, *, freeze_bn: bool) -> None:
    """Enter training mode, except for the batch norms of frozen blocks, or with `freeze_bn` all of them."""
    model.train()
    is_frozen = False
    for module in model.modules():
        parameters = list(module.parameters(recurse=False))
        if parameters:  # a norm with no parameters is frozen if the layer before it is
            is_frozen = not any(parameter.requires_grad for parameter in parameters)
        if (is_frozen or freeze_bn) and hasattr(module, "running_mean"):
            module.eval()


def _layers(model: nn.Module) -> Iterator[Iterable[tuple[str, nn.Parameter]]]:
    """Yield the named parameters of each top-level layer in turn."""
    if isinstance(model, ProgramClassifier):
        for _, layer in groupby(model.parameters_in_order(), key=lambda named: _layer_in_graph(named[0])):
            yield layer
    else:
        for prefix, module in _top_level_modules(model, ""):
            yield module.named_parameters(prefix.removesuffix("."))


def _layer_in_graph(key: str) -> str:
    """A graph has no modules, only its weights' names. A layer is a name up to its first number."""
    numbered = re.match(r".*?\.\d+\.", key)
    return numbered[0] if numbered else key.rpartition(".")[0]


def _top_level_modules(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the children with their key prefixes, descending into those that are only containers."""
    for name, child in module.named_children():
        if name in _CONTAINERS and list(child.children()):
            yield from _top_level_modules(child, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}.", child
