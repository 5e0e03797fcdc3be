"""Chooses and opens the feeds of training. `pipe bench-feed` opens its feeds here too."""

import numpy as np
import torch

from pipeline.bundle.manifest import Manifest
from pipeline.bundle.splits import TrainingSplits
from pipeline.bundle.targets import renumber
from pipeline.data.dataset import Dataset, Indices
from pipeline.errors import BadInput
from pipeline.feeds import device_cache
from pipeline.feeds.registry import default_feed, default_workers, open_feed
from pipeline.feeds.resize_cache import RecoveringLoader, shrink
from pipeline.feeds.tensors import StreamingLoader, TensorFeed
from pipeline.images.augmentation import RESIZED_CROP
from pipeline.images.preprocessing import Preprocess
from pipeline.system.devices import CPU, Device
from pipeline.system.distributed.dist_info import DistInfo
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training.loop import LabelledFeed
from pipeline.training.settings import TrainSettings

MEMORY = "memory"
_SINGLE_PROCESS = DistInfo()


def choose(
    requested: str | None,
    splits: TrainingSplits,
    manifest: Manifest,
    settings: TrainSettings,
    group: ProcessGroup,
) -> str:
    """Return the name of the feed to train with."""
    needed = memory_feed_bytes(
        splits.training, splits.validation, manifest.preprocess, settings.augment, group.dist.world_size
    )
    available = device_cache.available_bytes(group.device, group.dist.local_world_size)
    fits_every_rank = all(group.all_gather(needed <= available))
    if requested == MEMORY and not fits_every_rank:
        raise BadInput(f"The memory feed would need {needed / 1e9:.1f} GB. Use --feed {default_feed()}.")
    if requested:
        return requested
    if not settings.epochs:  # each image is read once
        return default_feed()
    # Crops from the files themselves are sharper than crops from a cached copy near the model's size.
    crops_from_files = RESIZED_CROP in settings.augment and splits.training.paths is not None
    return MEMORY if fits_every_rank and not crops_from_files else default_feed()


def memory_feed_bytes(
    training: Dataset,
    validation: Dataset,
    preprocess: Preprocess,
    augment: tuple[str, ...],
    world_size: int = 1,
) -> int:
    """Return what each rank would hold: the whole training set, and its share of the validation set."""
    training_bytes = device_cache.cache_bytes(training, preprocess, augment)
    return training_bytes + device_cache.cache_bytes(validation, preprocess) // world_size


def open_for_rank(
    name: str,
    splits: TrainingSplits,
    manifest: Manifest,
    settings: TrainSettings,
    group: ProcessGroup,
    *,
    workers: int | None,
) -> tuple[LabelledFeed, LabelledFeed]:
    """Return the training feed, and a feed of this rank's share of the validation set."""
    dist = group.dist
    if workers is None:
        workers = default_workers(name, Device(group.device.type), dist.local_world_size)

    def feed_of(dataset: Dataset, augment: tuple[str, ...]) -> TensorFeed:
        return open_tensor_feed(
            name,
            dataset,
            manifest.preprocess,
            batch_size=settings.batch_size // dist.world_size,
            device=group.device,
            workers=workers,
            augment=augment,
            dist=dist,
        )

    def targets_of(dataset: Dataset) -> Indices:
        if manifest.labels:
            return renumber(dataset, manifest.labels)
        return np.zeros(len(dataset), np.int64)  # placeholders, which a task with no labels ignores

    size = manifest.preprocess.size
    validation_share = splits.validation.take(np.arange(len(splits.validation))[dist.share])
    training = LabelledFeed(feed_of(splits.training, settings.augment), targets_of(splits.training), size)
    # The targets are those of the whole validation set, because the ranks' results are merged by index.
    validation = LabelledFeed(feed_of(validation_share, ()), targets_of(splits.validation), size)
    return training, validation


def open_tensor_feed(
    name: str,
    dataset: Dataset,
    preprocess: Preprocess,
    *,
    batch_size: int,
    device: torch.device,
    workers: int,
    augment: tuple[str, ...],
    dist: DistInfo = _SINGLE_PROCESS,
    decode_on_cpu: bool = False,
) -> TensorFeed:
    """Open a feed of tensors on `device`. On a GPU, DALI decodes there unless `decode_on_cpu` is set."""
    workers = max(workers, 1)
    if name == MEMORY:
        return device_cache.DeviceCachedLoader(dataset, preprocess, batch_size, device, workers, augment)
    decode_device = CPU if decode_on_cpu else Device(device.type, device.index or 0)

    def open_loader() -> TensorFeed:
        resized = shrink(dataset, preprocess, workers, start=dist.local_rank / dist.local_world_size)
        return StreamingLoader(
            open_feed(name, resized, preprocess, batch_size, decode_device, workers), device
        )

    return RecoveringLoader(open_loader)
