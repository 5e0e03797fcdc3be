"""`pipe list`: the available bundles, architectures and data sets."""

import fnmatch
from dataclasses import dataclass
from typing import Any

from pipeline.bundle import workspace
from pipeline.bundle.manifest import is_result
from pipeline.bundle.store import Bundle
from pipeline.data import downloads
from pipeline.data.sources import DIGITS, FAKE
from pipeline.errors import require_choice

BUNDLES = "bundles"
ARCHITECTURES = "architectures"
DATA = "data"
KINDS = (BUNDLES, ARCHITECTURES, DATA)
COMMON_ARCHITECTURES = (
    "cifar_resnet8",
    "cifar_resnet20",
    "cifar_resnet32",
    "cifar_resnet56",
    "patchvae",
    "torchvision/resnet18",
    "torchvision/resnet50",
    "torchvision/mobilenet_v3_large",
    "timm/efficientnet_b0",
    "timm/convnext_tiny",
    "timm/vit_base_patch16_224",
)
"""Shown by a plain `pipe list`, because the full list takes seconds of imports."""


@dataclass(frozen=True)
class BundleSummary:
    path: str
    architecture: str
    classes: int
    data: str | None
    updated: str
    finished: bool
    onnx: list[str]
    engines: int
    results: int


@dataclass(frozen=True)
class DataSummary:
    name: str
    state: str


def listing(kind: str | None, pattern: str | None) -> dict[str, list[Any]]:
    """List one kind, or all three briefly. `pattern` matches part of a name, and may have wildcards."""
    if kind is not None:
        require_choice("list", kind, KINDS)

    def matches(name: str) -> bool:
        return fnmatch.fnmatch(name.lower(), f"*{(pattern or '').lower()}*")

    lists: dict[str, list[Any]] = {}
    if kind in (None, BUNDLES):
        lists["bundles"] = [
            _summarize_bundle(bundle) for bundle in workspace.bundles() if matches(bundle.path.name)
        ]
    if kind in (None, ARCHITECTURES):
        names = _all_architectures() if kind else COMMON_ARCHITECTURES
        lists["architectures"] = list(filter(matches, names))
    if kind in (None, DATA):
        states = dict.fromkeys((DIGITS, FAKE), "built in")
        states |= {name: "cached" if downloads.is_cached(name) else "to download" for name in downloads.SETS}
        lists["data_sets"] = [DataSummary(name, state) for name, state in states.items() if matches(name)]
    return lists


def _summarize_bundle(bundle: Bundle) -> BundleSummary:
    manifest = bundle.manifest
    finished = manifest.training["finished"] if manifest.training else manifest.model_file in manifest.files
    onnx_files = [name for name in manifest.files if name.startswith("onnx/")]
    return BundleSummary(
        path=str(bundle.path),
        architecture=manifest.architecture.name,
        classes=manifest.architecture.classes,
        data=manifest.data,
        updated=manifest.updated,
        finished=finished,
        onnx=[name.removeprefix("onnx/").removesuffix(".onnx") for name in onnx_files],
        engines=sum(name.startswith("engines/") for name in manifest.files),
        results=sum(map(is_result, manifest.files)),
    )


def _all_architectures() -> list[str]:
    from pipeline.models.zoo import registry

    return registry.names()
