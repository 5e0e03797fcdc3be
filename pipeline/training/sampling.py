"""Which images each step takes, and how they are augmented. The seed and the epoch alone decide."""

import numpy as np

from pipeline.data.dataset import Indices
from pipeline.images import augmentation
from pipeline.images.augmentation import AugmentParams
from pipeline.system.distributed.dist_info import DistInfo
from pipeline.training.settings import TrainSettings


def steps_per_epoch(images: int, settings: TrainSettings) -> int:
    """Whole steps only: batch norm cannot learn from a last batch of one image."""
    return images // settings.images_per_step


def epoch_share(
    targets: Indices,
    size: tuple[int, int],
    settings: TrainSettings,
    dist: DistInfo,
    epoch: int,
    first_step: int = 0,
) -> tuple[Indices, AugmentParams]:
    """This rank's part of every batch from `first_step` on. Together the ranks see what one alone would."""
    random = np.random.default_rng([settings.seed, epoch])
    order = _balanced(targets, random) if settings.balance else random.permutation(len(targets))
    draws = augmentation.draw(settings.augment, len(order), size, random)
    if augmentation.MIRROR in draws:
        # Each image is mirrored in every other epoch, which teaches faster than a coin does. See Jordan,
        # "94% on CIFAR-10 in 3.29 Seconds on a Single GPU" (2024).
        firsts = np.random.default_rng([settings.seed, 0]).integers(0, 2, len(targets), np.int32)
        draws[augmentation.MIRROR] = (firsts[order] + epoch) % 2
    if epoch > settings.epochs - settings.settle_epochs:
        draws |= {
            kind: draws[kind] * 0 for kind in (augmentation.PAD_CROP, augmentation.CUTOUT) if kind in draws
        }
    steps = np.array([first_step, steps_per_epoch(len(targets), settings)])
    places = np.arange(*steps * settings.images_per_step)[dist.share]
    return order[places], augmentation.select(draws, places)


def _balanced(targets: Indices, random: np.random.Generator) -> Indices:
    """As many images as there are, with every class equally often. None repeats before all its class has."""
    counts = np.bincount(targets)
    classes = np.split(np.argsort(targets, kind="stable"), np.cumsum(counts[counts > 0])[:-1])
    each = -(-len(targets) // len(classes))
    picked = np.concatenate([np.resize(random.permutation(members), each) for members in classes])
    return random.permutation(picked)[: len(targets)]
