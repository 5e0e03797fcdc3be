"""The bundle: the one folder that every stage reads and writes. docs/formats.md gives its format."""

import json
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from filelock import FileLock, Timeout

from pipeline import events, files
from pipeline.data.labels import MAX_CLASSES, Labels
from pipeline.errors import BadInput, summarise
from pipeline.images.preprocessing import Preprocess
from pipeline.models.architecture import Architecture

FORMAT = 1
MANIFEST = "bundle.json"
WEIGHTS, FOREIGN_ONNX = "weights.safetensors", "model.onnx"
LAST, BEST = "checkpoints/last.pt", "checkpoints/best.pt"
TENSORBOARD = "tensorboard"
_FILE_NAME = re.compile(r"((checkpoints|onnx|engines|roles|tuning|results)/)?\w[\w.-]*")
_TRAINING = {"run", "given", "request", "settings", "finished", "best_epoch", "history"}
_LOCKS = ".locks"

T = TypeVar("T")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


@dataclass(frozen=True)
class MadeFrom:
    """All that a file depends on. The file is reused only while every part is the same."""

    inputs: dict[str, str] = field(default_factory=dict)
    """The hash of each file of the bundle that it is made from."""
    settings: dict[str, Any] = field(default_factory=dict)
    tools: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Record:
    sha256: str
    bytes: int
    made_from: MadeFrom
    details: dict[str, Any]
    """What was learnt while making the file, such as its distance from PyTorch."""

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Record":
        made_from = _typed(MadeFrom(**files.known_fields(MadeFrom, document["made_from"])))
        return _typed(cls(document["sha256"], document["bytes"], made_from, document["details"]))


@dataclass(frozen=True)
class Manifest:
    architecture: Architecture
    labels: Labels | None
    preprocess: Preprocess
    source: str | None = None
    """The hub name or checkpoint that the weights came from."""
    data: str | None = None
    """The data that commands take when none is named."""
    training: dict[str, Any] | None = None
    updated: str = field(default_factory=now)
    """When it was last trained or loaded."""
    files: dict[str, Record] = field(default_factory=dict)

    @property
    def model_file(self) -> str:
        """The file that all others are made from."""
        return FOREIGN_ONNX if self.architecture.is_onnx else WEIGHTS

    @property
    def reference_engine(self) -> str:
        return "ort" if self.architecture.is_onnx else "torch"

    def to_json(self) -> dict[str, Any]:
        names, synsets = (self.labels.names, self.labels.synsets) if self.labels else (None, None)
        return {"format": FORMAT, **asdict(self), "labels": names, "synsets": synsets}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Manifest":
        if strays := [name for name in document["files"] if not _FILE_NAME.fullmatch(name)]:
            raise ValueError(f"it names {strays[0]}, which is no place for a bundle's file")
        manifest = cls(
            architecture=_typed(Architecture(**files.known_fields(Architecture, document["architecture"]))),
            labels=Labels.from_json(document["labels"], document["synsets"]),
            preprocess=Preprocess.from_json(document["preprocess"]),
            files={name: Record.from_json(record) for name, record in document["files"].items()},
            **{name: document[name] for name in ("source", "data", "training", "updated")},
        )
        classes = manifest.architecture.classes
        fewest = 0 if manifest.architecture.is_autoencoder else 2
        if not fewest <= classes <= MAX_CLASSES or (
            manifest.labels and len(manifest.labels.names) != classes
        ):
            raise ValueError(f"it has {classes} classes")
        if manifest.training is not None and (lacking := _TRAINING - manifest.training.keys()):
            raise KeyError(f"training.{min(lacking)}")
        return _typed(manifest)


def _typed(record: T) -> T:
    """Itself, if each field is of its declared type, as far as that shows from outside."""
    for each in fields(record):  # type: ignore[arg-type]
        options = get_args(each.type) if isinstance(each.type, UnionType) else (each.type,)
        if not isinstance(getattr(record, each.name), tuple(get_origin(kind) or kind for kind in options)):
            raise TypeError(f"its {each.name} is of the wrong type")
    return record


