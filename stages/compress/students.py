"""A student: another, smaller model, with the original's classes."""

from pathlib import Path

import torch

from pipeline.bundle import workspace
from pipeline.bundle.store import Bundle
from pipeline.compress.input_adapter import InputAdapter
from pipeline.compress.smaller_input import Size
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
from stages.load import sources
from stages.train import TrainOptions, model_init

STUDENT = "student"
_MAX_SMALL_SIDE = 64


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
            self.sizes = list(smaller_sizes(size, None))
            self.first = min(1, len(self.sizes) - 1)

    def require_usable(self, *, is_distilled: bool) -> None:
        """Raise BadInput now, and not after the original has been run."""
        if self.is_untrained and not is_distilled:
            raise BadInput(f"{self._source} has no weights until it is distilled. Add distill to --method.")
        if self._source.startswith((".", "/", "~")) and self.sizes != [None]:
            raise BadInput(f"--student {self._source} does not exist. Name a bundle, a file or a hub model.")
        self.at(self.sizes[self.first])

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
