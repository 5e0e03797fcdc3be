"""The models that may stand in for the original: itself at a smaller size, and a student."""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from pipeline.bundle import workspace
from pipeline.bundle.architecture import CAPTURED, ONNX, Architecture
from pipeline.bundle.image_lists import INHERITED
from pipeline.bundle.store import Bundle
from pipeline.compress import batch_norm, smaller_input
from pipeline.compress.input_adapter import InputAdapter
from pipeline.compress.smaller_input import Size
from pipeline.data.dataset import Dataset
from pipeline.data.labels import Labels
from pipeline.errors import Unavailable, summarize
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import Preprocess, PreprocessChanges
from pipeline.models import heads, weights
from pipeline.models.capture import tracing
from pipeline.models.capture.program import Program
from pipeline.models.graph_classifier import HEAD_KEYS
from pipeline.models.zoo import cifar_resnet, registry
from pipeline.onnx_io.ort_session import open_session, run_batches
from pipeline.training.settings import ALL
from stages.compress.options import RESIZE
from stages.load import sources
from stages.train import TrainOptions, graph_backbone, model_init

STUDENT = "student"
_FRACTIONS_OF_SIDE = (3 / 8, 1 / 2, 11 / 16, 27 / 32)
_MAX_SMALL_SIDE = 64
_BATCH_NORM_IMAGES = 4 * batch_norm.BATCH_SIZE
_MIN_PER_CLASS_TO_REFIT = 20
_MODEL = "model"


@dataclass(frozen=True)
class CheapModel:
    """It takes the original's input, and has its classes in its order."""

    method: str
    description: str
    architecture: Architecture
    serialize: Callable[[], bytes]
    """Returns the content of a bundle's model file, with the weights that `module` has then."""
    may_remember: bool
    """Whether its weights may have been trained on the images that the original was."""
    module: nn.Module | None = None
    """None if it is an ONNX model that keeps its head."""
    head_to_fit: tuple[str, ...] = ()


class Family(ABC):
    """One model at several input sizes."""

    sizes: list[Size | None]
    """From the smallest. None is the model's own."""
    first = 0
    """The index of the size to try first."""

    @abstractmethod
    def at(self, size: Size | None) -> CheapModel:
        """Raises Unavailable if there is no such model."""


class SmallerInputs(Family):
    def __init__(self, bundle: Bundle, sample: Dataset, fitting_images: int) -> None:
        """`sample` has the images for batch norm's statistics."""
        self._bundle = bundle
        self._sample = sample.sample(_BATCH_NORM_IMAGES)
        architecture = bundle.manifest.architecture
        self._refits = fitting_images >= _MIN_PER_CLASS_TO_REFIT * architecture.classes
        self._program = None if architecture.is_onnx else _program_of(bundle)
        patch = smaller_input.patch_size(self._program) if self._program else None
        self.sizes = list(_smaller_sizes(bundle.preprocess.size, patch if patch and patch > 4 else None))
        self.first = min(1, len(self.sizes) - 1)

    def at(self, size: Size | None) -> CheapModel:
        assert size is not None
        manifest = self._bundle.manifest
        preprocess = replace(manifest.preprocess, size=size)
        adapter = InputAdapter(manifest.preprocess, preprocess)
        description = f"the original at {_describe(size)}"
        content = self._resized(adapter, size)
        if not self._refits:
            return _as_it_is(RESIZE, description, content, manifest.architecture, adapter, self._bundle)
        classes = manifest.architecture.classes
        if manifest.architecture.is_onnx:
            content = _with_adapter(content, adapter)
            model = graph_backbone.classifier_from(
                content, manifest.architecture, manifest.preprocess, classes
            )

            def serialize() -> bytes:
                return model.serialize(model.state_dict())

            may_remember = not _has_untrained_backbone(self._bundle)
            return CheapModel(
                RESIZE, description, manifest.architecture, serialize, may_remember, model, HEAD_KEYS
            )
        module = _behind(
            adapter, graph_backbone.classifier_from(content, manifest.architecture, preprocess, classes)
        )
        return CheapModel(
            RESIZE,
            description,
            _captured(manifest.architecture),
            partial(_serialize, module, manifest.preprocess),
            may_remember=not _has_untrained_backbone(self._bundle),
            module=module,
            head_to_fit=_inside_model(HEAD_KEYS),
        )

    def _resized(self, adapter: InputAdapter, size: Size) -> bytes:
        """Return the content of a model file that runs on images of this size."""
        manifest = self._bundle.manifest
        refusal = f"The original cannot take {_describe(size)}: its graph is made for one size."
        if self._program is None:
            content = self._bundle.verified(manifest.model_file).read_bytes()
            try:
                session = open_session(_with_adapter(content, adapter))
                logits = run_batches(session, [np.zeros((2, *manifest.preprocess.shape), np.float32)])
            except Exception as error:  # ONNX Runtime's exceptions share no base class
                raise Unavailable(f"{refusal[:-1]} ({summarize(error)[:100]}).") from error
            if logits.shape != (2, manifest.architecture.classes):
                raise Unavailable(refusal)
            return content
        program = smaller_input.resized(
            self._program, manifest.preprocess.size, size, manifest.architecture.classes
        )
        if program is None:
            raise Unavailable(refusal)
        if batch_norm.has_batch_norm(program):
            program = batch_norm.corrected_if_closer(program, adapter(self._images), self._full_size)
        return weights.serialize(program.state, program)

    @cached_property
    def _images(self) -> Tensor:
        feed = open_feed("pillow", self._sample, self._bundle.preprocess, _BATCH_NORM_IMAGES)
        order = np.resize(np.arange(len(self._sample)), _BATCH_NORM_IMAGES)
        return torch.from_numpy(np.asarray(next(feed.batches(order)).checked_images()))

    @cached_property
    def _full_size(self) -> batch_norm.FullSize:
        assert self._program is not None
        return batch_norm.FullSize.of(self._program, self._images)


