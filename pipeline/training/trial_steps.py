"""Steps that are run before training, to inspect the model or to capture it. They leave it as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pipeline import events
from pipeline.errors import is_out_of_memory, summarize
from pipeline.tasks.base import Forward
from pipeline.training import runtime


def has_unused_parameters(model: nn.Module, loss: Callable[[], Tensor]) -> bool:
    """Whether a trainable parameter gets no gradient from `loss`. DDP must then be told to look for them."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with _keeping_buffers(model):
        gradients = torch.autograd.grad(loss(), parameters, allow_unused=True)
    return any(gradient is None for gradient in gradients)


def as_cuda_graph(model: nn.Module, images: Tensor, precision: str) -> Forward:
    """Return the model with its forward and backward passes replayed as CUDA graphs, if it can be captured.

    The result takes only batches of the shape of `images`. It shares the model's parameters and buffers.
    """
    try:
        with (
            _keeping_buffers(model),
            runtime.autocast(images.device, precision, caches_weights=False),  # a cached cast would go stale
            torch.cuda.stream(torch.cuda.current_stream()),  # a failed capture does not restore the stream
        ):
            graphed: Forward = torch.cuda.make_graphed_callables(  # type: ignore[assignment]
                _Wrapper(model), (images,), allow_unused_input=True
            )
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        events.note(
            f"Training runs with no CUDA graph, as the model cannot be captured ({summarize(error)})."
        )
        return model
    return graphed


class _Wrapper(nn.Module):
    """Capturing replaces a module's `forward`, and the model's own must remain for validation."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        return self.model(images)


@contextmanager
def _keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Undo what the steps inside do to batch norm's statistics. In place, as a graph holds the addresses."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        with torch.no_grad():
            for buffer, values in saved:
                buffer.copy_(values)
