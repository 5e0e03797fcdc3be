"""Each stage as a function. docs/python.md has examples.

`model` is a bundle, anything that `pipe load` takes, or a live `torch.nn.Module`, which is left as it is.
"""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Unpack

from pipeline.errors import PipeError
from pipeline.images import augmentation
from pipeline.results import result_files
from pipeline.results.records import Result
from pipeline.training.settings import TrainSettings
from stages import bench, build, compare, export, load, pack, report, train, tune
from stages.api.boundary import public
from stages.api.keywords import Building, Exporting, Keywords, Loading, Packing, Place, Running, Training
from stages.common.artifacts import Artifact, budget_error
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import (
    DEFAULT_TIMEOUT,
    Destination,
    RowFilter,
    Timing,
    TuneOptions,
    device_for,
    one,
)
from stages.pack import Pack

if TYPE_CHECKING:
    from torch import nn

T = TypeVar("T")
Model: TypeAlias = "Place | nn.Module"


@public()
def load_model(model: Model, **keywords: Unpack[Loading]) -> Path:
    """`pipe load`. Returns the bundle."""
    return load.load(_source(model), Keywords(Loading, keywords).loading()).path


@public()
def train_model(model: "nn.Module | None" = None, **keywords: Unpack[Training]) -> Path | None:
    """`pipe train`, of `model` or else of `arch` or `pretrained`. Under torchrun, only rank 0 gets a path."""
    if model is not None and not hasattr(model, "state_dict"):
        raise TypeError("model is a torch.nn.Module. Name any other as arch= or pretrained=.")
    given = Keywords(Training, keywords)
    chosen = TrainSettings.among(given.given)
    if "augment" in chosen:
        chosen["augment"] = augmentation.in_order(given.each("augment"))
    if "step_at" in chosen:
        chosen["step_at"] = tuple(sorted(given.each("step_at")))
    options = train.TrainOptions(
        **given.some("data", "arch", "pretrained", "limit", "feed", "workers", "skip_bad"),
        **given.some("device", "threads", "nproc", "compile", "resume"),
        module=model,
        model_args=given.loading().model_args,
        chosen=chosen,
        preprocess=given.preprocess(),
        destination=given.destination(),
    )
    return trained.path if (trained := train.train(options)) else None


@public()
def export_onnx(model: Model, **keywords: Unpack[Exporting]) -> list[Artifact]:
    """`pipe export`."""
    given = Keywords(Exporting, keywords)
    named = given.running()
    made = export.export(_job(model, given), named.precisions, named.input_types)
    return _unless(budget_error(made), made)


@public()
def build_engines(model: Model, **keywords: Unpack[Building]) -> list[Artifact]:
    """`pipe build`."""
    given = Keywords(Building, keywords)
    named = given.running()
    gpu = device_for("trt", one("--device", named.devices))
    made = build.build(_job(model, given), named.precisions, named.batch_sizes, gpu, named.input_types)
    return _unless(budget_error(made), made)


@public()
def tune_settings(
    model: Model,
    *,
    objective: str | None = None,
    max_latency: float | None = None,
    time_limit: float | None = None,
    **keywords: Unpack[Running],
) -> dict[str, Any]:
    """`pipe tune`. Returns the `tuning` of its JSON."""
    given, options = Keywords(Running, keywords), TuneOptions(objective, max_latency, time_limit)
    named = given.running()
    return tune.tune(_job(model, given), named, options).to_json()


@public()
def benchmark(
    model: Model,
    *,
    all: bool = False,
    tuned: bool = False,
    objective: str | None = None,
    strict: bool = False,
    warmup: int | None = None,
    iterations: int | None = None,
    rounds: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    **keywords: Unpack[Running],
) -> Result:
    """`pipe bench`."""
    given, timing = Keywords(Running, keywords), Timing(warmup, iterations, rounds)
    named, selection = given.running(), RowFilter(all, tuned, objective, strict, timeout)
    outcome = bench.bench(_job(model, given), named, timing, selection)
    return _unless(outcome.error, outcome.result)


@public()
def evaluate(
    model: Model,
    *,
    all: bool = False,
    tuned: bool = False,
    objective: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    **keywords: Unpack[Running],
) -> Result:
    """`pipe eval`."""
    given = Keywords(Running, keywords)
    named, selection = given.running(), RowFilter(all, tuned, objective, timeout=timeout)
    outcome = bench.evaluate(_job(model, given), named, selection)
    return _unless(outcome.error, outcome.result)


@public()
def compare_results(
    base: Result | Place,
    new: Result | Place,
    *,
    max_drop: float = compare.Limits.max_drop,
    max_slowdown: float = compare.Limits.max_slowdown,
    strict: bool = False,
) -> dict[str, Any]:
    """`pipe compare`. Returns the `comparison` of its JSON, or raises CheckFailed if `new` is worse."""
    found = compare.compare(
        _stored(base).result, _stored(new).result, compare.Limits(max_drop, max_slowdown, strict)
    )
    return _unless(found.error(), asdict(found))


@public()
def write_report(
    result: Result | Place, *others: Result | Place, save: Place, format: str | None = None
) -> Path:
    """`pipe report`. Returns the file."""
    return report.write(
        list(map(_stored, (result, *others))), report.format_for(format, Path(save)), Path(save)
    )


@public()
def pack_model(
    model: Model,
    *,
    target: str = pack.PackOptions.target,
    objective: str | None = None,
    with_plan: bool = False,
    **keywords: Unpack[Packing],
) -> Pack:
    """`pipe pack`. Here `out` and `overwrite` are the pack's, and not a new bundle's."""
    given = Keywords(Packing, keywords)
    options = pack.PackOptions(target, given.running(), objective, with_plan, given.destination())
    made, error = pack.pack(_job(model, given, Destination()), options)
    return _unless(error, made)


def _source(model: Model) -> "str | nn.Module":
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    if not hasattr(model, "state_dict"):
        raise TypeError(f"model is a path, a name or a torch.nn.Module, and not a {type(model).__name__}.")
    return model


def _job(model: Model, given: Keywords, destination: Destination | None = None) -> Context:
    inputs, loading = Inputs(given.data(), given.making()), given.loading()
    return Context(
        load.open_or_load(_source(model), replace(loading, destination=destination or loading.destination)),
        inputs,
    )


def _stored(result: Result | Place) -> result_files.Stored:
    if isinstance(result, Result):
        return result_files.Stored(result, Path(result.bundle), None)
    return result_files.open_result(Path(result))


def _unless(error: PipeError | None, result: T) -> T:
    if error:
        error.result = result
        raise error
    return result
