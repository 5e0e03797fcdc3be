"""A model as a row of blocks, such as a ResNet's stem and four stages, and freezing the first of them."""

from collections.abc import Collection, Iterator

from torch import nn

from pipeline.errors import BadInput

# Mere lists of blocks, by the names that torchvision and timm give them.
_CONTAINERS = ("features", "blocks", "stages", "layers", "encoder", "trunk_output", "classifier", "head")


def numbers(model: nn.Module, head: Collection[str]) -> dict[str, int]:
    """The block of each parameter outside the head, counted from 1."""
    found: dict[str, int] = {}
    count = 0
    for prefix, unit in _units(model, ""):
        own = {prefix + name: p for name, p in unit.named_parameters() if prefix + name not in head}
        if own and (not count or any(p.ndim > 1 for p in own.values())):  # a norm joins the block before it
            count += 1
        found |= dict.fromkeys(own, count)
    # What is left, such as a class token or a position embedding, comes before the first block.
    return {name: found.get(name, 1) for name, _ in model.named_parameters() if name not in head}


def freeze(model: nn.Module, head: Collection[str], count: int | None) -> None:
    """Freeze the first `count` blocks, or with None all but the head."""
    blocks = numbers(model, head)
    if count and count > (most := max(blocks.values(), default=0)):
        raise BadInput(
            f"--freeze {count} is too many: the model has {most} blocks. `pipe summary` lists them."
        )
    for name, parameter in model.named_parameters():
        if name in blocks and (count is None or blocks[name] <= count):
            parameter.requires_grad_(False)


def set_training(model: nn.Module, *, freeze_bn: bool) -> None:
    """Training mode. The batch norms of frozen blocks keep their statistics, or with `freeze_bn` all do."""
    model.train()
    is_frozen = False
    for module in model.modules():
        if own := list(module.parameters(recurse=False)):  # a norm with no weights follows the layer before
            is_frozen = not any(parameter.requires_grad for parameter in own)
        if (is_frozen or freeze_bn) and hasattr(module, "running_mean"):
            module.eval()


def _units(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if name in _CONTAINERS and any(True for _ in child.children()):
            yield from _units(child, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}.", child
