"""Fits a new head to the pretrained features before any other weight moves.

A random head's first gradients would distort those features: see Kumar et al., "Fine-Tuning can Distort
Pretrained Features and Underperform Out-of-Distribution" (2022).
"""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline import events
from pipeline.data.dataset import Indices, ranks_within_class
from pipeline.feeds.tensors import TensorFeed
from pipeline.images import augmentation
from pipeline.images.augmentation import AugmentParams
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training.loop import LabelledFeed
from pipeline.training.settings import TrainSettings

_SAMPLE_SIZE = 2000
_MIN_IMAGES_PER_CLASS = 20
_L2_PENALTY = 10.0


class _Sample(NamedTuple):
    indices: Indices
    augment_params: AugmentParams
    copies: int
    """2 if every image appears both as it is and flipped, and otherwise 1."""


def fit_head(
    model: nn.Module,
    head: Collection[str],
    training: LabelledFeed,
    settings: TrainSettings,
    group: ProcessGroup,
) -> None:
    """Fit each layer of the head to its inputs by logistic regression. `head` has the state-dict keys."""
    sample = _sample_images(training, settings)
    indices = sample.indices[group.dist.share]
    augment_params = augmentation.select(sample.augment_params, group.dist.share)
    layer_names = sorted({key.rpartition(".")[0] for key in head})
    layer_inputs = _record_inputs(model, layer_names, training.feed, indices, augment_params)

    by_rank = group.all_gather((layer_inputs, training.targets[indices]))
    inputs_by_rank, targets_by_rank = zip(*by_rank, strict=True)
    targets = torch.from_numpy(np.concatenate(targets_by_rank))
    sample_weights = _sample_weights(targets, training.targets, sample.copies, balance=settings.balance)
    for name in layer_names:
        batches = [batch for inputs in inputs_by_rank for batch in inputs[name]]
        if batches:  # an auxiliary head does not run in eval mode
            _fit_layer(model.get_submodule(name), torch.cat(batches), targets, sample_weights, group)


def _sample_images(training: LabelledFeed, settings: TrainSettings) -> _Sample:
    rng = np.random.default_rng([settings.seed, 0])
    shuffled = rng.permutation(len(training.targets))
    per_class = max(_MIN_IMAGES_PER_CLASS, _SAMPLE_SIZE // len(np.unique(training.targets)))
    indices = shuffled[ranks_within_class(training.targets[shuffled]) < per_class]
    adds_flips = augmentation.MIRROR in settings.augment and 2 * len(indices) <= _SAMPLE_SIZE
    copies = 2 if adds_flips else 1
    augment_params = augmentation.draw(settings.augment, copies * len(indices), training.size, rng)
    if adds_flips:
        # The first copy of the sample is not flipped, and the second is.
        augment_params[augmentation.MIRROR] = np.arange(2, dtype=np.int32).repeat(len(indices))
    return _Sample(np.tile(indices, copies), augment_params, copies)


def _record_inputs(
    model: nn.Module, layer_names: list[str], feed: TensorFeed, indices: Indices, params: AugmentParams
) -> dict[str, list[Tensor]]:
    """Run the model on these images, and return each named layer's input batches, average-pooled."""
    recorded: dict[str, list[Tensor]] = {name: [] for name in layer_names}

    def record(name: str, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        features = inputs[0]
        if features.ndim > 2:
            features = features.flatten(2).mean(2)
        recorded[name].append(features.float().cpu())

    hooks = [
        model.get_submodule(name).register_forward_pre_hook(partial(record, name)) for name in layer_names
    ]
    model.eval()
    done = 0
    with torch.no_grad():
        for images in feed.tensors(indices, params):
            events.emit(events.Progress("Fitting the new head", done, len(indices)))
            model(images)
            done += len(images)
    for hook in hooks:
        hook.remove()
    return recorded


def _sample_weights(targets: Tensor, all_targets: Indices, copies: int, *, balance: bool) -> Tensor:
    """Weight the sample so that its classes have the proportions in which training will draw them."""
    class_sizes = np.ones(targets.max() + 1) if balance else np.bincount(all_targets)
    weights = torch.from_numpy(class_sizes).float()[targets] / targets.bincount()[targets]
    weights *= len(targets) / copies / weights.sum()  # a flipped copy is no new evidence
    return weights


def _fit_layer(
    layer: nn.Module, features: Tensor, targets: Tensor, sample_weights: Tensor, group: ProcessGroup
) -> None:
    """Fit a linear layer or a 1x1 convolution. Any other layer keeps its random weights."""
    if not isinstance(layer, nn.Linear | nn.Conv2d) or layer.weight[0].numel() != features.shape[1]:
        return
    weight, bias = group.run_on_rank0(
        lambda: _logistic_regression(
            features.to(group.device),
            targets.to(group.device),
            sample_weights.to(group.device),
            classes=len(layer.weight),
            has_bias=layer.bias is not None,
        )
    )
    with torch.no_grad():
        layer.weight.copy_(weight.view_as(layer.weight))
        if layer.bias is not None:
            layer.bias.copy_(bias)


def _logistic_regression(
    features: Tensor, targets: Tensor, sample_weights: Tensor, *, classes: int, has_bias: bool
) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias."""
    # Standardized, so that one penalty suits features of any magnitude.
    center = features.mean(0) if has_bias else features.new_zeros(features.shape[1])
    scale = (features - center).square().mean().sqrt().clamp(min=1e-6)
    standardized = (features - center) / scale
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=has_bias)
    parameters = [weight, bias] if has_bias else [weight]
    solver = torch.optim.LBFGS(parameters, max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        solver.zero_grad()
        logits = functional.linear(standardized, weight, bias)
        losses = functional.cross_entropy(logits, targets, reduction="none")
        loss = (losses @ sample_weights + _L2_PENALTY * weight.square().sum()) / sample_weights.sum()
        loss.backward()
        return loss

    solver.step(closure)
    # Fold the standardization into the weight and the bias, so that they apply to the raw features.
    unscaled = weight.detach() / scale
    return unscaled.cpu(), (bias.detach() - unscaled @ center).cpu()
