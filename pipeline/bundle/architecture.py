from dataclasses import dataclass, field
from typing import Any

CAPTURED, ONNX = "captured/", "onnx/"
PATCHVAE, AUTOENCODER = "patchvae", "patchvae-autoencoder"


@dataclass(frozen=True)
class Architecture:
    """Enough to make the model again, without its weights."""

    name: str
    """One that `--arch` takes, or `captured/NAME` or `onnx/NAME`."""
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
