"""Converts a model to channels-last, in which convolutions are faster on both CPUs and GPUs."""

import torch
from torch import nn

_MIN_SAFE_CHANNELS = 8


def to_channels_last(model: nn.Module, device: torch.device) -> None:
    """Move and convert the model in place. `model.to(memory_format=...)` would fail on a 3-D convolution."""
    model.to(device)
    for module in model.modules():
        if device.type == "cpu" and _crashes_onednn(module):
            module.register_forward_pre_hook(lambda _, inputs: (inputs[0].contiguous(),))
            continue
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.ndim == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)


def _crashes_onednn(module: nn.Module) -> bool:
    """In channels-last, a strided 1 x 1 convolution of few channels (MobileOne's stem) corrupts memory."""
    return (
        isinstance(module, nn.Conv2d)
        and module.kernel_size == (1, 1)
        and max(module.stride) > 1
        and module.in_channels < _MIN_SAFE_CHANNELS
    )
