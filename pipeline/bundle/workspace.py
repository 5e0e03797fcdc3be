"""The `artifacts/` folder: which bundle a command means, and where a new one goes."""

import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline import events, files
from pipeline.bundle.manifest import BEST, LAST, MANIFEST, WEIGHTS, Manifest
from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput
from pipeline.images.reading import is_hidden

ARTIFACTS = Path("artifacts")
_CLAIM = ".training.lock"


class Busy(BadInput):
    """Another process is training in that folder."""


def is_bundle(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def bundles() -> list[Bundle]:
    """The newest first."""
    found = []
    for manifest in ARTIFACTS.glob(f"*/{MANIFEST}"):
        try:
            found.append(Bundle(manifest.parent))
        except BadInput as error:
            events.warn(f"Passed over a bundle: {error}")
    return sorted(found, key=lambda bundle: bundle.manifest.updated, reverse=True)


def newest_bundle(
    suits: Callable[[Bundle], bool] = lambda _: True, *, with_weights: bool = True
) -> Bundle | None:
    def is_usable(manifest: Manifest) -> bool:
        return manifest.model_file in manifest.files and not manifest.architecture.is_autoencoder

    usable = (
        bundle for bundle in bundles() if (is_usable(bundle.manifest) or not with_weights) and suits(bundle)
    )
    newest = next(usable, None)
    if newest:
        events.note(f"Using the newest bundle, {ARTIFACTS / newest.path.name}.")
    return newest


def locate(path: Path) -> Path:
    """A bundle under `artifacts/` may be named without that folder."""
    return ARTIFACTS / path if not path.exists() and is_bundle(ARTIFACTS / path) else path


def holder_of(path: Path) -> Path | None:
    """The bundle at `path`, or the one whose weights or checkpoint it is."""
    names = [name for name in (WEIGHTS, LAST, BEST) if path.is_file() and path.absolute().match(name)]
    folders = path, *(path.absolute().parents[name.count("/")] for name in names)
    return next(filter(is_bundle, folders), None)


def open_bundle(path: Path | None) -> Bundle:
    """The bundle that is named, or else the newest."""
    if path is not None:
        return writable(Bundle(locate(path)))
    if bundle := newest_bundle():
        return writable(bundle)
    raise BadInput(
        f"There is no bundle under {ARTIFACTS}/. Name one, or make one with `pipe train` or "
        "`pipe load timm/resnet50.a1_in1k`."
    )


def writable(bundle: Bundle) -> Bundle:
    """The bundle; or for one that is read-only, a stand-in in the cache that links to its files."""
    if files.takes_files(bundle.path):
        return bundle
    stamp = hashlib.sha256(os.fsencode(bundle.path) + (bundle.path / MANIFEST).read_bytes()).hexdigest()[:12]
    path = files.cache_folder("bundles", stamp, bundle.path.name)
    for name in (
        name
        for name in bundle.manifest.files
        if (bundle.path / name).is_file() and not (path / name).exists()
    ):
        with files.temporary_beside(path / name) as temporary:
            try:
                temporary.symlink_to(bundle.path / name)
            except OSError:  # Windows lets few users make links
                shutil.copyfile(bundle.path / name, temporary)
            temporary.replace(path / name)
    if not is_bundle(path):
        files.write_json(path / MANIFEST, bundle.manifest.to_json())
    events.note(f"{bundle.path} is read-only, so whatever is made goes to {path}.")
    return Bundle(path)


def place_for(
    name: str, out: Path | None, overwrite: bool, is_same: Callable[[Bundle], bool] = lambda _: False
) -> Path:
    """Where a new bundle goes. It takes another's place only under `overwrite`, or if it is the same."""

    def may_take(path: Path) -> bool:
        if not is_bundle(path):
            return not path.exists() or (path.is_dir() and all(is_hidden(p.name) for p in path.iterdir()))
        with suppress(BadInput):
            return overwrite or is_same(Bundle(path))
        return False

    if out is None:
        stem = re.sub(r"[^\w.-]+", "-", name).strip(".-") or "model"
        places = (ARTIFACTS / (f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
        out = next(place for place in places if may_take(place) and not _is_claimed(place))
    elif _is_claimed(out):
        raise _busy(out)
    elif not may_take(out):
        if is_bundle(out):
            raise BadInput(f"{out} already holds a bundle. Add --overwrite, or choose another --out.")
        raise BadInput(f"{out} holds files that are not a bundle. Choose an empty or new folder for --out.")
    existing = next(parent for parent in out.absolute().parents if parent.exists())
    if not existing.is_dir():
        raise BadInput(f"{existing} is a file, so {out} cannot be made. Choose another --out.")
    return out


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Keep other runs out of a folder. If no bundle comes of it, the folder is not left behind."""
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(path / _CLAIM).acquire(blocking=False)
    except Timeout:
        raise _busy(path) from None
    try:
        with held:
            yield
    finally:
        if not is_bundle(path):
            with suppress(OSError):
                (path / _CLAIM).unlink(missing_ok=True)
                if is_new:
                    path.rmdir()


def _is_claimed(path: Path) -> bool:
    if not (path / _CLAIM).is_file():
        return False
    try:
        with FileLock(path / _CLAIM).acquire(blocking=False):
            return False
    except Timeout:
        return True


def _busy(path: Path) -> Busy:
    return Busy(f"Another run is training in {path}. Wait for it, or choose another --out.")
