"""One pass over the validation set, shared among the ranks."""

from collections.abc import Iterable
from threading import Event

import numpy as np
import torch
from torch import Tensor, nn

from pipeline import events
from pipeline.data.dataset import Indices
from pipeline.errors import CheckFailed
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.tasks.base import TrainingTask, ValidationMetrics, Validator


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
    for images in batches:
        events.emit(events.Progress(activity, done, len(indices)))
        with torch.no_grad():
            outputs = task.validation_outputs(model, images).cpu().numpy()
        is_finite = bool(np.isfinite(outputs).all())
        if stop.is_set() or not is_finite:
            break
        validator.add(indices[done : done + len(outputs)], outputs)
        done += len(outputs)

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
