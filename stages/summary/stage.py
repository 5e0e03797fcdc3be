"""`pipe summary`: a model's layers, shapes, parameters and multiply-adds."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.bundle import workspace
from pipeline.bundle.architecture import Architecture
from pipeline.bundle.manifest import WEIGHTS
from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput
from pipeline.images.preprocessing import Preprocess
from stages.summary.options import SummaryOptions

if TYPE_CHECKING:
    from pipeline.models.layers import LayerSummary


@dataclass(frozen=True)
class Summary:
    architecture: Architecture
    preprocess: Preprocess
    layers: list["LayerSummary"]

    @property
    def parameters(self) -> int:
        return sum(layer.parameters for layer in self.layers)

    @property
    def multiply_adds(self) -> int:
        return sum(layer.multiply_adds for layer in self.layers)


def summary(source: str | None, options: SummaryOptions) -> Summary:
    """Summarize a bundle, a checkpoint or a named architecture. No weights are downloaded."""
    architecture, default_preprocess = _describe(source, options)
    if architecture.is_graph:
        return _summarize_graph(workspace.open_bundle(Path(source) if source else None), options)
    from pipeline.models import blocks, heads, layers
    from pipeline.models.zoo import registry

    preprocess = options.preprocess.apply(default_preprocess)
    architecture = registry.configure(architecture, preprocess.size, options.model_args)
    architecture = replace(architecture, classes=options.classes or architecture.classes)
    model = registry.build(architecture)
    registry.require_fit(model, architecture, preprocess)
    block_numbers = blocks.block_numbers(model, heads.new_layers(model, architecture))
    return Summary(architecture, preprocess, layers.trace(model, preprocess.shape, block_numbers))


def _summarize_graph(bundle: Bundle, options: SummaryOptions) -> Summary:
    """Summarize a model that has no PyTorch modules, from the layers of its ONNX file."""
    import onnx

    from pipeline.int8.graph import Graph
    from pipeline.models.layers import LayerSummary
    from pipeline.precisions.variants import FP32_ONNX
    from stages.common.context import Context

    if options != SummaryOptions():
        raise BadInput(
            f"{bundle.manifest.architecture.name} is a fixed graph. Leave out the flags that change it."
        )
    workspace.note_if_cascade(bundle)
    graph = Graph(onnx.load(Context(bundle).artifacts.onnx(FP32_ONNX).path))
    block_of = {} if bundle.manifest.architecture.is_onnx else _blocks_of_captured(bundle)
    rows = []
    for layer in graph.layers:
        shape = [side or 1 for side in graph.shapes.get(layer.output, ())]  # the dynamic batch counts as 1
        parameters = layer.weight.size
        if layer.bias.any():  # a layer without a bias is given one of zeros
            parameters += layer.bias.size
        block = block_of.get(layer.name.partition("#")[0])
        rows.append(
            LayerSummary(
                layer.name, layer.node.op_type, shape or None, parameters, layer.multiply_adds, block
            )
        )
    return Summary(bundle.manifest.architecture, bundle.preprocess, rows)


def _blocks_of_captured(bundle: Bundle) -> dict[str, int]:
    """Return the block in which --freeze counts each layer, by the layer's name."""
    from pipeline.models import blocks, weights
    from pipeline.models.capture import surgery
    from pipeline.models.graph_classifier import BACKBONE, HEAD_KEYS, ProgramClassifier

    program = weights.program_in(bundle.verified(WEIGHTS).read_bytes())
    backbone = surgery.without_head(program) or surgery.pruned(program)
    model = ProgramClassifier(backbone, bundle.preprocess.shape, bundle.manifest.architecture.classes)
    numbers = blocks.block_numbers(model, HEAD_KEYS)
    return {key.removeprefix(BACKBONE).rpartition(".")[0]: block for key, block in numbers.items()}


def _describe(source: str | None, options: SummaryOptions) -> tuple[Architecture, Preprocess]:
    path = workspace.locate(Path(source)) if source else None
    is_file = path is not None and path.is_file()
    if source and options.arch and not is_file:
        raise BadInput(f"Both {source} and --arch {options.arch} are named. Name one.")
    if (path and path.is_dir()) or not (source or options.arch):
        manifest = workspace.open_bundle(path).manifest
        return manifest.architecture, manifest.preprocess
    containing_bundle = workspace.bundle_containing(path) if path else None
    if containing_bundle:
        return _describe(str(containing_bundle), replace(options, arch=None))
    from pipeline.models.checkpoints import checkpoint
    from pipeline.models.zoo import registry

    if path and is_file:
        loaded = checkpoint.load_checkpoint(path, options.arch, options.model_args)
        return loaded.architecture, loaded.preprocess
    name = str(source or options.arch)
    if "/" in name and name.partition("/")[0] not in registry.HUBS:
        raise BadInput(f"{name} does not exist. Name a bundle, a checkpoint or an architecture.")
    default_classes = 10 if name.startswith("cifar_resnet") else 1000
    return registry.describe(name, default_classes)
