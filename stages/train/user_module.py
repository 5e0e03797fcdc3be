"""Training a module that the caller holds. The bundle keeps it captured, and so needs none of its code."""

import copy

import numpy as np
import torch
from torch import nn

from pipeline.bundle.architecture import CAPTURED, Architecture
from pipeline.bundle.manifest import Manifest
from pipeline.data.labels import Labels
from pipeline.errors import BadInput
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.models import state_dicts, weights
from pipeline.models.capture import custom_model, probing


def manifest_of(module: nn.Module, labels: Labels, changes: PreprocessChanges) -> Manifest:
    model = copy.deepcopy(module)
    program, preprocess, classes = custom_model.from_module(model, changes)
    if classes != len(labels.names):
        raise BadInput(
            f"The model has {classes:,} outputs, and the data {len(labels.names):,} classes. Fit its head to "
            "them."
        )
    images = torch.from_numpy(probing.images_for(preprocess))
    try:  # capturing makes up for much that the loss cannot
        with torch.no_grad():
            gives_logits = np.allclose(model(images), program.module()(images), rtol=1e-3, atol=1e-4)
    except (RuntimeError, TypeError, ValueError):
        gives_logits = False
    if not gives_logits:
        raise BadInput(
            "To be trained, a model must take three channels and return bare logits. Change its forward."
        )
    return Manifest(Architecture(CAPTURED + type(module).__name__, classes), labels, preprocess)


def serialize(module: nn.Module, manifest: Manifest, state: state_dicts.State) -> bytes:
    state_dicts.load(model := copy.deepcopy(module), state)
    with torch.random.fork_rng():  # or a resumed run would draw other numbers
        program, _, _ = custom_model.from_module(model, PreprocessChanges(**vars(manifest.preprocess)))
    return weights.serialize(program.state, program)