class Students(Family):
    def __init__(self, bundle: Bundle, source: str, sample: Dataset) -> None:
        self._bundle = bundle
        self._source = source
        self._sample = sample
        self.is_untrained = cifar_resnet.depth_of(source) is not None
        size = bundle.preprocess.size
        if workspace.locate(Path(source)).exists() or sources.is_code(source):
            self.sizes = [None]
        elif max(size) <= _MAX_SMALL_SIDE:
            self.sizes = [size]
        else:
            self.sizes = list(_smaller_sizes(size, None))
            self.first = min(1, len(self.sizes) - 1)

    def at(self, size: Size | None) -> CheapModel:
        manifest = self._bundle.manifest
        labels = manifest.labels or Labels(tuple(map(str, range(manifest.architecture.classes))))
        path = workspace.locate(Path(self._source))
        name = path.name if path.exists() else self._source
        if workspace.is_bundle(path) and Bundle(path).manifest.labels == labels:
            return self._from_bundle(Bundle(path))

        options = TrainOptions(
            arch=self._source if self.is_untrained else None,
            pretrained=None if self.is_untrained else self._source,
            preprocess=PreprocessChanges(size=size),
        )
        torch.manual_seed(0)
        init = model_init.create_new(options, self._sample, labels)
        architecture = init.manifest.architecture
        registry.require_fit(init.model, architecture, init.manifest.preprocess)
        keeps_head = not init.new_head and init.manifest.labels == labels
        head = () if keeps_head else heads.head_of(init.model, architecture)
        adapter = InputAdapter(manifest.preprocess, init.manifest.preprocess)
        module = _behind(adapter, init.model)

        def serialize() -> bytes:
            if architecture.is_onnx:
                return _with_adapter(init.serialize(init.model.state_dict()), adapter)
            return _serialize(module, manifest.preprocess)

        return CheapModel(
            STUDENT,
            f"{name} at {_describe(init.manifest.preprocess.size)}",
            _captured(architecture),
            serialize,
            may_remember=path.exists() or (keeps_head and not self.is_untrained),
            module=module,
            head_to_fit=_inside_model(head),
        )

    def _from_bundle(self, student: Bundle) -> CheapModel:
        """A bundle that has the original's labels needs no new head."""
        adapter = InputAdapter(self._bundle.preprocess, student.preprocess)
        description = f"{student.path.name} at {_describe(student.preprocess.size)}"
        architecture = student.manifest.architecture
        if architecture.is_graph:
            content = student.verified(student.manifest.model_file).read_bytes()
            return _as_it_is(STUDENT, description, content, architecture, adapter, self._bundle)
        module = _behind(adapter, weights.restore(student))
        serialize = partial(_serialize, module, self._bundle.preprocess)
        return CheapModel(
            STUDENT, description, _captured(architecture), serialize, may_remember=True, module=module
        )


def _as_it_is(
    method: str,
    description: str,
    content: bytes,
    architecture: Architecture,
    adapter: InputAdapter,
    original: Bundle,
) -> CheapModel:
    """Return the graph in a model file, with the head that it has."""
    if architecture.is_onnx:
        serialize = partial(_with_adapter, content, adapter)
    else:
        serialize = partial(
            _serialize, _behind(adapter, weights.program_in(content).module()), original.preprocess
        )
    return CheapModel(method, description, _captured(architecture), serialize, may_remember=True)


def _smaller_sizes(size: Size, patch: int | None) -> list[Size]:
    """Return a few sizes below this one, in whole patches or in whole strides of a usual network."""
    step = patch or 2 ** min(max(int(math.log2(min(size))) - 2, 0), 5)
    sizes = [
        (step * math.ceil(size[0] * fraction / step), step * math.ceil(size[1] * fraction / step))
        for fraction in _FRACTIONS_OF_SIDE
    ]
    return [smaller for smaller in dict.fromkeys(sizes) if math.prod(smaller) < math.prod(size)]


def _has_untrained_backbone(bundle: Bundle) -> bool:
    """Whether only the head was trained on the user's images, so that a new head forgets them."""
    manifest = bundle.manifest
    is_frozen = manifest.training is not None and manifest.training["settings"].get("freeze") == ALL
    is_from_hub = not Path(manifest.source or "/").is_absolute()
    return is_frozen and is_from_hub and INHERITED not in manifest.files


def _program_of(bundle: Bundle) -> Program:
    if bundle.manifest.architecture.is_graph:
        return weights.program_in(bundle.verified(bundle.manifest.model_file).read_bytes())
    return tracing.capture(weights.restore(bundle), bundle.preprocess.shape)


def _behind(adapter: InputAdapter, model: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict([("adapter", adapter), (_MODEL, model)]))


def _inside_model(keys: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{_MODEL}.{key}" for key in keys)


def _serialize(module: nn.Module, preprocess: Preprocess) -> bytes:
    program = tracing.capture(module.cpu().eval(), preprocess.shape)
    return weights.serialize(program.state, program)


def _with_adapter(content: bytes, adapter: InputAdapter) -> bytes:
    return bytes(adapter.in_front_of(onnx.load_from_string(content)).SerializeToString())


def _captured(architecture: Architecture) -> Architecture:
    """With its adapter, every model is a graph."""
    prefix = ONNX if architecture.is_onnx else CAPTURED
    return Architecture(prefix + architecture.name.rpartition("/")[2], architecture.classes)


def _describe(size: Size) -> str:
    height, width = size
    return f"{height} px" if height == width else f"{height}x{width} px"
