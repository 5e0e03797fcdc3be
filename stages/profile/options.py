"""The options of `pipe profile`, and its choice between profiling inference and training."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pipeline.bundle.store import Bundle
from pipeline.bundle.workspace import ARTIFACTS
from pipeline.data.sources import FAKE
from pipeline.errors import BadInput, flag_of, require_range
from pipeline.profiling.records import Detail
from stages.common.declarations import Group, Option, OptionValues, option, options_of, section, shared
from stages.common.option_kinds import PATH, SWITCH
from stages.common.options import ITERATIONS, WARMUP, BuildOptions, DataOptions, RunOptions, one
from stages.train.options import STEP_OPTIONS, TrainOptions

DEFAULT_TRACE = ARTIFACTS / "profile.trace.json"

_DETAIL = {
    "runs": ITERATIONS.variant(help="Runs to profile.", group=Group.PROFILING, shown_default=Detail.runs),
    "shapes": Option(SWITCH, "Show each operator's input shapes.", Group.PROFILING),
    "stacks": Option(SWITCH, "Show the Python lines that called each operator.", Group.PROFILING),
}


@dataclass(frozen=True)
class ProfileOptions:
    detail: Detail = section(Detail, _DETAIL)
    warmup: int = shared(WARMUP, help="Runs before profiling.", group=Group.PROFILING, default=3)
    trace: Path = option(PATH, "Where to write the Chrome trace.", Group.OUTPUT, default=DEFAULT_TRACE)
    cprofile: bool = option(
        SWITCH, "Also profile Python functions, including the feed.", Group.PROFILING, default=False
    )
    nsight: bool = option(
        SWITCH, "Only mark the runs with NVTX ranges, for Nsight.", Group.PROFILING, default=False
    )
    """No profiler is started here, because two cannot watch one GPU."""

    def __post_init__(self) -> None:
        require_range("--iterations", self.detail.runs, 1, 1000)
        require_range("--warmup", self.warmup, 0)


TRAIN = Option(SWITCH, "Profile a training step, of --arch or of the bundle.", Group.TRAINING, "train")
TRAINING_ONLY = options_of(TrainOptions).only("arch", "model_arg", "size") | STEP_OPTIONS
_INFERENCE_ONLY = options_of(RunOptions).only("engine", "streams", "input_type", "nhwc") | options_of(
    BuildOptions
)


def training_to_profile(
    values: OptionValues, *, names_bundle: bool, open_bundle: Callable[[], Bundle]
) -> TrainOptions | None:
    """Return the training whose step is to be profiled, or None if the options ask for inference."""
    values.reject(
        options_of(RunOptions).only("cuda_graphs"), "only to whole batches, and not to each operator"
    )
    names_model = values.get("arch") or values.get("pretrained")
    if not (values[TRAIN] or names_model):
        values.reject(TRAINING_ONLY.without("arch"), "only with --train")
        return None

    values.reject(_INFERENCE_ONLY, "only to inference")
    if names_bundle and values.get("pretrained"):
        raise BadInput("Both a bundle and --pretrained name the model. Name one.")
    training = values.only(TRAINING_ONLY | options_of(DataOptions)).by_name
    for name in ("batch_size", "precision", "feed", "device", "threads"):  # lists, for inference
        if values.get(name):
            training[name] = one(flag_of(name), values.get(name))
    data = values.get("data")
    columns = values.build(DataOptions).columns
    if names_bundle or not names_model:
        bundle = open_bundle()
        training["pretrained"] = str(bundle.path)
        if data is None:
            data = bundle.manifest.data
            columns = bundle.manifest.columns | columns
    return OptionValues(training).build(TrainOptions, data=data or FAKE, columns=columns)
