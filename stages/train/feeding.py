"""Which feed trains, and opening it for one rank."""

import numpy as np

from pipeline.bundle.manifest import Manifest
from pipeline.bundle.splits import TrainingRoles
from pipeline.bundle.targets import renumber
from pipeline.data.dataset import Dataset, Indices
from pipeline.errors import BadInput
from pipeline.feeds import device_cache
from pipeline.feeds.registry import default_feed, open_feed
from pipeline.feeds.resize_cache import shrink
from pipeline.feeds.tensors import Streamed, TensorFeed
from pipeline.images.augmentation import RESIZED_CROP
from pipeline.system import environment
from pipeline.system.devices import Device
from pipeline.system.distributed.process_group import Team
from pipeline.training.loop import Labelled
from pipeline.training.settings import TrainSettings

MEMORY = "memory"


def choose(
    asked: str | None, images: TrainingRoles, manifest: Manifest, settings: TrainSettings, team: Team
) -> str:
    needed = device_cache.bytes_to_hold(images.training, manifest.preprocess, settings.augment)
    needed += device_cache.bytes_to_hold(images.judging, manifest.preprocess) // team.seat.ranks
    fits = all(team.gather(needed <= device_cache.room(team.device, team.seat.local_ranks)))
    if asked == MEMORY and not fits:
        raise BadInput(f"The memory feed would need {needed / 1e9:.1f} GB. Use --feed {default_feed()}.")
    # Crops from the files themselves are sharper than crops from a copy near the model's size.
    wants_detail = RESIZED_CROP in settings.augment and isinstance(images.training.images, list)
    return asked or (MEMORY if fits and not wants_detail else default_feed())


def open_both(
    name: str,
    images: TrainingRoles,
    manifest: Manifest,
    settings: TrainSettings,
    team: Team,
    workers: int | None,
) -> tuple[Labelled, Labelled]:
    """The feeds for training and for judging. The second holds only this rank's share."""
    seat, preprocess, labels = team.seat, manifest.preprocess, manifest.labels
    batch_size = settings.batch_size // seat.ranks
    threads = max(1, environment.usable_cpus() // seat.local_ranks if workers is None else workers)

    def feed(dataset: Dataset, kinds: tuple[str, ...] = ()) -> TensorFeed:
        if name == MEMORY:
            return device_cache.Resident(dataset, preprocess, batch_size, team.device, threads, kinds)
        reduced = shrink(dataset, preprocess, threads, seat.local_rank / seat.local_ranks)
        device = Device(team.device.type, team.device.index or 0)
        return Streamed(open_feed(name, reduced, preprocess, batch_size, device, threads), team.device)

    def targets(dataset: Dataset) -> Indices:
        return renumber(dataset, labels) if labels else np.zeros(len(dataset), np.int64)

    training, judging, _ = images
    share = judging.take(np.arange(len(judging))[seat.share])
    return (
        Labelled(feed(training, settings.augment), targets(training), preprocess.size),
        Labelled(feed(share), targets(judging), preprocess.size),
    )
