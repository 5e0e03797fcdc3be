"""A new linear head on a backbone that is a graph of operators, and so has no architecture to build."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from pipeline.models import weights
from pipeline.models.capture.program import Program
from pipeline.models.state_dicts import State

HEAD_KEYS = ("new_head.weight", "new_head.bias")
BACKBONE = "backbone."


class GraphClassifier(nn.Module, ABC):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.new_head = nn.Linear(features, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.new_head(self.features(images))
        return logits

    @abstractmethod
    def features(self, images: Tensor) -> Tensor: ...

    @abstractmethod
    def serialize(self, state: State) -> bytes:
        """Return the content of a bundle's model file, with the weights of this state dict."""


class ProgramClassifier(GraphClassifier):
    """The backbone can be trained too, but always runs as in inference: no dropout, and frozen statistics."""

    def __init__(self, backbone: Program, image_shape: tuple[int, ...], classes: int) -> None:
        example = backbone.module()(torch.zeros(2, *image_shape))
        if len(example) != 2:  # as after `view(-1, 400)`, at another size than it was written for
            raise RuntimeError(f"two images give {len(example)} rows of features")
        if example.ndim > 2:  # the input of a convolutional head, or of a linear one over tokens
            backbone = Program(list(backbone.steps), backbone.output, backbone.state)
            backbone.add("mean.dim", [2, 3] if example.ndim == 4 else [1])
        super().__init__(example.shape[-1] if example.ndim == 3 else example.shape[1], classes)
        self.program = backbone
        self.backbone = backbone.module()
        for key in backbone.state:
            owner, _, name = key.rpartition(".")
            # A graph does not say which tensors were parameters, and the others may be statistics or masks.
            if name.endswith(("weight", "bias")) and backbone.state[key].is_floating_point():
                module = self.backbone.get_submodule(owner)
                setattr(module, name, nn.Parameter(getattr(module, name).clone()))

    def features(self, images: Tensor) -> Tensor:
        features: Tensor = self.backbone(images)
        return features

    def parameters_in_order(self) -> list[tuple[str, nn.Parameter]]:
        """Return the backbone's parameters in the order in which it uses them."""
        parameters = dict(self.named_parameters())
        names = [BACKBONE + key for key in self.program.state]
        return [(name, parameters[name]) for name in names if name in parameters]

    def serialize(self, state: State) -> bytes:
        backbone_state = {key: state[BACKBONE + key] for key in self.program.state}
        program = Program(list(self.program.steps), self.program.output, backbone_state)
        program.add("linear.default", *(program.add_weight(key, state[key]) for key in HEAD_KEYS))
        return weights.serialize(program.state, program)
