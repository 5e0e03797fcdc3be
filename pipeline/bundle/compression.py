"""What a bundle from `pipe compress` records of how it was made."""

from dataclasses import dataclass

ORIGINAL = "original"
"""The model that the user brought, and the folder of a compressed bundle that holds it."""
COMPRESSED = "compressed"


@dataclass(frozen=True)
class Compression:
    method: str
    description: str
    original_sha256: str
    """The hash of the original's model file."""
    keep_accuracy: float
    precision: str
    """The narrowest in which it was shown to keep that budget."""
    min_margin: float | None
    """An image whose top two logits are closer is passed on to the original. None if it is no cascade."""
    passed_on: float
    """The share of the validation images that was passed on."""
    finished: bool
    """Whether the search ran to its end."""
    kept_in_fp32: float = 1.0
    """The share of the original's accuracy that the search expects it to keep, before any rounding."""
