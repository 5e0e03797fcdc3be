"""The bundle: the one folder that every stage reads and writes. docs/formats.md gives its format."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pipeline import events, files
from pipeline.errors import BadInput, summarise
from pipeline.labels import Labels
from pipeline.models.architecture import Architecture
from pipeline.preprocess import Preprocess

FORMAT = 1
MANIFEST = "bundle.json"
WEIGHTS = "weights.safetensors"
LAST, BEST = "checkpoints/last.pt", "checkpoints/best.pt"
TENSORBOARD = "tensorboard"
_FILE_NAME = re.compile(r"((checkpoints|onnx|engines|roles|tuning|results)/)?\w[\w.-]*")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


@dataclass(frozen=True)
class Recipe:
    """All that a file depends on. The file is reused only while every part is the same."""

    inputs: dict[str, str] = field(default_factory=dict)
    """The hash of each file of the bundle that it is made from."""
    settings: dict[str, Any] = field(default_factory=dict)
    tools: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Record:
    sha256: str
    bytes: int
    made_from: Recipe
    details: dict[str, Any]
    """What was learnt while making the file, such as its distance from PyTorch."""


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
    created: str = field(default_factory=now)
    files: dict[str, Record] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        names, synsets = (self.labels.names, self.labels.synsets) if self.labels else (None, None)
        return {"format": FORMAT, **asdict(self), "labels": names, "synsets": synsets}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Manifest":
        names, synsets = document["labels"], document["synsets"]
        if strays := [name for name in document["files"] if not _FILE_NAME.fullmatch(name)]:
            raise ValueError(f"it names {strays[0]}, which is no place for a bundle's file")
        return cls(
            architecture=Architecture(**document["architecture"]),
            labels=Labels(tuple(names), tuple(synsets) if synsets else None) if names else None,
            preprocess=Preprocess.from_json(document["preprocess"]),
            files={
                name: Record(**record | {"made_from": Recipe(**record["made_from"])})
                for name, record in document["files"].items()
            },
            **{name: document[name] for name in ("source", "data", "training", "created")},
        )


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        cause = f"is not a bundle: it has no {MANIFEST}" if folder.exists() else "does not exist"
        raise BadInput(f"{folder} {cause}. Make a bundle with `pipe load` or `pipe train`.")
    try:
        document = json.loads(path.read_bytes())
        if document["format"] > FORMAT:
            raise BadInput(f"{folder} has format {document['format']}, from a newer pipe. Upgrade pipe.")
        return Manifest.from_json(document)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"{path} is damaged ({summarise(error)}). Restore it or remake the bundle.") from error


class Bundle:
    """An open bundle. A file counts only once the manifest names it and its hash agrees."""

    def __init__(self, path: Path) -> None:
        self.manifest = read_manifest(path)
        self.path = path.absolute()

    @classmethod
    def create(cls, path: Path, manifest: Manifest) -> "Bundle":
        """Start a bundle in `path`. Of what is there already, only another bundle's files are removed."""
        try:
            old_files = read_manifest(path).files
        except BadInput:
            old_files = {}
        files.write_json(path / MANIFEST, manifest.to_json())
        curves = path.glob(f"{TENSORBOARD}/events.out.tfevents.*") if old_files else ()
        for old in (*(path / name for name in old_files), *curves):
            old.unlink(missing_ok=True)
        return cls(path)

    @property
    def preprocess(self) -> Preprocess:
        return self.manifest.preprocess

    def label(self, index: int) -> str:
        return self.manifest.labels.names[index] if self.manifest.labels else str(index)

    def hashes(self, *names: str) -> dict[str, str]:
        """The recorded hashes of these files, as a recipe's inputs."""
        for name in names:
            if name not in self.manifest.files:
                raise self._lost(name)
        return {name: self.manifest.files[name].sha256 for name in names}

    def is_intact(self, name: str) -> bool:
        record, path = self.manifest.files.get(name), self.path / name
        return record is not None and path.is_file() and files.sha256(path) == record.sha256

    def is_current(self, name: str, recipe: Recipe) -> bool:
        record = self.manifest.files.get(name)
        same = record is not None and _as_stored(record.made_from) == _as_stored(recipe)
        return same and self.is_intact(name)

    def verified(self, name: str) -> Path:
        """The path of a file that cannot be remade from the others, once its hash is checked."""
        if not self.is_intact(name):
            raise self._lost(name)
        return self.path / name

    @contextmanager
    def making(self, name: str) -> Iterator[None]:
        """Wait for any other command that is making this file, and then see the bundle as it left it."""
        lock = FileLock(self.path / ".locks" / Path(name).name)
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            events.begin(f"Waiting for another command to make {name}")
            held = lock.acquire()
        with held:
            self.manifest = read_manifest(self.path)
            yield

    @contextmanager
    def writing(self, name: str, recipe: Recipe) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Give a draft path and its record's details to fill. The file counts if the block ends well."""
        details: dict[str, Any] = {}
        with files.draft_of(self.path / name) as draft:
            yield draft, details
            record = Record(files.sha256(draft), draft.stat().st_size, recipe, details)
            with self._locked() as latest:
                files.publish(draft, self.path / name)
                self._save(replace(latest, files=latest.files | {name: record}))

    def update(self, **fields: Any) -> None:
        with self._locked() as latest:
            self._save(replace(latest, **fields))

    @contextmanager
    def _locked(self) -> Iterator[Manifest]:
        """The manifest as it is on disk, since another command may have added to it."""
        with FileLock(self.path / ".lock"):
            yield read_manifest(self.path)

    def _save(self, manifest: Manifest) -> None:
        files.write_json(self.path / MANIFEST, manifest.to_json())
        self.manifest = manifest

    def _lost(self, name: str) -> BadInput:
        return BadInput(
            f"{self.path / name} is missing or damaged. Restore it, or load or train the model again."
        )


def _as_stored(recipe: Recipe) -> str:
    return json.dumps(asdict(recipe), sort_keys=True)
