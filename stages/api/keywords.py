"""The API's keywords, each named after its flag, and how they become a stage's options."""

import os
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, TypedDict

from pipeline.errors import near_matches
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.int8.recipe import Int8Recipe
from stages.common.options import BuildOptions, DataOptions, Destination, RunOptions
from stages.load import LoadOptions

Place = str | os.PathLike[str]
_ORDERED = ("labels", "size", "mean", "std")


class NewBundle(TypedDict, total=False):
    data: Place
    arch: str
    model_arg: Mapping[str, Any]
    size: int | tuple[int, int]
    resize: str
    crop_fraction: float
    interpolation: str
    mean: float | Sequence[float]
    std: float | Sequence[float]
    channel_order: str
    pixel_range: int
    out: Place
    overwrite: bool


class Loading(NewBundle, total=False):
    labels: Place | Sequence[str]
    weights: Place
    key: str
    onnx_output: str
    trust: bool


class Training(NewBundle, total=False):
    pretrained: Place
    freeze: int | str
    freeze_bn: bool
    epochs: int
    patience: int
    batch_size: int
    accumulate: int
    optimizer: str
    lr: float
    momentum: float
    nesterov: bool
    weight_decay: float
    schedule: str
    warmup_epochs: float
    step_every: int
    step_at: Sequence[int]
    step_factor: float
    label_smoothing: float
    augment: Sequence[str]
    settle_epochs: int
    balance: bool
    precision: str
    seed: int
    deterministic: bool
    compile: bool
    nproc: int
    device: str
    threads: int
    limit: int
    feed: str
    workers: int
    skip_bad: bool
    resume: bool


class Exporting(Loading, total=False):
    precision: str | Sequence[str]
    input_type: str | Sequence[str]
    skip_bad: bool
    calibration: Place
    keep_accuracy: float
    keep_float: str | Sequence[str]
    recipe: Place
    search_time: float
    force: bool


class Building(Exporting, total=False):
    device: str | Sequence[str]
    batch_size: int | Sequence[int]
    workspace: int
    optimization_level: int


class Packing(Building, total=False):
    engine: str | Sequence[str]


class Running(Packing, total=False):
    threads: int | Sequence[int]
    streams: int | Sequence[int]
    cuda_graphs: bool | Sequence[bool]
    split: str
    limit: int
    feed: str | Sequence[str]
    workers: int


class Keywords:
    """None stands for one that is left out."""

    def __init__(self, kind: Any, given: Mapping[str, Any]) -> None:
        known = kind.__optional_keys__
        for name in given.keys() - known:
            raise TypeError(f"There is no keyword '{name}' here.{near_matches(name, known)}")
        self.given = {name: _plain(value) for name, value in given.items() if value is not None}
        for name, value in self.given.items():
            is_switch = kind.__annotations__[name] in (bool, bool | Sequence[bool])
            if is_switch and any(each not in (True, False) for each in self.each(name)):
                raise TypeError(f"{name} is True or False, and not {value!r}.")
            if name in _ORDERED and isinstance(value, Mapping | Set):
                raise TypeError(f"{name} is a list in the model's order, and not a {type(value).__name__}.")

    def some(self, *names: str) -> dict[str, Any]:
        return {name: self.given[name] for name in names if name in self.given}

    def each(self, name: str) -> tuple[Any, ...]:
        """One value, or several."""
        value = self.given.get(name, ())
        value = value.tolist() if hasattr(value, "tolist") else value  # JSON holds no NumPy number
        return tuple(value) if _is_several(value) else (value,)

    def path(self, name: str) -> Path | None:
        return Path(self.given[name]) if name in self.given else None

    def preprocess(self) -> PreprocessChanges:
        spread: dict[str, Any] = {
            name: values * count if len(values) == 1 else values
            for name, count in (("size", 2), ("mean", 3), ("std", 3))
            if (values := self.each(name))
        }
        return PreprocessChanges(**self.some(*vars(PreprocessChanges())) | spread)

    def destination(self) -> Destination:
        return Destination(self.path("out"), **self.some("overwrite"))

    def loading(self) -> LoadOptions:
        labels = self.given.get("labels")
        return LoadOptions(
            **self.some("arch", "data", "key", "onnx_output", "trust"),
            labels=tuple(map(str, self.each("labels"))) if _is_several(labels) else labels,
            preprocess=self.preprocess(),
            destination=self.destination(),
            model_args=dict(self.given.get("model_arg", {})),
            weights=self.path("weights"),
        )

    def data(self) -> DataOptions:
        return DataOptions(
            **self.some("data", "split", "limit", "workers", "skip_bad"), feeds=self.each("feed")
        )

    def making(self) -> BuildOptions:
        return BuildOptions(
            **self.some("calibration", "force", "keep_accuracy", "search_time", "optimization_level"),
            keep_float=self.each("keep_float") if "keep_float" in self.given else None,
            recipe=Int8Recipe.read(recipe) if (recipe := self.path("recipe")) else None,
            workspace_mib=self.given.get("workspace"),
        )

    def running(self) -> RunOptions:
        names = (
            "engine",
            "device",
            "precision",
            "batch_size",
            "threads",
            "streams",
            "input_type",
            "cuda_graphs",
        )
        return RunOptions(*(tuple(dict.fromkeys(self.each(name))) for name in names))


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return tuple(value) if isinstance(value, Iterator) else value


def _is_several(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str)
