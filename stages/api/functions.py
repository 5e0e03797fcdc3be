"""Each stage as a function. docs/python.md has examples.

`model` is a bundle, anything that `pipe load` takes, or a live `torch.nn.Module`, which is not modified.
The keywords are the command's flags. None stands for one that is left out.
"""

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Unpack

from pipeline.errors import PipeError, Stopped
from pipeline.results import result_files
from pipeline.results.records import Result
from stages import bench, build, compare, export, load, pack, report, threshold, train, tune
from stages.api import accepted
from stages.api.boundary import api_call
from stages.api.keywords import (
    AuditKeywords,
    BenchmarkKeywords,
    BuildKeywords,
    CompareKeywords,
    CompressKeywords,
    EvaluateKeywords,
    ExportKeywords,
    LoadKeywords,
    PackKeywords,
    StrPath,
    ThresholdKeywords,
    TrainKeywords,
    TuneKeywords,
)
from stages.audit.options import AuditOptions
from stages.common.artifacts import Artifact, check_budgets
from stages.common.context import Context
from stages.common.declarations import OptionValues
from stages.common.inputs import Inputs
from stages.common.options import (
    FEATURES,
    BuildOptions,
    DataOptions,
    RowFilter,
    RunOptions,
    Timing,
    TuneOptions,
    device_for,
    one,
)
from stages.compress import CompressOptions
from stages.pack import Pack

if TYPE_CHECKING:
    from torch import nn

T = TypeVar("T")
Model: TypeAlias = "StrPath | nn.Module"


@api_call()
def load_model(model: Model, **keywords: Unpack[LoadKeywords]) -> Path:
    """Make a bundle from a model, as `pipe load` does, and return its path."""
    values = accepted.LOAD.parse(keywords)
    return load.load(_source(model), values.build(load.LoadOptions)).path


@api_call()
def train_model(model: "nn.Module | None" = None, **keywords: Unpack[TrainKeywords]) -> Path | None:
    """Train `model`, or else `arch` or `pretrained`, as `pipe train` does, and return the bundle's path.

    Under torchrun, every rank but rank 0 gets None.
    """
    if model is not None and not hasattr(model, "state_dict"):
        raise TypeError("model must be a torch.nn.Module. Name any other model as arch= or pretrained=.")
    values = accepted.TRAIN.parse(keywords)
    bundle = train.train(values.build(train.TrainOptions, module=model))
    return bundle.path if bundle else None


@api_call()
def compress_model(model: Model, **keywords: Unpack[CompressKeywords]) -> dict[str, Any]:
    """Search for a faster model, as `pipe compress` does, and return the fields of its JSON.

    `out` and `overwrite` refer to the compressed bundle.
    """
    values = accepted.COMPRESS.parse(keywords)
    options = values.build(CompressOptions)
    inputs = Inputs(values.build(DataOptions), values.build(BuildOptions))
    bundle = load.open_or_load(_source(model), values.without("out", "overwrite").build(load.LoadOptions))
    from stages.compress.stage import compress  # which imports torch

    try:
        return asdict(compress(bundle, inputs, options, values.build(RunOptions)))
    except Stopped as error:
        error.result = asdict(error.result)
        raise


@api_call()
def export_onnx(model: Model, **keywords: Unpack[ExportKeywords]) -> list[Artifact]:
    """Write and check ONNX files, as `pipe export` does."""
    values = accepted.EXPORT.parse(keywords)
    options = values.build(RunOptions)
    artifacts = export.export(
        _open_context(model, values), options.precisions, options.input_types, features=values[FEATURES]
    )
    return _return_or_raise(artifacts, check_budgets(artifacts))


@api_call()
def build_engines(model: Model, **keywords: Unpack[BuildKeywords]) -> list[Artifact]:
    """Build TensorRT engines, as `pipe build` does."""
    values = accepted.BUILD.parse(keywords)
    options = values.build(RunOptions)
    gpu = device_for("trt", one("--device", options.devices))
    context = _open_context(model, values)
    artifacts = build.build(
        context, options.precisions, options.batch_sizes, gpu, options.input_types, features=values[FEATURES]
    )
    return _return_or_raise(artifacts, check_budgets(artifacts))


