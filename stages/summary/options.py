"""The options of `pipe summary`."""

from dataclasses import dataclass, field
from typing import Any

from pipeline.data.labels import MAX_CLASSES
from pipeline.errors import require_range
from pipeline.images.preprocessing import PreprocessChanges


@dataclass(frozen=True)
class SummaryOptions:
    arch: str | None = None
    model_args: dict[str, Any] = field(default_factory=dict)
    classes: int | None = None
    preprocess: PreprocessChanges = field(default_factory=PreprocessChanges)

    def __post_init__(self) -> None:
        require_range("--classes", self.classes, 2, MAX_CLASSES)
