"""The `artifacts/` folder: which bundle a command means, and where a new one goes."""

import atexit
import hashlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline import events, files
from pipeline.bundle.compression import ORIGINAL
from pipeline.bundle.manifest import BEST, FOREIGN_ONNX, LAST, MANIFEST, WEIGHTS, Manifest
from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput
from pipeline.images.reading import is_hidden

ARTIFACTS = Path("artifacts")
_TRAINING_LOCK = ".training.lock"


class Busy(BadInput):
    """Another process is training in that folder."""


def is_bundle(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def has_model(path: Path) -> bool:
    """Whether the folder is a bundle with weights or an ONNX model, even if its manifest is damaged."""
    return is_bundle(path) and any((path / name).is_file() for name in (WEIGHTS, FOREIGN_ONNX))


def bundles() -> list[Bundle]:
    """Return the bundles under `artifacts/`, the newest first."""
    opened = []
    for manifest in ARTIFACTS.glob(f"*/{MANIFEST}"):
        try:
            opened.append(Bundle(manifest.parent))
        except BadInput as error:
            events.warn(f"Skipped a bundle: {error}")
    return sorted(opened, key=lambda bundle: bundle.manifest.updated, reverse=True)


def newest_bundle(
    suits: Callable[[Bundle], bool] = lambda _: True, *, with_weights: bool = True
) -> Bundle | None:
    """Return the newest bundle that `suits`. With `with_weights`, it must hold a finished classifier."""
    for bundle in bundles():
        if (not with_weights or _has_classifier(bundle.manifest)) and suits(bundle):
            events.note(f"Using the newest bundle, {ARTIFACTS / bundle.path.name}.")
            return bundle
    return None


def _has_classifier(manifest: Manifest) -> bool:
    return manifest.model_file in manifest.files and not manifest.architecture.is_autoencoder


def locate(path: Path) -> Path:
    """Resolve a bundle's path. One under `artifacts/` may be named without that folder."""
    return ARTIFACTS / path if not path.exists() and is_bundle(ARTIFACTS / path) else path


def bundle_containing(path: Path) -> Path | None:
    """Return the folder of the bundle at `path`, or of the one whose weights or checkpoint `path` is."""
    if is_bundle(path):
        return path
    for name in (WEIGHTS, LAST, BEST):
        if path.is_file() and path.absolute().match(name):
            folder = path.absolute().parents[name.count("/")]
            return folder if is_bundle(folder) else None
    return None


def open_bundle(path: Path | None, *, for_inference: bool = False) -> Bundle:
    """Open the bundle that is named, or else the newest, where new files can be added to it."""
    return writable(find_bundle(path), for_inference=for_inference)


def find_bundle(path: Path | None) -> Bundle:
    """Open the bundle that is named, or else the newest, to read it."""
    bundle = Bundle(locate(path)) if path is not None else newest_bundle()
    if bundle:
        return bundle
    raise BadInput(
        f"There is no bundle under {ARTIFACTS}/. Name one, or make one with `pipe train` or "
        "`pipe load timm/resnet50.a1_in1k`."
    )


def note_if_cascade(bundle: Bundle) -> None:
    """For a command that takes one model."""
    if bundle.manifest.is_cascade:
        events.warn(
            f"{bundle.path} is a cascade, and this takes only its cheap model, which alone is less accurate. "
            f"The other is {bundle.path / ORIGINAL}."
        )


def writable(bundle: Bundle, *, for_inference: bool = False) -> Bundle:
    """Return the bundle, or if it is read-only, a copy in the cache that links to its files."""
    if files.takes_files(bundle.path):
        return bundle
    stamp = hashlib.sha256(os.fsencode(bundle.path) + (bundle.path / MANIFEST).read_bytes()).hexdigest()[:12]
    path = _folder_for_copy(stamp, may_be_temporary=for_inference) / bundle.path.name
    _mirror(bundle, path)
    events.note(f"{bundle.path} is read-only, so new files go to {path}.")
    return Bundle(path)


def _mirror(bundle: Bundle, path: Path) -> None:
    if bundle.manifest.compression:
        _mirror(bundle.original(), path / ORIGINAL)
    for name in bundle.manifest.files:
        if (bundle.path / name).is_file() and not (path / name).exists():
            _link_or_copy(bundle.path / name, path / name)
    if not is_bundle(path):
        files.write_json(path / MANIFEST, bundle.manifest.to_json())


def _folder_for_copy(stamp: str, *, may_be_temporary: bool) -> Path:
    """Return a folder in the cache. If that is not writable, inference can do with a temporary one."""
    with suppress(BadInput):
        cached = files.cache_folder("bundles", stamp)
        if files.takes_files(cached):
            return cached
    if not may_be_temporary:
        raise BadInput("The bundle is read-only, and so is the cache. Set PIPE_CACHE to a writable folder.")
    temporary = tempfile.mkdtemp(prefix="pipe-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    events.warn(
        "The cache cannot be written, so new files last only for this command. Set PIPE_CACHE to keep them."
    )
    return Path(temporary)


def _link_or_copy(source: Path, destination: Path) -> None:
    with files.temporary_beside(destination) as temporary:
        try:
            temporary.symlink_to(source)
        except OSError:  # Windows lets few users make links
            shutil.copyfile(source, temporary)
        temporary.replace(destination)


def choose_folder(
    name: str, out: Path | None, overwrite: bool, is_same: Callable[[Bundle], bool] = lambda _: False
) -> Path:
    """Return the folder for a new bundle. It replaces another only with `overwrite`, or if `is_same`."""

    def is_available(path: Path) -> bool:
        if not is_bundle(path):
            return not path.exists() or _is_empty_folder(path)
        try:
            return overwrite or is_same(Bundle(path))
        except BadInput:
            return False

    if out is None:
        stem = re.sub(r"[^\w.-]+", "-", name).strip(".-") or "model"
        out = next(path for path in _numbered_folders(stem) if is_available(path) and not _is_claimed(path))
    elif _is_claimed(out):
        raise _busy(out)
    elif not is_available(out):
        if is_bundle(out):
            raise BadInput(f"{out} already holds a bundle. Add --overwrite, or choose another --out.")
        raise BadInput(f"{out} holds files that are not a bundle. Choose an empty or new folder for --out.")
    existing = next(parent for parent in out.absolute().parents if parent.exists())
    if not existing.is_dir():
        raise BadInput(f"{existing} is a file, so {out} cannot be made. Choose another --out.")
    return out


def _numbered_folders(stem: str) -> Iterator[Path]:
    yield ARTIFACTS / stem
    for number in itertools.count(2):
        yield ARTIFACTS / f"{stem}-{number}"


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and all(is_hidden(child.name) for child in path.iterdir())


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Lock a folder against other training runs. A new folder is removed again if no bundle is made."""
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / _TRAINING_LOCK).acquire(blocking=False)
    except Timeout:
        raise _busy(path) from None
    try:
        with lock:
            yield
    finally:
        if not is_bundle(path):
            with suppress(OSError):
                (path / _TRAINING_LOCK).unlink(missing_ok=True)
                if is_new:
                    path.rmdir()


def _is_claimed(path: Path) -> bool:
    if not (path / _TRAINING_LOCK).is_file():
        return False
    try:
        with FileLock(path / _TRAINING_LOCK).acquire(blocking=False):
            return False
    except Timeout:
        return True


def _busy(path: Path) -> Busy:
    return Busy(f"Another run is training in {path}. Wait for it, or choose another --out.")
