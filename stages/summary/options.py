"""The options of `pipe summary`."""

from dataclasses import dataclass
from typing import Any

from pipeline.data.labels import MAX_CLASSES
from pipeline.errors import require_range
from pipeline.images.preprocessing import PreprocessChanges
from stages.common.declarations import Group, option, section, shared
from stages.common.option_kinds import INTEGER
from stages.common.options import ARCH, MODEL_ARG
from stages.common.preprocess_options import PREPROCESSING


@dataclass(frozen=True)
class SummaryOptions:
    arch: str | None = shared(ARCH)
    model_args: dict[str, Any] = shared(MODEL_ARG)
    classes: int | None = option(INTEGER, "The number of outputs.", Group.MODEL)
    preprocess: PreprocessChanges = section(
        PreprocessChanges, {"size": PREPROCESSING["size"].variant(group=Group.MODEL)}
    )

    def __post_init__(self) -> None:
        require_range("--classes", self.classes, 2, MAX_CLASSES)
