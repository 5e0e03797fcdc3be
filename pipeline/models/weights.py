"""Stores a model's weights in a bundle, and restores the model from them."""

import json

import safetensors.torch
import torch
from torch import nn

from pipeline.bundle.manifest import WEIGHTS
from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput, is_out_of_memory, summarize
from pipeline.models import state_dicts
from pipeline.models.capture.program import Program
from pipeline.models.zoo import registry

_PROGRAM_KEY = "program"
_LENGTH_BYTES = 8


def serialize(state: dict[str, torch.Tensor], program: Program | None = None) -> bytes:
    # Copies, because safetensors refuses tensors that share memory or are channels-last.
    tensors = {
        key: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in state.items()
    }
    metadata = {_PROGRAM_KEY: program.to_text()} if program else None
    return safetensors.torch.save(tensors, metadata)


def program_in(content: bytes) -> Program:
    """Return the program in a captured model's weights file. safetensors reads metadata only from a path."""
    state = safetensors.torch.load(content)
    header_end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    metadata = json.loads(content[_LENGTH_BYTES:header_end])["__metadata__"]
    return Program.from_text(metadata[_PROGRAM_KEY], state)


def restore(bundle: Bundle) -> nn.Module:
    """Return the bundle's model, on the CPU and in eval mode."""
    path = bundle.verified(WEIGHTS)
    architecture = bundle.manifest.architecture
    try:
        if architecture.is_graph:
            return program_in(path.read_bytes()).module()
        model = registry.build(architecture)
        state_dicts.load(model, safetensors.torch.load_file(path))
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
