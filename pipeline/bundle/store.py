"""The bundle: the one folder that every stage reads and writes. docs/formats.md gives its format."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pipeline import events, files
from pipeline.bundle.manifest import (
    MANIFEST,
    TENSORBOARD,
    Manifest,
    Provenance,
    Record,
    is_result,
    read_manifest,
)
from pipeline.errors import BadInput
from pipeline.images.preprocessing import Preprocess

_LOCKS = ".locks"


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

    def has_current_inputs(self, name: str) -> bool:
        """Whether the file is recorded, and nothing that it was made from has changed, at any depth.

        This reads only the manifest, so a file stays usable when its intermediate files are deleted.
        """
        record = self.manifest.files.get(name)
        if record is None:
            return False
        for input_name, digest in record.made_from.inputs.items():
            if not self.has_current_inputs(input_name):
                return False
            if digest not in self.manifest.files[input_name].digests:
                return False
        return True

    def is_current(self, name: str, settings: dict[str, Any]) -> bool:
        """Whether the file is intact, has current inputs, and was made with these settings."""
        if not self.has_current_inputs(name):
            return False
        stored = self.manifest.files[name].made_from.settings
        return _as_stored(stored) == _as_stored(settings) and self.is_intact(name)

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
    def writing(self, name: str, made_from: Provenance) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Give a draft path and its record's details to fill. The file counts if the block ends well."""
        details: dict[str, Any] = {}
        path = _inside(self.path, name)
        with (
            nullcontext() if is_result(name) else self._sole_writer(name),
            files.temporary_beside(path) as temporary,
        ):
            files.remove_temporaries_of(path)
            yield temporary, details
            record = Record(files.sha256(temporary), temporary.stat().st_size, made_from, details)
            with self._locked() as latest:
                if made_from.inputs or is_result(name):
                    self._unreplaced(latest)
                files.atomic_rename(temporary, path)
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
        files.remove_temporaries_of(self.path / MANIFEST)
        files.write_json(self.path / MANIFEST, manifest.to_json())
        self.manifest = manifest

    def _lost(self, name: str) -> BadInput:
        return BadInput(
            f"{self.path / name} is missing or damaged. Restore it, or load or train the model again."
        )


def _as_stored(settings: dict[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True)
