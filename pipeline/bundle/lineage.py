"""Finds the bundle that a model file came from, so that the record of its training images goes with it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pipeline import files
from pipeline.bundle.manifest import MANIFEST
from pipeline.bundle.store import Bundle
from pipeline.bundle.workspace import ARTIFACTS, is_bundle
from pipeline.errors import BadInput


def bundle_of(path: Path) -> Bundle | None:
    """Return the bundle at `path`, or a nearby one that holds this file or the original of this copy."""
    if is_bundle(path):
        return Bundle(path)
    if not path.is_file():
        return None
    size = path.stat().st_size
    candidates = [
        bundle
        for bundle in _nearby_bundles(path)
        if any(record.bytes == size for record in bundle.manifest.files.values())
    ]
    if not candidates:
        return None
    digest = files.sha256(path)
    holders = [bundle for bundle in candidates if _holds(bundle, digest)]
    # One that was itself loaded from the file knows no more than the one that trained it.
    return next((bundle for bundle in holders if bundle.manifest.training), next(iter(holders), None))


def _nearby_bundles(path: Path) -> Iterator[Bundle]:
    """Yield the bundle around the file, those beside it, and those in the current folder and artifacts/."""
    around = path.resolve().parents[:2]
    manifests = [
        manifest for parent in (*around, Path(), ARTIFACTS) for manifest in parent.glob(f"*/{MANIFEST}")
    ]
    folders = [*filter(is_bundle, around), *(manifest.parent.resolve() for manifest in manifests)]
    for folder in dict.fromkeys(folders):
        with suppress(BadInput, OSError):  # another's damaged bundle is no reason to refuse this file
            yield Bundle(folder)


def _holds(bundle: Bundle, digest: str) -> bool:
    """Whether the bundle has this file, and made it from the model that it now has."""
    records = bundle.manifest.files
    return any(
        record.sha256 == digest and bundle.has_current_inputs(name) for name, record in records.items()
    )
