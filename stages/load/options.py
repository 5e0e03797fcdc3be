"""What `pipe load` was asked for."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.images.preprocessing import PreprocessChanges
from stages.common.options import Destination


@dataclass(frozen=True)
class LoadOptions:
    arch: str | None = None
    labels: str | tuple[str, ...] | None = None
    """A file or a data set, or the names themselves."""
    data: str | None = None
    preprocess: PreprocessChanges = field(default_factory=PreprocessChanges)
    destination: Destination = field(default_factory=Destination)
    model_args: dict[str, Any] = field(default_factory=dict)
    weights: Path | None = None
    """For a class that is named."""
    key: str | None = None
    """The entry of a checkpoint that holds the weights."""
    onnx_output: str | None = None
    """The output of an ONNX file that holds the scores."""
    trust: bool = False
