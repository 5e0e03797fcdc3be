"""`pipe load`: a bundle from a hub model or a checkpoint."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline import events, workspace
from pipeline.bundle import WEIGHTS, Bundle, Manifest, now
from pipeline.data import NAMES, open_data
from pipeline.data.cifar import ARCHIVE_SUFFIXES
from pipeline.errors import BadInput
from pipeline.labels import Labels, read_labels
from pipeline.preprocess import PreprocessChanges
from stages.options import Destination

if TYPE_CHECKING:
    from pipeline.models.pretrained import Pretrained


@dataclass(frozen=True)
class LoadOptions:
    arch: str | None = None
    labels: str | None = None
    data: str | None = None
    preprocess: PreprocessChanges = field(default_factory=PreprocessChanges)
    destination: Destination = field(default_factory=Destination)
    model_args: dict[str, Any] = field(default_factory=dict)


def load(source: str, options: LoadOptions) -> Bundle:
    is_file = _is_checkpoint(source, options.arch)
    labels = _read_labels(options.labels) if options.labels is not None else None
    data = open_data(options.data).source if options.data is not None else None
    events.begin(f"Loading {source}", minor=True)
    from pipeline.models import catalogue, weights

    loaded = _open(source, options, is_file=is_file)
    preprocess = options.preprocess.apply(loaded.preprocess)
    catalogue.require_fit(loaded.model, loaded.architecture, preprocess)
    if labels and len(labels.names) != loaded.architecture.classes:
        raise BadInput(
            f"{options.labels} has {len(labels.names):,} labels, and the model has "
            f"{loaded.architecture.classes:,} outputs. Give one label for each, in the model's order."
        )
    if is_file:
        assumed = [
            flag for name, flag in preprocess.flags().items() if name not in options.preprocess.given()
        ]
        if assumed:
            events.note(
                f"A checkpoint does not say how its images were prepared. Assuming {' '.join(assumed)}."
            )

    origin = str(Path(source).resolve()) if is_file else source
    manifest = Manifest(loaded.architecture, labels or loaded.labels, preprocess, origin, data)
    content = weights.serialise(loaded.model.state_dict())

    def is_same(bundle: Bundle) -> bool:
        old = bundle.manifest
        same_weights = (
            WEIGHTS in old.files and old.files[WEIGHTS].sha256 == hashlib.sha256(content).hexdigest()
        )
        return same_weights and all(
            getattr(old, part) == getattr(manifest, part) for part in ("architecture", "labels", "preprocess")
        )

    name = Path(source).stem if is_file else source.partition("/")[2]
    path = workspace.place_for(name, options.destination.out, options.destination.overwrite, is_same)
    if workspace.is_bundle(path) and not options.destination.overwrite:
        events.note(f"{path} holds this very model already, so its files are kept.")
        bundle = Bundle(path)
        bundle.update(created=now(), data=data or bundle.manifest.data)
    else:
        bundle = Bundle.create(path, manifest)
    if not bundle.is_intact(WEIGHTS):
        weights.store(bundle, content)
    return bundle


def _is_checkpoint(source: str, arch: str | None) -> bool:
    """Tell a file from a hub name, before torch is imported, so that a slip is answered at once."""
    path = Path(source)
    if path.is_file():
        if path.suffix.lower() == ".onnx":
            raise BadInput(f"{source} is an ONNX file. Load the PyTorch checkpoint that it was made from.")
        if not arch:
            raise BadInput(f"Say which architecture {source} holds, as in --arch resnet50 or cifar_resnet20.")
        return True
    if source.startswith(("timm/", "torchvision/")):
        if arch is not None:
            raise BadInput(f"{source} names its own architecture. Leave out --arch.")
        return False
    cause = "is a folder" if path.is_dir() else "does not exist"
    raise BadInput(f"{source} {cause}. Name a checkpoint file, timm/NAME or torchvision/NAME.")


def _open(source: str, options: LoadOptions, *, is_file: bool) -> "Pretrained":
    from pipeline.models import catalogue, checkpoint

    args = options.model_args
    if options.preprocess.size:
        usual, _ = catalogue.describe(str(options.arch) if is_file else source, classes=2)
        args = catalogue.configure(replace(usual, args={}), options.preprocess.size, args).args
    if is_file:
        return checkpoint.load_checkpoint(Path(source), options.arch, args)
    return catalogue.pretrained(source, args)


def _read_labels(source: str) -> Labels:
    is_archive = source.lower().endswith(ARCHIVE_SUFFIXES)
    if Path(source).is_file() and not is_archive:
        return read_labels(Path(source))
    if source not in NAMES and not Path(source).exists():
        raise BadInput(f"The labels '{source}' do not exist. Name a text or JSON file, or a data set.")
    data = open_data(source)
    return data.labels(data.first_of("test", "val").classes)
