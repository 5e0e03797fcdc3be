"""The options of `pipe compress`."""

import math
from dataclasses import dataclass

from pipeline.errors import BadInput, require_choice
from stages.common.column_options import COLUMNS
from stages.common.declarations import Group, option, options_of, section
from stages.common.option_kinds import LOCATION, REAL, WORDS
from stages.common.options import BuildOptions, DataOptions, Destination, RunOptions

RESIZE = "resize"
DISTILL = "distill"
CASCADE = "cascade"
METHODS = (RESIZE, DISTILL, CASCADE)
CONVOLUTIONAL_STUDENT = "timm/resnet18.a1_in1k"
SELF_SUPERVISED_STUDENT = "hf/facebook/dinov2-small"


@dataclass(frozen=True)
class CompressOptions:
    time_limit: float = option(
        REAL, "How long to search.", Group.COMPRESSION, default=900.0, metavar="SECONDS"
    )
    methods: tuple[str, ...] = option(
        WORDS, "What to try.", Group.COMPRESSION, name="method", default=METHODS, choices=METHODS
    )
    student: str | None = option(
        LOCATION,
        "The small model: what `pipe train --pretrained` takes, or cifar_resnetN to train from scratch.",
        Group.COMPRESSION,
        metavar="MODEL",
        shown_default="ResNet-18 and DINOv2-small",
    )
    destination: Destination = section(Destination)

    def __post_init__(self) -> None:
        for method in self.methods:
            require_choice("--method", method, METHODS)
        if not 0 < self.time_limit < math.inf:
            raise BadInput(f"--time-limit takes a number of seconds above zero, not {self.time_limit:g}.")
        if self.student is not None and set(self.methods) == {RESIZE}:
            raise BadInput(f"--student needs {DISTILL} or {CASCADE} in --method. Add one, or leave it out.")

    @property
    def tries_smaller_input(self) -> bool:
        """--method cascade alone takes its first stage from wherever it needs no training."""
        return RESIZE in self.methods or (set(self.methods) == {CASCADE} and self.student is None)

    @property
    def tries_student(self) -> bool:
        return DISTILL in self.methods or set(self.methods) == {CASCADE} or self.student is not None


COMPRESS_OPTIONS = (
    options_of(CompressOptions)
    | options_of(DataOptions).only("data", *COLUMNS, "limit", "workers", "skip_bad", "skip_unknown")
    | options_of(RunOptions).only("engine", "device", "precision", "threads").with_single_values()
    | options_of(BuildOptions)
    .only("keep_accuracy", "calibration")
    .varying(
        "keep_accuracy", help="The fraction of the original's top-1 or mAP to keep.", group=Group.COMPRESSION
    )
).varying("engine", "device", "precision", shown_default="as tuned, or else the likely fastest")
