"""`pipe load`: a bundle from a published model, a checkpoint, the user's own model or an ONNX file."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline import events
from pipeline.bundle import workspace
from pipeline.bundle.manifest import Manifest, Provenance, now
from pipeline.bundle.store import Bundle
from pipeline.data.labels import Labels
from pipeline.data.readers.cifar import ARCHIVE_SUFFIXES
from pipeline.data.sources import NAMES, open_data
from pipeline.data.tabular import label_files
from pipeline.errors import BadInput, reject_flags
from stages.load import sources
from stages.load.options import LoadOptions

if TYPE_CHECKING:
    from torch import nn


def load(source: "str | nn.Module", options: LoadOptions) -> Bundle:
    found = (
        sources.identify(source, options) if isinstance(source, str) else sources.of_module(source, options)
    )
    labels_for = _open_labels(options.labels) if options.labels is not None else None
    data = open_data(options.data).source if options.data is not None else None
    events.begin(f"Loading {source if isinstance(source, str) else found.name}", minor=True)
    loaded = found.open()
    classes = loaded.architecture.classes
    labels = labels_for(classes) if labels_for else loaded.labels
    if labels and len(labels.names) != classes:
        raise BadInput(
            f"{options.labels if isinstance(options.labels, str) else 'The list'} has {len(labels.names):,} "
            f"labels, starting with '{next(iter(labels.names), '')}', and the model has {classes:,} outputs. "
            "Give one label for each, in the model's order, and no title."
        )
    if assumed := [flag for name, flag in loaded.preprocess.flags().items() if name in loaded.assumed]:
        events.warn(f"The model does not say how its images were prepared. Assuming {' '.join(assumed)}.")
    manifest = Manifest(loaded.architecture, labels, loaded.preprocess, found.origin, data)
    return _store(found.name, manifest, loaded.content, options)


def open_or_load(source: "str | nn.Module", options: LoadOptions, *, is_bundle: bool = False) -> Bundle:
    """A bundle as it is, or a new one from anything else."""
    if not isinstance(source, str) or not (is_bundle or workspace.is_bundle(workspace.locate(Path(source)))):
        return load(source, options)
    given = (
        vars(options)
        | vars(options.preprocess)
        | vars(options.destination)
        | {"model_arg": options.model_args or None}
    )
    groups = ("data", "preprocess", "destination", "model_args")
    reject_flags(
        "only to a new bundle", **{name: value for name, value in given.items() if name not in groups}
    )
    return workspace.open_bundle(Path(source))


def _store(name: str, manifest: Manifest, content: bytes, options: LoadOptions) -> Bundle:
    digest, file = hashlib.sha256(content).hexdigest(), manifest.model_file

    def is_same(bundle: Bundle) -> bool:
        old = bundle.manifest
        was_cut_short = not old.files and not old.training and old.source == manifest.source
        has_it = was_cut_short or (file in old.files and old.files[file].sha256 == digest)
        return has_it and all(
            getattr(old, part) == getattr(manifest, part) for part in ("architecture", "labels", "preprocess")
        )

    path = workspace.place_for(name, options.destination.out, options.destination.overwrite, is_same)
    if workspace.is_bundle(path) and not options.destination.overwrite:
        events.note(f"{path} holds this very model already, so its files are kept.")
        bundle = Bundle(path)
        bundle.update(updated=now(), data=manifest.data or bundle.manifest.data)
    else:
        bundle = Bundle.create(path, manifest)
    if not bundle.is_intact(file):
        with bundle.writing(file, Provenance()) as (temporary, _):
            temporary.write_bytes(content)
    return bundle


def _open_labels(source: str | tuple[str, ...]) -> Callable[[int], Labels]:
    """Read at once, so that a slip is answered early. The model's class count then settles any doubt."""
    if isinstance(source, tuple):
        return lambda _: Labels(source)
    if Path(source).is_file() and not source.lower().endswith(ARCHIVE_SUFFIXES):
        label_files.read_labels(Path(source))
        return partial(label_files.read_labels, Path(source))
    if source not in NAMES and not Path(source).exists():
        raise BadInput(f"The labels '{source}' do not exist. Name a text or JSON file, or a data set.")
    data = open_data(source)
    images = data.first_of("test", "val")
    return lambda classes: data.labels(images.classes_for(classes))
