"""A model that may stand in for the original, and how one is made to take the original's input."""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import onnx
from torch import nn

from pipeline.bundle.architecture import CAPTURED, ONNX, Architecture
from pipeline.bundle.store import Bundle
from pipeline.compress.input_adapter import InputAdapter
from pipeline.compress.smaller_input import Size
from pipeline.images.preprocessing import Preprocess
from pipeline.models import weights
from pipeline.models.capture import tracing
from pipeline.training.onnx_classifier import OnnxClassifier

_FRACTIONS_OF_SIDE = (3 / 8, 1 / 2, 11 / 16, 27 / 32)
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
    """None if it is a fixed graph that keeps its head."""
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


def adapted(
    model: nn.Module, adapter: InputAdapter, given: Preprocess
) -> tuple[nn.Module, Callable[[], bytes]]:
    """Return the model behind its adapter, and the function that serializes the two."""
    module = nn.Sequential(OrderedDict([("adapter", adapter), (_MODEL, model)]))

    def serialize() -> bytes:
        if isinstance(model, OnnxClassifier):
            return _onnx_with_adapter(model.serialize(model.state_dict()), adapter)
        program = tracing.capture(module.cpu().eval(), given.shape)
        return weights.serialize(program.state, program)

    return module, serialize


def as_it_is(
    method: str,
    description: str,
    content: bytes,
    architecture: Architecture,
    adapter: InputAdapter,
    original: Bundle,
) -> CheapModel:
    """Return the graph in a model file, with the head that it has."""
    cheap = partial(CheapModel, method, description, as_graph(architecture), may_remember=True)
    if architecture.is_onnx:
        return cheap(partial(_onnx_with_adapter, content, adapter))
    _, serialize = adapted(weights.program_in(content).module(), adapter, original.preprocess)
    return cheap(serialize)


def smaller_sizes(size: Size, patch: int | None) -> list[Size]:
    """Return a few sizes below this one, in whole patches or in whole strides of a usual network."""
    step = patch or 2 ** min(max(int(math.log2(min(size))) - 2, 0), 5)
    sizes = [
        (step * math.ceil(size[0] * fraction / step), step * math.ceil(size[1] * fraction / step))
        for fraction in _FRACTIONS_OF_SIDE
    ]
    return [smaller for smaller in dict.fromkeys(sizes) if math.prod(smaller) < math.prod(size)]


def inside_model(keys: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{_MODEL}.{key}" for key in keys)


def _onnx_with_adapter(content: bytes, adapter: InputAdapter) -> bytes:
    return bytes(adapter.in_front_of(onnx.load_from_string(content)).SerializeToString())


def as_graph(architecture: Architecture) -> Architecture:
    """With its adapter, every model is a graph."""
    prefix = ONNX if architecture.is_onnx else CAPTURED
    return Architecture(prefix + architecture.name.rpartition("/")[2], architecture.classes)


def describe_size(size: Size) -> str:
    height, width = size
    return f"{height} px" if height == width else f"{height}x{width} px"
