"""A model's weights in a bundle."""

import safetensors.torch
import torch
from torch import nn

from pipeline.bundle import WEIGHTS, Bundle, Recipe
from pipeline.models import catalogue, transfer


def serialise(state: dict[str, torch.Tensor]) -> bytes:
    # Copies, because safetensors refuses tensors that share memory or are channels-last.
    plain = torch.contiguous_format
    return safetensors.torch.save(
        {key: t.to("cpu", memory_format=plain, copy=True) for key, t in state.items()}
    )


def store(bundle: Bundle, weights: bytes) -> None:
    with bundle.writing(WEIGHTS, Recipe()) as (draft, _):
        draft.write_bytes(weights)


def restore(bundle: Bundle) -> nn.Module:
    """The bundle's model, on the CPU and ready for inference."""
    model = catalogue.build(bundle.manifest.architecture)
    transfer.load(model, safetensors.torch.load_file(bundle.verified(WEIGHTS)))
    return model.eval()
