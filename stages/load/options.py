"""The options of `pipe load`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.data.column_choice import ColumnChoice
from pipeline.images.preprocessing import PreprocessChanges
from stages.common.column_options import COLUMNS
from stages.common.declarations import Group, option, section, shared
from stages.common.option_kinds import SWITCH, TEXT, LabelSource
from stages.common.options import ARCH, DATA, MODEL_ARG, WEIGHTS, Destination
from stages.common.preprocess_options import PREPROCESSING


@dataclass(frozen=True)
class LoadOptions:
    arch: str | None = shared(ARCH)
    labels: str | tuple[str, ...] | None = option(
        LabelSource(), "A text or JSON file of class names, or a data set to take them from.", Group.MODEL
    )
    data: str | None = shared(DATA)
    columns: ColumnChoice = section(ColumnChoice, COLUMNS)
    preprocess: PreprocessChanges = section(PreprocessChanges, PREPROCESSING)
    destination: Destination = section(Destination)
    model_args: dict[str, Any] = shared(MODEL_ARG)
    weights: Path | None = shared(WEIGHTS)
    key: str | None = option(TEXT, "The checkpoint entry with the weights, such as model_ema.", Group.MODEL)
    onnx_output: str | None = option(TEXT, "The ONNX output that has the class scores.", Group.MODEL)
    trust: bool = option(
        SWITCH, "Allow the code in a TorchScript file or a pickled model to run.", Group.MODEL, default=False
    )
