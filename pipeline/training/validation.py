"""One pass over the validation set, shared among the ranks."""

from collections.abc import Iterable, Iterator
from itertools import islice
from threading import Event

import numpy as np
import torch
from torch import Tensor, nn

from pipeline import events
from pipeline.data.dataset import Indices
from pipeline.errors import CheckFailed
from pipeline.images.preprocessing import Floats
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.tasks.base import TrainingTask, ValidationMetrics, Validator
from pipeline.training import runtime

_BATCHES_BETWEEN_GPU_SYNCS = 50  # reading the outputs makes the host wait for the GPU


class Diverged(CheckFailed):
    """The loss, the weights or the outputs are no longer finite."""


def validate_model(
    model: nn.Module,
    task: TrainingTask,
    batches: Iterable[Tensor],
    targets: Indices,
    group: ProcessGroup,
    *,
    stop: Event,
    activity: str,
    precision: str = "fp32",
) -> ValidationMetrics | None:
    """Return the metrics over all ranks, or None if any rank was asked to stop.

    `targets` are those of the whole set, and `batches` have only this rank's share.
    """
    group.broadcast_buffers(model)
    model.eval()
    indices = np.arange(len(targets))[group.dist.share]
    validator = task.validator(targets)
    done = 0
    is_finite = True
    events.emit(events.Progress(activity, done, len(indices)))
    for outputs in _outputs_on_host(model, task, iter(batches), group.device, precision):
        is_finite = bool(np.isfinite(outputs).all())
        if stop.is_set() or not is_finite:
            break
        validator.add(indices[done : done + len(outputs)], outputs)
        done += len(outputs)
        events.emit(events.Progress(activity, done, len(indices)))

    is_complete = done == len(indices)
    by_rank = group.all_gather((validator, is_finite, is_complete))
    validators, finite_by_rank, complete_by_rank = zip(*by_rank, strict=True)
    if not all(finite_by_rank):
        raise Diverged
    if not all(complete_by_rank):
        return None
    merged: Validator = validators[0]
    for other in validators[1:]:
        merged.merge(other)
    return merged.metrics()


def _outputs_on_host(
    model: nn.Module, task: TrainingTask, batches: Iterator[Tensor], device: torch.device, precision: str
) -> Iterator[Floats]:
    """Yield the outputs of each batch or, on a GPU, of many batches at once."""

    def run(images: Tensor) -> Tensor:
        with torch.no_grad(), runtime.autocast(device, precision):
            return task.validation_outputs(model, images).float()

    at_once = _BATCHES_BETWEEN_GPU_SYNCS if device.type == "cuda" else 1
    while outputs := [run(images) for images in islice(batches, at_once)]:
        yield torch.cat(outputs).cpu().numpy()
