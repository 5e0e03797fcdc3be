"""The name and arguments from which a bundle's model is constructed."""

from dataclasses import dataclass, field
from typing import Any

CAPTURED = "captured/"
ONNX = "onnx/"
PATCHVAE = "patchvae"
AUTOENCODER = "patchvae-autoencoder"


@dataclass(frozen=True)
class Architecture:
    """What is needed to construct the model, apart from its weights."""

    name: str
    """A name that `--arch` takes, or `captured/NAME` or `onnx/NAME`."""
    classes: int
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the constructor."""

    @property
    def is_onnx(self) -> bool:
        return self.name.startswith(ONNX)

    @property
    def is_autoencoder(self) -> bool:
        """Whether it is only pretrained, and has no classes."""
        return self.name == AUTOENCODER

    @property
    def is_graph(self) -> bool:
        """Whether it is stored as its operators, and has no constructor and no modules."""
        return self.name.startswith((CAPTURED, ONNX))
