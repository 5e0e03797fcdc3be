"""What a model file takes over from the bundle that it came from."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from pipeline import events, files
from pipeline.bundle import image_lists, lineage, workspace
from pipeline.bundle.image_lists import COMPRESSION, INHERITED, TRAINING, VALIDATION, ImageList
from pipeline.bundle.manifest import FOREIGN_ONNX, Manifest
from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.models.checkpoints import file_kinds
from stages.load.options import LoadOptions


@dataclass(frozen=True)
class Inheritance:
    """It is read into memory, since the new bundle may replace the parent."""

    parent: Manifest | None = None
    description: str = ""
    is_state_dict: bool = False
    """Whether the file has only the weights, of an architecture that can be built by name."""
    is_imported_onnx: bool = False
    """Whether the file is the parent's model.onnx, which has no metadata, unlike its exported files."""
    image_lists: dict[str, ImageList] = field(default_factory=dict)

    @classmethod
    def of(cls, path: Path) -> "Inheritance":
        bundle = lineage.bundle_of(path) if path.is_file() else None
        if bundle is None:
            return cls()
        workspace.note_if_cascade(bundle)
        names = image_lists.inheritable(bundle, TRAINING, VALIDATION, INHERITED, COMPRESSION)
        kept = "settings and its record of the training images are" if TRAINING in names else "settings are"
        is_onnx_file = file_kinds.kind_of(path) == file_kinds.ONNX
        if bundle.manifest.compression and not is_onnx_file:
            raise BadInput(f"{path} is only part of a compressed model. Name its bundle, {bundle.path}.")
        imported = bundle.manifest.files.get(FOREIGN_ONNX)
        return cls(
            parent=bundle.manifest,
            description=f"{path} comes from the bundle {bundle.path}, whose {kept} kept.",
            is_state_dict=not is_onnx_file and not bundle.manifest.architecture.is_graph,
            is_imported_onnx=imported is not None and imported.sha256 == files.sha256(path),
            image_lists={name: ImageList.read(bundle, name) for name in names},
        )

    def announce(self) -> None:
        if self.parent:
            events.note(self.description)

    def fill_in(self, options: LoadOptions) -> LoadOptions:
        """Return the options with what the file does not say of itself. The user's flags win."""
        if self.parent is None or not (self.is_state_dict or self.is_imported_onnx):
            return options
        architecture = self.parent.architecture
        preprocess = options.preprocess.apply(self.parent.preprocess)
        options = replace(options, preprocess=PreprocessChanges(**vars(preprocess)))
        if self.is_imported_onnx or options.weights or options.arch not in (None, architecture.name):
            return options
        return replace(options, arch=architecture.name, model_args=architecture.args | options.model_args)

    def complete(self, manifest: Manifest) -> Manifest:
        """Return the manifest with the parent's labels and data, where it has none of its own."""
        if self.parent is None:
            return manifest
        with_data = manifest if manifest.data else self.parent
        labels = manifest.labels or self.parent.labels
        return replace(manifest, labels=labels, data=with_data.data, columns=with_data.columns)

    def store(self, bundle: Bundle) -> None:
        for list_name, image_list in self.image_lists.items():
            image_list.store(bundle, list_name)