def is_result(name: str) -> bool:
    return name.startswith("results/") and name.endswith(".json")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        cause = f"is not a bundle: it has no {MANIFEST}" if folder.exists() else "does not exist"
        raise BadInput(f"{folder} {cause}. Make a bundle with `pipe load` or `pipe train`.")
    try:
        document = json.loads(files.read_text(path, most_mb=500))
        if document["format"] <= FORMAT:
            return Manifest.from_json(document)
    except (BadInput, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = summarise(error).rstrip(".")
        raise BadInput(f"{path} is damaged ({cause}). Restore it or remake the bundle.") from error
    raise BadInput(f"{folder} has format {document['format']}, from a newer pipe. Upgrade pipe.")


def _inside(folder: Path, name: str) -> Path:
    """A place to write or delete. In a bundle from elsewhere, a folder may be a link that leads out of it."""
    if not (path := folder / name).parent.resolve().is_relative_to(folder.resolve()):
        raise BadInput(f"{path.parent} is a link that leads out of the bundle. Put the folder itself there.")
    return path


class Bundle:
    """An open bundle. A file counts only once the manifest names it and its hash agrees."""

    def __init__(self, path: Path) -> None:
        self.manifest = read_manifest(path)
        self.path = path.absolute()

    @classmethod
    def create(cls, path: Path, manifest: Manifest) -> "Bundle":
        """Start a bundle in `path`. Of what is there already, only another bundle's files are removed."""
        path.mkdir(parents=True, exist_ok=True)
        with FileLock(path / ".lock"):
            try:
                old_files = list(read_manifest(path).files)
            except BadInput:
                old_files = []
            curves = path.glob(f"{TENSORBOARD}/events.out.tfevents.*") if old_files else ()
            doomed = [
                _inside(path, name)
                for name in (*old_files, *(f"{TENSORBOARD}/{each.name}" for each in curves))
            ]
            files.write_json(path / MANIFEST, manifest.to_json())
            for old in doomed:
                with suppress(PermissionError):  # on Windows, while TensorBoard reads it
                    old.unlink(missing_ok=True)
            return cls(path)

    @property
    def preprocess(self) -> Preprocess:
        return self.manifest.preprocess

    def label(self, index: int) -> str:
        return self.manifest.labels.names[index] if self.manifest.labels else str(index)

    def hashes(self, *names: str) -> dict[str, str]:
        """The recorded hashes of these files, as another's inputs."""
        for name in names:
            if name not in self.manifest.files:
                raise self._lost(name)
        return {name: self.manifest.files[name].sha256 for name in names}

    def is_intact(self, name: str) -> bool:
        record, path = self.manifest.files.get(name), self.path / name
        return record is not None and path.is_file() and files.sha256(path) == record.sha256

    def is_current(self, name: str, made_from: MadeFrom) -> bool:
        record = self.manifest.files.get(name)
        same = record is not None and _as_stored(record.made_from) == _as_stored(made_from)
        return same and self.is_intact(name)

    def verified(self, name: str) -> Path:
        """The path of a file that cannot be remade from the others, once its hash is checked."""
        if not self.is_intact(name):
            raise self._lost(name)
        return self.path / name

    @contextmanager
    def making(self, name: str) -> Iterator[None]:
        """Wait for any other command that is making this file, and then see the bundle as it left it."""
        with self._sole_writer(name):
            self.manifest = self._unreplaced(read_manifest(self.path))
            yield

    @contextmanager
    def writing(self, name: str, made_from: MadeFrom) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Give a draft path and its record's details to fill. The file counts if the block ends well."""
        details: dict[str, Any] = {}
        path = _inside(self.path, name)
        with nullcontext() if is_result(name) else self._sole_writer(name), files.draft_of(path) as draft:
            files.remove_drafts_of(path)
            yield draft, details
            record = Record(files.sha256(draft), draft.stat().st_size, made_from, details)
            with self._locked() as latest:
                if made_from.inputs or is_result(name):
                    self._unreplaced(latest)
                files.publish(draft, path)
                self._save(replace(latest, files=latest.files | {name: record}))

    def update(self, **fields: Any) -> None:
        with self._locked() as latest:
            self._save(replace(latest, **fields))

    def _sole_writer(self, name: str) -> AbstractContextManager[object]:
        lock = FileLock(
            _inside(self.path, f"{_LOCKS}/{Path(name).name}"), is_singleton=True
        )  # so that it nests
        try:
            return lock.acquire(blocking=False)
        except Timeout:
            events.begin(f"Waiting for another command to make {name}")
            return lock.acquire()

    def _unreplaced(self, latest: Manifest) -> Manifest:
        def model(manifest: Manifest) -> object:
            record = manifest.files.get(manifest.model_file)
            return record and record.sha256, manifest.architecture, manifest.preprocess, manifest.labels

        if model(latest) != model(self.manifest):
            raise BadInput(f"Another command changed the model in {self.path} meanwhile. Run this one again.")
        return latest

    @contextmanager
    def _locked(self) -> Iterator[Manifest]:
        """The manifest as it is on disk, since another command may have added to it."""
        with FileLock(self.path / ".lock"):
            yield read_manifest(self.path)

    def _save(self, manifest: Manifest) -> None:
        files.remove_drafts_of(self.path / MANIFEST)
        files.write_json(self.path / MANIFEST, manifest.to_json())
        self.manifest = manifest

    def _lost(self, name: str) -> BadInput:
        return BadInput(
            f"{self.path / name} is missing or damaged. Restore it, or load or train the model again."
        )


def _as_stored(made_from: MadeFrom) -> str:
    return json.dumps(asdict(made_from), sort_keys=True)
