"""Backbones that are graphs of operators: transformers' models, a user's class, captured and ONNX models."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pipeline import events
from pipeline.bundle import workspace
from pipeline.bundle.architecture import CAPTURED, Architecture
from pipeline.bundle.manifest import FOREIGN_ONNX, Manifest
from pipeline.bundle.store import Bundle
from pipeline.data.labels import Labels
from pipeline.errors import BadInput, reject_flags
from pipeline.images.preprocessing import Preprocess
from pipeline.models import weights
from pipeline.models.capture import surgery
from pipeline.models.checkpoints import file_kinds
from pipeline.models.graph_classifier import GraphClassifier, ProgramClassifier
from pipeline.models.zoo import transformers_backbone
from stages.load import sources
from stages.load.inheritance import Inheritance
from stages.load.options import LoadOptions
from stages.train import defaults
from stages.train.options import TrainOptions


@dataclass(frozen=True)
class GraphBackbone:
    name: str
    """The architecture's name in the new bundle."""
    source: str
    preprocess: Preprocess
    with_head: Callable[[int], GraphClassifier]
    """Makes the model, with a random head for this many classes."""
    bundle: Manifest | None = None
    """The manifest of the bundle that it is from."""

    def manifest(self, labels: Labels) -> Manifest:
        return Manifest(Architecture(self.name, len(labels.names)), labels, self.preprocess, self.source)


def open_backbone(source: str, options: TrainOptions, labels: Labels) -> GraphBackbone | None:
    """Return the backbone that --pretrained names, or None if that has an architecture to build."""
    path = workspace.locate(Path(source))
    bundle_path = workspace.bundle_containing(path.parent if path.name == FOREIGN_ONNX else path)
    if bundle_path:
        bundle = Bundle(bundle_path)
        return _of_bundle(bundle, path, options) if bundle.manifest.architecture.is_graph else None
    hub_name = sources.transformers_name(source)
    if hub_name:
        return _of_transformers(hub_name, source, options)
    is_graph_file = path.is_file() and file_kinds.kind_of(path) in (file_kinds.ONNX, file_kinds.EXPORTED)
    if is_graph_file or sources.is_code(source):
        return _of_loaded(source, options, labels)
    return None


def classifier_from(
    content: bytes, architecture: Architecture, preprocess: Preprocess, classes: int
) -> GraphClassifier:
    """Return the model in the content of a bundle's model file, with a random head in place of its own."""
    if architecture.is_onnx:
        return _from_onnx(content, preprocess, classes)
    program = weights.program_in(content)
    backbone = surgery.without_head(program)
    if backbone is None:
        _note_headless(architecture.classes)
    try:
        return ProgramClassifier(backbone or surgery.pruned(program), preprocess.shape, classes)
    except RuntimeError as error:
        raise _wrong_size(preprocess) from error


def _from_onnx(content: bytes, preprocess: Preprocess, classes: int) -> GraphClassifier:
    import onnx

    from pipeline.convert import onnx_head
    from pipeline.onnx_io.graphs import shapes_in
    from pipeline.training.onnx_classifier import OnnxClassifier

    model = onnx.load_from_string(content)
    if shapes_in(model.graph)[model.graph.input[0].name][2:] != preprocess.size:
        raise _wrong_size(preprocess)
    head = onnx_head.find_head(model)
    classifier = OnnxClassifier(onnx_head.backbone_of(model, head), preprocess.shape, classes)
    if head is None:
        _note_headless(classifier.new_head.in_features)
    return classifier


def _note_headless(outputs: int) -> None:
    events.note(
        f"The model ends in no linear layer to replace, so the new head reads its {outputs:,} outputs."
    )


def _wrong_size(preprocess: Preprocess) -> BadInput:
    return BadInput(f"The model's graph cannot take {preprocess.flags()['size']}. Leave out --size.")


def _of_bundle(bundle: Bundle, path: Path, options: TrainOptions) -> GraphBackbone:
    manifest = bundle.manifest
    workspace.note_if_cascade(bundle)
    _reject_model_flags(options)
    if path.is_file() and path.name != manifest.model_file:
        raise BadInput(f"{path} does not hold the model's graph. Use --pretrained {bundle.path}.")
    preprocess = options.preprocess.apply(bundle.preprocess)
    content = bundle.verified(manifest.model_file).read_bytes()
    with_head = partial(classifier_from, content, manifest.architecture, preprocess)
    return GraphBackbone(manifest.architecture.name, str(path.resolve()), preprocess, with_head, manifest)


def _of_transformers(name: str, source: str, options: TrainOptions) -> GraphBackbone:
    _reject_model_flags(options)
    model, published = transformers_backbone.load(name)
    preprocess = options.preprocess.apply(defaults.without_center_crop(published))
    program = transformers_backbone.capture(source, model, preprocess)
    origin = name if Path(name).is_absolute() else source
    with_head = partial(ProgramClassifier, program, preprocess.shape)
    return GraphBackbone(CAPTURED + Path(name).name, origin, preprocess, with_head)


def _of_loaded(source: str, options: TrainOptions, labels: Labels) -> GraphBackbone:
    """Load the model as `pipe load` would."""
    load_options = LoadOptions(
        arch=options.arch,
        labels=labels.names,  # with any labels, a model of one raw logit is accepted
        preprocess=options.preprocess,
        model_args=options.model_args,
        weights=options.weights,
    )
    inheritance = Inheritance.of(options.weights or Path(source))
    model_source = sources.identify(source, inheritance.fill_in(load_options))
    inheritance.announce()
    loaded = model_source.open()
    loaded.warn_of_assumptions()
    with_head = partial(classifier_from, loaded.content, loaded.architecture, loaded.preprocess)
    return GraphBackbone(loaded.architecture.name, model_source.origin, loaded.preprocess, with_head)


def _reject_model_flags(options: TrainOptions) -> None:
    reject_flags(
        f"to other models, and not to {options.pretrained}",
        arch=options.arch,
        model_arg=options.model_args or None,
    )
