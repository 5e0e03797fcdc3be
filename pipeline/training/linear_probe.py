"""Fits a head to the features of a frozen backbone: as the whole training, or before any other weight moves.

A random head's first gradients would distort those features: see Kumar et al., "Fine-Tuning can Distort
Pretrained Features and Underperform Out-of-Distribution" (2022).
"""

import time
from collections.abc import Collection, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pipeline import events
from pipeline.data.dataset import Indices, Targets, are_tags, ranks_within_class, strata
from pipeline.images import augmentation
from pipeline.images.augmentation import AugmentParams
from pipeline.models import heads
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.tasks.base import LabellingTask, ValidationMetrics
from pipeline.training import runtime
from pipeline.training.logistic_regression import Examples, Fit, Solver
from pipeline.training.loop import LabelledFeed
from pipeline.training.settings import TrainSettings

_SAMPLE_BEFORE_FINE_TUNING = 2000
_MAX_SAMPLE = 50_000
_MIN_IMAGES_PER_CLASS = 20
_MIN_VALIDATION_IMAGES = 20
"""Fewer would choose the penalty by chance."""


class HeadFit(NamedTuple):
    penalty: float
    is_penalty_chosen: bool
    images: int
    images_per_s: float
    metrics: ValidationMetrics
    """On the images that it was fitted to."""


class _Sample(NamedTuple):
    indices: Indices
    augment_params: AugmentParams
    copies: int
    """2 if every image appears both as it is and flipped, and otherwise 1."""


def fit_head(
    model: nn.Module,
    head: Collection[str],
    task: LabellingTask,
    training: LabelledFeed,
    validation: LabelledFeed | None,
    settings: TrainSettings,
    group: ProcessGroup,
) -> HeadFit | None:
    """Fit each layer of the head to its inputs by logistic regression. `head` has the state-dict keys.

    With `validation` it uses every image, and chooses the penalty. Returns None if no layer can be fitted.
    """
    share = group.dist.share

    def examples_of(
        batches: Iterable[Tensor], all_targets: Targets, indices: Indices, copies: int, activity: str
    ) -> dict[str, Examples]:
        with runtime.autocast(group.device, settings.precision):
            features = head_inputs(model, head, batches, activity, len(indices))
        features_by_rank, indices_by_rank = zip(*group.all_gather((features, indices)), strict=True)
        gathered = np.concatenate(indices_by_rank)
        targets = torch.from_numpy(all_targets[gathered])
        resamples = settings.balance and not are_tags(all_targets)
        weights = _sample_weights(strata(all_targets), gathered, copies, balance=resamples)
        return {
            name: Examples(
                torch.cat([part[name] for part in features_by_rank if part]),
                targets,
                weights,
                task.image_losses,
            )
            for name in features_by_rank[0]
        }

    sample = _sample_images(training, settings, _MAX_SAMPLE if validation else _SAMPLE_BEFORE_FINE_TUNING)
    indices = sample.indices[share]
    batches = training.feed.tensors(indices, augmentation.select(sample.augment_params, share))
    started = time.perf_counter()
    examples = examples_of(batches, training.targets, indices, sample.copies, "Computing features")
    images_per_s = len(sample.indices) / (time.perf_counter() - started)

    held_out = {}
    if validation and len(validation.targets) >= _MIN_VALIDATION_IMAGES:
        indices = np.arange(len(validation.targets))[share]
        batches = validation.feed.tensors(np.arange(len(indices)))
        held_out = examples_of(batches, validation.targets, indices, 1, "Computing validation features")

    events.begin("Fitting the head", minor=True)
    result = None
    for name, layer_examples in examples.items():
        fit = _fit_layer(model.get_submodule(name), layer_examples, held_out.get(name), group)
        if fit:
            images = len(sample.indices) // sample.copies
            result = HeadFit(
                fit.penalty, bool(held_out), images, images_per_s, _metrics(task, fit, layer_examples)
            )
    return result


def head_inputs(
    model: nn.Module, head: Collection[str], batches: Iterable[Tensor], activity: str, images: int
) -> dict[str, Tensor]:
    """Run the model, and return the average-pooled input of each layer of the head that ran."""
    recorded: dict[str, Tensor] = {}
    done = 0

    def record(name: str, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        features = heads.pooled(inputs[0])
        if name not in recorded:  # in one piece, since a small tensor kept from each batch fragments the heap
            recorded[name] = torch.empty(images, features.shape[1])
        recorded[name][done : done + len(features)] = features

    hooks = [
        model.get_submodule(name).register_forward_pre_hook(partial(record, name))
        for name in heads.layer_names(head)
    ]
    model.eval()  # in which an auxiliary head does not run
    with torch.no_grad():
        for batch in batches:
            events.emit(events.Progress(activity, done, images))
            model(batch)
            done += len(batch)
    for hook in hooks:
        hook.remove()
    return recorded


def _sample_images(training: LabelledFeed, settings: TrainSettings, size: int) -> _Sample:
    rng = np.random.default_rng([settings.seed, 0])
    indices = rng.permutation(len(training.targets))
    if len(indices) > size:
        ranks = ranks_within_class(strata(training.targets)[indices])
        # Large classes fill the room that small ones leave.
        per_class = max(_MIN_IMAGES_PER_CLASS, np.sort(ranks)[size])
        indices = indices[ranks < per_class]
    adds_flips = augmentation.MIRROR in settings.augment and 2 * len(indices) <= _SAMPLE_BEFORE_FINE_TUNING
    copies = 2 if adds_flips else 1
    augment_params = augmentation.draw(settings.augment, copies * len(indices), training.size, rng)
    if adds_flips:
        # The first copy of the sample is not flipped, and the second is.
        augment_params[augmentation.MIRROR] = np.arange(2, dtype=np.int32).repeat(len(indices))
    return _Sample(np.tile(indices, copies), augment_params, copies)


def _sample_weights(all_targets: Indices, sampled: Indices, copies: int, *, balance: bool) -> Tensor:
    """Weight the sample so that its classes have the proportions in which training will draw them."""
    targets = torch.from_numpy(all_targets[sampled])
    class_sizes = np.ones(all_targets.max() + 1) if balance else np.bincount(all_targets)
    weights = torch.from_numpy(class_sizes).float()[targets] / targets.bincount()[targets]
    weights *= len(targets) / copies / weights.sum()  # a flipped copy is no new evidence
    return weights


def _fit_layer(
    layer: nn.Module, examples: Examples, validation: Examples | None, group: ProcessGroup
) -> Fit | None:
    """Fit a linear layer or a 1x1 convolution. Any other layer keeps its weights."""
    if not isinstance(layer, nn.Linear | nn.Conv2d) or layer.weight[0].numel() != examples.features.shape[1]:
        return None

    def solve() -> Fit:
        solver = Solver(examples.to(group.device), len(layer.weight), has_bias=layer.bias is not None)
        fit = solver.fit_best(validation.to(group.device)) if validation else solver.fit()
        return Fit(fit.weight.cpu(), fit.bias.cpu(), fit.penalty)

    fit = group.run_on_rank0(solve)
    with torch.no_grad():
        layer.weight.copy_(fit.weight.view_as(layer.weight))
        if layer.bias is not None:
            layer.bias.copy_(fit.bias)
    return fit


def _metrics(task: LabellingTask, fit: Fit, examples: Examples) -> ValidationMetrics:
    validator = task.validator(examples.targets.numpy())
    validator.add(np.arange(len(examples.targets)), fit.logits(examples.features).numpy())
    return validator.metrics()
