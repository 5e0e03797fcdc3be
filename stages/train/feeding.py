"""Which feed trains, and opening it for one rank."""

import numpy as np

from pipeline.bundle.manifest import Manifest
from pipeline.bundle.splits import TrainingSplits
from pipeline.bundle.targets import renumber
from pipeline.data.dataset import Dataset, Indices
from pipeline.errors import BadInput
from pipeline.feeds import device_cache
from pipeline.feeds.registry import default_feed, open_feed
from pipeline.feeds.resize_cache import shrink
from pipeline.feeds.tensors import StreamingLoader, TensorFeed
from pipeline.images.augmentation import RESIZED_CROP
from pipeline.system import environment
from pipeline.system.devices import Device
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training.loop import Labelled
from pipeline.training.settings import TrainSettings

MEMORY = "memory"


def choose(
    asked: str | None, images: TrainingSplits, manifest: Manifest, settings: TrainSettings, team: ProcessGroup
) -> str:
    needed = device_cache.bytes_to_hold(images.training, manifest.preprocess, settings.augment)
    needed += device_cache.bytes_to_hold(images.validation, manifest.preprocess) // team.dist.world_size
    fits = all(team.all_gather(needed <= device_cache.room(team.device, team.dist.local_world_size)))
    if asked == MEMORY and not fits:
        raise BadInput(f"The memory feed would need {needed / 1e9:.1f} GB. Use --feed {default_feed()}.")
    # Crops from the files themselves are sharper than crops from a copy near the model's size.
    wants_detail = RESIZED_CROP in settings.augment and isinstance(images.training.images, list)
    return asked or (MEMORY if fits and not wants_detail else default_feed())


def open_both(
    name: str,
    images: TrainingSplits,
    manifest: Manifest,
    settings: TrainSettings,
    team: ProcessGroup,
    workers: int | None,
) -> tuple[Labelled, Labelled]:
    """The feeds for training and for judging. The second holds only this rank's share."""
    dist, preprocess, labels = team.dist, manifest.preprocess, manifest.labels
    batch_size = settings.batch_size // dist.world_size
    threads = max(1, environment.usable_cpus() // dist.local_world_size if workers is None else workers)

    def feed(dataset: Dataset, kinds: tuple[str, ...] = ()) -> TensorFeed:
        if name == MEMORY:
            return device_cache.DeviceCachedLoader(
                dataset, preprocess, batch_size, team.device, threads, kinds
            )
        reduced = shrink(dataset, preprocess, threads, dist.local_rank / dist.local_world_size)
        device = Device(team.device.type, team.device.index or 0)
        return StreamingLoader(open_feed(name, reduced, preprocess, batch_size, device, threads), team.device)

    def targets(dataset: Dataset) -> Indices:
        return renumber(dataset, labels) if labels else np.zeros(len(dataset), np.int64)

    training, validation, _ = images
    share = validation.take(np.arange(len(validation))[dist.share])
    return (
        Labelled(feed(training, settings.augment), targets(training), preprocess.size),
        Labelled(feed(share), targets(validation), preprocess.size),
    )
