"""`pipe build`: build a TensorRT engine for each precision and batch size."""

from collections.abc import Sequence

from pipeline.engines.base import DEFAULT_BATCH_SIZE, RunConfig
from pipeline.engines.registry import precisions_on
from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.errors import BadInput
from pipeline.images.preprocessing import FLOAT32
from pipeline.system.devices import CUDA, Device
from stages.common.artifacts import Artifact
from stages.common.context import Context


def build(
    context: Context,
    precisions: Sequence[str] = (),
    batch_sizes: Sequence[int] = (),
    device: Device = CUDA,
    input_types: Sequence[str] = (),
    *,
    features: bool = False,
) -> list[Artifact]:
    if device.kind != "cuda":
        raise BadInput(f"TensorRT builds engines for CUDA, not for {device}. Leave out --device.")
    supported = precisions_on("trt", device.kind)
    for precision in precisions:
        if precision not in supported:
            raise BadInput(
                f"pipe builds no TensorRT engine in {precision}. Use --precision {', '.join(supported)}."
            )
    tensorrt_library.target(device)  # a missing TensorRT then fails before the export
    configs = [
        RunConfig("trt", device, precision, batch_size, input_type=input_type)
        for precision in context.precisions_to_make(context.artifacts.narrow(precisions))
        if precision in supported
        for input_type in input_types or [FLOAT32]
        for batch_size in batch_sizes or [DEFAULT_BATCH_SIZE]
    ]
    artifacts = [
        stage.artifacts.plan(stage.artifacts.with_features(config) if has_features else config)
        for stage in context.stages
        for config in configs
        for has_features in stage.feature_choices(is_asked=features and stage is context)
    ]
    context.artifacts.warn_if_not_fp32()
    context.data.remember()
    return artifacts
