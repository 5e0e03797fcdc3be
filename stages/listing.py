"""`pipe list`: the bundles, architectures and data sets that there are."""

import fnmatch
from dataclasses import dataclass
from typing import Any

from pipeline.bundle import workspace
from pipeline.bundle.manifest import is_result
from pipeline.bundle.store import Bundle
from pipeline.data import downloads
from pipeline.data.sources import DIGITS, FAKE
from pipeline.errors import require_choice

BUNDLES, ARCHITECTURES, DATA = KINDS = ("bundles", "architectures", "data")
COMMON_ARCHITECTURES = (
    *("cifar_resnet8", "cifar_resnet20", "cifar_resnet32", "cifar_resnet56", "patchvae"),
    *("torchvision/resnet18", "torchvision/resnet50", "torchvision/mobilenet_v3_large"),
    *("timm/efficientnet_b0", "timm/convnext_tiny", "timm/vit_base_patch16_224"),
)
"""For a first look, since the full list takes seconds of imports."""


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
    """With no `kind`, all three in brief. A `pattern` is part of a name, and may have wildcards."""
    if kind is not None:
        require_choice("list", kind, KINDS)

    def fits(name: str) -> bool:
        return fnmatch.fnmatch(name.lower(), f"*{(pattern or '').lower()}*")

    found: dict[str, list[Any]] = {}
    if kind in (None, BUNDLES):
        found["bundles"] = [_summary(bundle) for bundle in workspace.bundles() if fits(bundle.path.name)]
    if kind in (None, ARCHITECTURES):
        found["architectures"] = list(filter(fits, _every_architecture() if kind else COMMON_ARCHITECTURES))
    if kind in (None, DATA):
        states = dict.fromkeys((DIGITS, FAKE), "built in")
        states |= {name: "cached" if downloads.is_cached(name) else "to download" for name in downloads.SETS}
        found["data_sets"] = [DataSummary(name, state) for name, state in states.items() if fits(name)]
    return found


def _summary(bundle: Bundle) -> BundleSummary:
    manifest = bundle.manifest
    return BundleSummary(
        str(bundle.path),
        manifest.architecture.name,
        manifest.architecture.classes,
        manifest.data,
        manifest.updated,
        manifest.training["finished"] if manifest.training else manifest.model_file in manifest.files,
        [
            name.removeprefix("onnx/").removesuffix(".onnx")
            for name in manifest.files
            if name.startswith("onnx/")
        ],
        sum(name.startswith("engines/") for name in manifest.files),
        sum(map(is_result, manifest.files)),
    )


def _every_architecture() -> list[str]:
    from pipeline.models.zoo import registry

    return registry.names()