@api_call()
def tune_settings(model: Model, **keywords: Unpack[TuneKeywords]) -> dict[str, Any]:
    """Find and store the fastest configuration, as `pipe tune` does, and return its JSON's `tuning`."""
    values = accepted.TUNE.parse(keywords)
    run_options = values.build(RunOptions)
    tune_options = values.build(TuneOptions)
    return tune.tune(_open_context(model, values), run_options, tune_options).to_json()


@api_call()
def benchmark(model: Model, **keywords: Unpack[BenchmarkKeywords]) -> Result:
    """Measure accuracy, latency and throughput, as `pipe bench` does."""
    values = accepted.BENCHMARK.parse(keywords)
    run_options = values.build(RunOptions)
    timing = values.build(Timing)
    row_filter = values.build(RowFilter)
    outcome = bench.bench(_open_context(model, values), run_options, timing, row_filter)
    return _return_or_raise(outcome.result, outcome.error)


@api_call()
def evaluate(model: Model, **keywords: Unpack[EvaluateKeywords]) -> Result:
    """Measure only accuracy and loss, as `pipe eval` does."""
    values = accepted.EVALUATE.parse(keywords)
    run_options = values.build(RunOptions)
    row_filter = values.build(RowFilter)
    outcome = bench.evaluate(_open_context(model, values), run_options, row_filter)
    return _return_or_raise(outcome.result, outcome.error)


@api_call()
def fit_threshold(model: Model, **keywords: Unpack[ThresholdKeywords]) -> dict[str, Any]:
    """Store which answers to accept, as `pipe threshold` does, and return the fields of its JSON."""
    values = accepted.THRESHOLD.parse(keywords)
    options = values.build(threshold.ThresholdOptions)
    named = values.build(RunOptions).config_if_named()
    return asdict(threshold.fit(_open_context(model, values), options, named))


@api_call()
def audit_data(data: StrPath, **keywords: Unpack[AuditKeywords]) -> dict[str, Any]:
    """Find duplicates and suspected labels, as `pipe audit` does, and return the fields of its JSON."""
    options = accepted.AUDIT.parse(keywords).build(AuditOptions, data=os.fspath(data))
    from stages.audit.stage import audit  # which imports torch

    return asdict(audit(options))


@api_call()
def compare_results(
    base: Result | StrPath, new: Result | StrPath, **keywords: Unpack[CompareKeywords]
) -> dict[str, Any]:
    """Compare two results, as `pipe compare` does, and return its JSON's `comparison`.

    Raises CheckFailed if `new` is worse.
    """
    limits = accepted.COMPARE.parse(keywords).build(compare.Limits)
    comparison = compare.compare(_stored(base).result, _stored(new).result, limits)
    return _return_or_raise(asdict(comparison), comparison.error())


@api_call()
def write_report(
    result: Result | StrPath, *others: Result | StrPath, save: StrPath, format: str | None = None
) -> Path:
    """Write results as an HTML page or a table, as `pipe report` does, and return the file's path."""
    results = [_stored(source) for source in (result, *others)]
    return report.write(results, report.format_for(format, Path(save)), Path(save))


@api_call()
def pack_model(model: Model, **keywords: Unpack[PackKeywords]) -> Pack:
    """Write the files for production, as `pipe pack` does. `out` and `overwrite` refer to the pack."""
    values = accepted.PACK.parse(keywords)
    options = values.build(pack.PackOptions)
    context = _open_context(model, values.without("out", "overwrite"))
    written, error = pack.pack(context, options)
    return _return_or_raise(written, error)


def _source(model: Model) -> "str | nn.Module":
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    if not hasattr(model, "state_dict"):
        raise TypeError(f"model must be a path, a name or a torch.nn.Module, not {type(model).__name__}.")
    return model


def _open_context(model: Model, values: OptionValues) -> Context:
    """Open `model` if it is a bundle, or else load it into a new one."""
    inputs = Inputs(values.build(DataOptions), values.build(BuildOptions))
    bundle = load.open_or_load(_source(model), values.build(load.LoadOptions))
    return Context(bundle, inputs)


def _stored(result: Result | StrPath) -> result_files.Stored:
    if isinstance(result, Result):
        return result_files.Stored(result, Path(result.bundle), None)
    return result_files.open_result(Path(result))


def _return_or_raise(result: T, error: PipeError | None) -> T:
    """Return the result, or raise the error with the result attached."""
    if error:
        error.result = result
        raise error
    return result
