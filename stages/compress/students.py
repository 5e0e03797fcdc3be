"""A student: another, smaller model, with the original's classes."""

from pathlib import Path

import torch

from pipeline.bundle import workspace
from pipeline.bundle.store import Bundle
from pipeline.compress.input_adapter import InputAdapter
from pipeline.compress.smaller_input import Size, patch_size_of_module
from pipeline.data.dataset import Dataset
from pipeline.data.labels import Labels
from pipeline.errors import BadInput
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.models import heads, weights
from pipeline.models.zoo import cifar_resnet, registry
from stages.compress.cheap_models import (
    CheapModel,
    Family,
    adapted,
    as_graph,
    as_it_is,
    describe_size,
    inside_model,
    smaller_sizes,
)
from stages.compress.options import CONVOLUTIONAL_STUDENT, SELF_SUPERVISED_STUDENT
from stages.load import sources
from stages.train import TrainOptions, model_init

STUDENT = "student"
_MAX_SMALL_SIDE = 64
_MIN_SIDE_FOR_PATCHES = 192


def default_students(original: Bundle, *, can_fit_head: bool) -> list[str]:
    """DINOv2 knows more kinds of image than ResNet-18, but has no head, and is too slow for small ones."""
    is_its_own_student = original.manifest.source == SELF_SUPERVISED_STUDENT
    is_small = max(original.preprocess.size) < _MIN_SIDE_FOR_PATCHES
    if is_its_own_student or is_small or not can_fit_head:
        return [CONVOLUTIONAL_STUDENT]
    return [CONVOLUTIONAL_STUDENT, SELF_SUPERVISED_STUDENT]


class Students(Family):
    def __init__(self, bundle: Bundle, source: str, sample: Dataset) -> None:
        """Raises PipeError if a hub's model cannot be loaded."""
        self._bundle = bundle
        self._source = source
        self._sample = sample
        self._labels = bundle.manifest.labels or Labels(
            tuple(map(str, range(bundle.manifest.architecture.classes)))
        )
        self.is_untrained = cifar_resnet.depth_of(source) is not None
        size = bundle.preprocess.size
        if workspace.locate(Path(source)).exists() or sources.is_code(source):
            self.sizes = [None]
        elif source.startswith((".", "/", "~")):
            raise BadInput(f"--student {source} does not exist. Name a bundle, a file or a hub model.")
        elif max(size) <= _MAX_SMALL_SIDE:
            self.sizes = [size]
        else:
            patch = patch_size_of_module(self._create(None).model)
            self.sizes = list(smaller_sizes(size, patch))
            # At half the side, even a small transformer costs about half as much as ResNet-50.
            self.first = 0 if patch else min(1, len(self.sizes) - 1)

    def require_usable(self, *, is_distilled: bool) -> None:
        """Raise BadInput now, and not after the original has been run."""
        if self.is_untrained and not is_distilled:
            raise BadInput(f"{self._source} has no weights until it is distilled. Add distill to --method.")
        self.at(self.sizes[self.first])

    def at(self, size: Size | None) -> CheapModel:
        manifest = self._bundle.manifest
        path = workspace.locate(Path(self._source))
        name = path.name if path.exists() else self._source
        if workspace.is_bundle(path) and Bundle(path).manifest.labels == self._labels:
            return self._from_bundle(Bundle(path))

        init = self._create(size)
        architecture = init.manifest.architecture
        registry.require_fit(init.model, architecture, init.manifest.preprocess)
        keeps_head = not init.new_head and init.manifest.labels == self._labels
        head = () if keeps_head else heads.head_of(init.model, architecture)
        adapter = InputAdapter(manifest.preprocess, init.manifest.preprocess)
        module, serialize = adapted(init.model, adapter, manifest.preprocess)
        return CheapModel(
            STUDENT,
            f"{name} at {describe_size(init.manifest.preprocess.size)}",
            as_graph(architecture),
            serialize,
            may_remember=path.exists() or (keeps_head and not self.is_untrained),
            module=module,
            head_to_fit=inside_model(head),
        )

    def _create(self, size: Size | None) -> model_init.ModelInit:
        options = TrainOptions(
            arch=self._source if self.is_untrained else None,
            pretrained=None if self.is_untrained else self._source,
            preprocess=PreprocessChanges(size=size),
        )
        torch.manual_seed(0)
        return model_init.create_new(options, self._sample, self._labels)

    def _from_bundle(self, student: Bundle) -> CheapModel:
        """A bundle that has the original's labels needs no new head."""
        adapter = InputAdapter(self._bundle.preprocess, student.preprocess)
        description = f"{student.path.name} at {describe_size(student.preprocess.size)}"
        architecture = student.manifest.architecture
        if architecture.is_graph:
            content = student.verified(student.manifest.model_file).read_bytes()
            return as_it_is(STUDENT, description, content, architecture, adapter, self._bundle)
        module, serialize = adapted(weights.restore(student), adapter, self._bundle.preprocess)
        return CheapModel(
            STUDENT, description, as_graph(architecture), serialize, may_remember=True, module=module
        )
