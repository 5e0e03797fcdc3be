from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Architecture:
    """Enough to make the model again, without its weights."""

    name: str
    """`timm/NAME`, `torchvision/NAME` or `cifar_resnetN`."""
    classes: int
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the constructor."""
