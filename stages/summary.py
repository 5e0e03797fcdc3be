"""`pipe summary`: a model's layers, shapes, parameters and multiply-adds."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline import workspace
from pipeline.errors import BadInput, require_range
from pipeline.models.architecture import Architecture
from pipeline.preprocess import Preprocess, PreprocessChanges

if TYPE_CHECKING:
    from pipeline.models.layers import Layer

_MAX_CLASSES = 10**6


@dataclass(frozen=True)
class SummaryOptions:
    arch: str | None = None
    model_args: dict[str, Any] = field(default_factory=dict)
    classes: int | None = None
    preprocess: PreprocessChanges = field(default_factory=PreprocessChanges)

    def __post_init__(self) -> None:
        require_range("--classes", self.classes, 2, _MAX_CLASSES)


@dataclass(frozen=True)
class Summary:
    architecture: Architecture
    preprocess: Preprocess
    layers: list["Layer"]

    @property
    def parameters(self) -> int:
        return sum(layer.parameters for layer in self.layers)

    @property
    def multiply_adds(self) -> int:
        return sum(layer.multiply_adds for layer in self.layers)


def summary(source: str | None, options: SummaryOptions) -> Summary:
    """`source` is a bundle, a checkpoint or an architecture's name. No weights are downloaded."""
    architecture, usual = _describe(source, options)
    from pipeline.models import blocks, catalogue, layers, transfer

    preprocess = options.preprocess.apply(usual)
    architecture = catalogue.configure(architecture, preprocess.size, options.model_args)
    architecture = replace(architecture, classes=options.classes or architecture.classes)
    model = catalogue.build(architecture)
    catalogue.require_fit(model, architecture, preprocess)
    numbers = blocks.numbers(model, transfer.head_of(model, architecture))
    return Summary(architecture, preprocess, layers.trace(model, preprocess.shape, numbers))


def _describe(source: str | None, options: SummaryOptions) -> tuple[Architecture, Preprocess]:
    path = workspace.locate(Path(source)) if source else None
    if source and options.arch and not (path and path.is_file()):
        raise BadInput(f"Both {source} and --arch {options.arch} are named. Name one.")
    if (path and path.is_dir()) or not (source or options.arch):
        manifest = workspace.open_bundle(path).manifest
        return manifest.architecture, manifest.preprocess
    if path and (holder := workspace.holder_of(path)):
        return _describe(str(holder), replace(options, arch=None))
    from pipeline.models import catalogue, checkpoint

    if path and path.is_file():
        loaded = checkpoint.load_checkpoint(path, options.arch, options.model_args)
        return loaded.architecture, loaded.preprocess
    name = str(source or options.arch)
    if "/" in name and name.partition("/")[0] not in catalogue.HUBS:
        raise BadInput(f"{name} does not exist. Name a bundle, a checkpoint or an architecture.")
    return catalogue.describe(name, 10 if name.startswith("cifar_resnet") else 1000)
