"""Fits a new head to the pretrained features before any other weight moves.

A random head's first gradients would undo those features: see Kumar et al., "Fine-Tuning can Distort
Pretrained Features and Underperform Out-of-Distribution" (2022).
"""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline import events
from pipeline.data.dataset import ranks_within_class
from pipeline.images import augmentation
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training.loop import Labelled
from pipeline.training.settings import TrainSettings

_IMAGES, _FEWEST_PER_CLASS = 2000, 20
_PENALTY = 10.0


def fit_head(
    model: nn.Module, head: Collection[str], training: Labelled, settings: TrainSettings, team: ProcessGroup
) -> None:
    """`head` names the new parameters. Each layer among them gets a logistic regression on its inputs."""
    random = np.random.default_rng([settings.seed, 0])
    shuffled = random.permutation(len(training.targets))
    each = max(_FEWEST_PER_CLASS, _IMAGES // len(np.unique(training.targets)))
    chosen = shuffled[ranks_within_class(training.targets[shuffled]) < each]
    both_ways = augmentation.MIRROR in settings.augment and 2 * len(chosen) <= _IMAGES
    chosen = np.tile(chosen, 1 + both_ways)
    draws = augmentation.draw(settings.augment, len(chosen), training.size, random)
    if both_ways:
        draws[augmentation.MIRROR] = np.arange(2, dtype=np.int32).repeat(len(chosen) // 2)
    mine = team.dist.share

    layers = {name: model.get_submodule(name) for name in sorted({key.rpartition(".")[0] for key in head})}
    inputs: dict[str, list[Tensor]] = {name: [] for name in layers}
    hooks = [
        layer.register_forward_pre_hook(lambda _, x, name=name: inputs[name].append(_pooled(x[0])))  # type: ignore[misc]
        for name, layer in layers.items()
    ]
    model.eval()
    done = 0
    with torch.no_grad():
        for images in training.feed.tensors(chosen[mine], augmentation.select(draws, mine)):
            events.emit(events.Progress("Fitting the new head", done, len(chosen[mine])))
            model(images)
            done += len(images)
    for hook in hooks:
        hook.remove()

    shares = team.all_gather((inputs, training.targets[chosen[mine]]))
    targets = torch.from_numpy(np.concatenate([share[1] for share in shares]))
    # Each image stands for as many as the training loop will show of its kind.
    wanted = np.ones(targets.max() + 1) if settings.balance else np.bincount(training.targets)
    weights = torch.from_numpy(wanted).float()[targets] / targets.bincount()[targets]
    weights *= len(targets) / (1 + both_ways) / weights.sum()  # a mirrored copy is no new evidence
    for name, layer in layers.items():
        features = [batch for share in shares for batch in share[0][name]]
        if features and _is_plain(layer, features[0].shape[1]):  # an auxiliary head does not run in eval
            _regress(layer, torch.cat(features), targets, weights, team)


def _pooled(features: Tensor) -> Tensor:
    return (features.flatten(2).mean(2) if features.ndim > 2 else features).float().cpu()


def _is_plain(layer: nn.Module, features: int) -> bool:
    return isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight[0].numel() == features


def _regress(
    layer: nn.Module, features: Tensor, targets: Tensor, weights: Tensor, team: ProcessGroup
) -> None:
    assert isinstance(layer, nn.Linear | nn.Conv2d)
    problem = (tensor.to(team.device) for tensor in (features, targets, weights))
    weight, bias = team.run_on_rank0(
        lambda: _logistic(*problem, classes=len(layer.weight), has_bias=layer.bias is not None)
    )
    with torch.no_grad():
        layer.weight.copy_(weight.view_as(layer.weight))
        if layer.bias is not None:
            layer.bias.copy_(bias)


def _logistic(
    features: Tensor, targets: Tensor, weights: Tensor, *, classes: int, has_bias: bool
) -> tuple[Tensor, Tensor]:
    # Scaled, so that one penalty suits features of any size.
    centre = features.mean(0) * has_bias
    scale = (features - centre).square().mean().sqrt().clamp(min=1e-6)
    scaled = (features - centre) / scale
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=has_bias)
    solver = torch.optim.LBFGS(
        [weight, bias][: 1 + has_bias], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        solver.zero_grad()
        losses = functional.cross_entropy(functional.linear(scaled, weight, bias), targets, reduction="none")
        total = (losses @ weights + _PENALTY * weight.square().sum()) / weights.sum()
        total.backward()
        return total

    solver.step(objective)
    unscaled = weight.detach() / scale
    return unscaled.cpu(), (bias.detach() - unscaled @ centre).cpu()
