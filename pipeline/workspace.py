"""The `artifacts/` folder: which bundle a command means, and where a new one goes."""

import itertools
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pipeline import events
from pipeline.bundle import MANIFEST, WEIGHTS, Bundle
from pipeline.errors import BadInput
from pipeline.images import is_litter

ARTIFACTS = Path("artifacts")


def is_bundle(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def newest_bundle(suits: Callable[[Bundle], bool] = lambda _: True) -> Bundle | None:
    bundles = []
    for manifest in ARTIFACTS.glob(f"*/{MANIFEST}"):
        try:
            bundles.append(Bundle(manifest.parent))
        except BadInput as error:
            events.warn(f"Passed over a bundle: {error}")
    usable = [bundle for bundle in bundles if WEIGHTS in bundle.manifest.files and suits(bundle)]
    newest = max(usable, key=lambda bundle: bundle.manifest.created, default=None)
    if newest:
        events.note(f"Using the newest bundle, {ARTIFACTS / newest.path.name}.")
    return newest


def locate(path: Path) -> Path:
    """A bundle under `artifacts/` may be named without that folder."""
    return ARTIFACTS / path if not path.exists() and is_bundle(ARTIFACTS / path) else path


def open_bundle(path: Path | None) -> Bundle:
    """The bundle that is named, or else the newest."""
    if path is not None:
        return Bundle(locate(path))
    if bundle := newest_bundle():
        return bundle
    raise BadInput(
        f"There is no bundle under {ARTIFACTS}/. Name one, or make one with `pipe train` or "
        "`pipe load timm/resnet50.a1_in1k`."
    )


def place_for(
    name: str, out: Path | None, overwrite: bool, is_same: Callable[[Bundle], bool] = lambda _: False
) -> Path:
    """Where a new bundle goes. It takes another's place only under `overwrite`, or if it is the same."""

    def may_take(path: Path) -> bool:
        if not is_bundle(path):
            return not path.exists() or (path.is_dir() and all(is_litter(p.name) for p in path.iterdir()))
        with suppress(BadInput):
            return overwrite or is_same(Bundle(path))
        return False

    if out is None:
        stem = re.sub(r"[^\w.-]+", "-", name).strip(".-") or "model"
        places = (ARTIFACTS / (f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
        out = next(filter(may_take, places))
    elif not may_take(out):
        if is_bundle(out):
            raise BadInput(f"{out} already holds a bundle. Add --overwrite, or choose another --out.")
        raise BadInput(f"{out} holds files that are not a bundle. Choose an empty or new folder for --out.")
    existing = next(parent for parent in out.absolute().parents if parent.exists())
    if not existing.is_dir():
        raise BadInput(f"{existing} is a file, so {out} cannot be made. Choose another --out.")
    return out
