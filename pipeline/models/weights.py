"""Stores a model's weights in a bundle, and restores the model from them."""

import safetensors.torch
import torch
from torch import nn

from pipeline.bundle.manifest import WEIGHTS, Provenance
from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput, is_out_of_memory, summarize
from pipeline.models import state_dicts
from pipeline.models.capture.program import Program
from pipeline.models.zoo import registry

_PROGRAM_KEY = "program"


def serialize(state: dict[str, torch.Tensor], program: Program | None = None) -> bytes:
    # Copies, because safetensors refuses tensors that share memory or are channels-last.
    tensors = {
        key: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in state.items()
    }
    metadata = {_PROGRAM_KEY: program.to_text()} if program else None
    return safetensors.torch.save(tensors, metadata)


def store(bundle: Bundle, weights: bytes) -> None:
    with bundle.writing(WEIGHTS, Provenance()) as (temporary, _):
        temporary.write_bytes(weights)


def restore(bundle: Bundle) -> nn.Module:
    """Return the bundle's model, on the CPU and in eval mode."""
    path = bundle.verified(WEIGHTS)
    architecture = bundle.manifest.architecture
    try:
        state = safetensors.torch.load_file(path)
        if architecture.is_graph:
            with safetensors.safe_open(path, "pt") as file:
                return Program.from_text(file.metadata()[_PROGRAM_KEY], state).module()
        model = registry.build(architecture)
        state_dicts.load(model, state)
    except (
        safetensors.SafetensorError,
        RuntimeError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        if is_out_of_memory(error):
            raise
        raise BadInput(
            f"{path} does not hold a {architecture.name} ({summarize(error)}). Load or train the model again."
        ) from error
    return model.eval()
