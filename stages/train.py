"""`pipe train`: trains a model, and leaves a bundle with the weights of its best epoch."""

import itertools
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from pipeline import environment, events, roles, workspace
from pipeline.bundle import Bundle, Manifest
from pipeline.data import DIGITS, Dataset, open_data
from pipeline.engines import MAX_BATCH_SIZE
from pipeline.engines.pytorch import TorchEngine, torch_device
from pipeline.errors import BadInput, require_choice
from pipeline.feeds import FEEDS, default_feed, open_feed
from pipeline.feeds.memory import fits_in_memory
from pipeline.images import read_image
from pipeline.labels import Labels
from pipeline.preprocess import Preprocess, PreprocessChanges
from stages.options import MAX_THREADS, Destination, device_for, require_range

_HIGHEST_LR = 1e30  # any more overflows float32
_SMALL_SIDE = 64
_MIN_STEPS_PER_EPOCH = 16
# In a smaller batch threads gain little, and on a busy machine their waiting for each other costs tenfold.
_FEWEST_PIXELS_TO_SHARE = 8192


@dataclass(frozen=True)
class TrainOptions:
    data: str = DIGITS
    arch: str | None = None
    epochs: int | None = None
    lr: float | None = None
    seed: int | None = None
    batch_size: int | None = None
    limit: int | None = None
    feed: str | None = None
    workers: int | None = None
    device: str | None = None
    threads: int | None = None
    preprocess: PreprocessChanges = field(default_factory=PreprocessChanges)
    destination: Destination = field(default_factory=Destination)

    def __post_init__(self) -> None:
        require_range("--epochs", self.epochs, 1)
        require_range("--seed", self.seed, 0, 2**63 - 1)
        require_range("--batch-size", self.batch_size, 2, MAX_BATCH_SIZE)
        require_range("--limit", self.limit, 2)
        require_range("--workers", self.workers, 0, MAX_THREADS)
        if self.feed is not None:
            require_choice("feed", self.feed, FEEDS)
        require_range("--threads", self.threads, 1, MAX_THREADS)
        if self.lr is not None and not 0 < self.lr <= _HIGHEST_LR:
            raise BadInput(f"--lr takes a number above zero, such as 0.1, not {self.lr:g}.")


def train(options: TrainOptions) -> Bundle:
    device = device_for("torch", options.device)
    TorchEngine.require(device)
    events.begin(f"Reading {options.data}", minor=True)
    data = open_data(options.data)
    training, judging, carved = roles.for_training(data)
    labels = _labels_of(training, judging)
    training, judging = training.sample(options.limit), judging.sample(options.limit)
    arch = options.arch or _usual_arch(training)
    name = f"{Path(data.source).name}-{arch.rpartition('/')[2]}"
    path = workspace.place_for(name, options.destination.out, options.destination.overwrite)

    import torch

    from pipeline.models import catalogue, weights
    from pipeline.training.loop import Hyperparameters, Labelled, Trainer

    torch.manual_seed(seed := options.seed or 0)
    architecture, usual = catalogue.describe(arch, len(labels.names))
    is_small_net = architecture.name.startswith("cifar_resnet")
    preprocess = options.preprocess.apply(_fitted_to(training, usual) if is_small_net else usual)
    model = catalogue.build(architecture)
    catalogue.require_fit(model, architecture, preprocess)
    batch_size = options.batch_size or int(np.clip(len(training) // _MIN_STEPS_PER_EPOCH, 8, 128))
    batch_size = min(batch_size, len(training))
    is_tiny = is_small_net and batch_size * math.prod(preprocess.size) < _FEWEST_PIXELS_TO_SHARE
    torch.set_num_threads(options.threads or (1 if is_tiny else environment.default_threads()))
    hyper = Hyperparameters(
        epochs=options.epochs or 30,
        lr=options.lr or (0.2 if is_small_net else 0.05) * math.sqrt(batch_size / 128),
        batch_size=batch_size,
        seed=seed,
        mirror=data.mirror,
    )
    feed = options.feed or ("memory" if fits_in_memory(training, preprocess) else default_feed())

    def labelled(images: Dataset) -> Labelled:
        opened = open_feed(feed, images, preprocess, batch_size, device, options.workers)
        return Labelled(opened, roles.renumber(images, labels))

    events.note(
        f"Training {architecture.name} from scratch on {device}: {len(training):,} images of "
        f"{len(labels.names):,} classes, and {len(judging):,} more to pick the best epoch."
    )
    events.note(f"Classes: {', '.join(labels.names[:12])}{', ...' * (len(labels.names) > 12)}.")
    events.note(f"Images are prepared with {' '.join(preprocess.flags().values())}.")
    settings = asdict(hyper) | {"feed": feed, "device": str(device), "limit": options.limit}
    trainer = Trainer(model, labelled(training), hyper, torch_device(device))
    epochs = trainer.epochs(labelled(judging))
    best = first = next(epochs)  # before the bundle is made, so a false start replaces nothing
    bundle = Bundle.create(path, Manifest(architecture, labels, preprocess, data=data.source))
    roles.record(bundle, roles.TRAINING, training, carved=carved)
    roles.record(bundle, roles.JUDGING, judging, carved=carved)
    history = []
    for epoch in itertools.chain([first], epochs):
        if epoch.val_top1 >= best.val_top1:  # a tie goes to the later, as its rate has fallen further
            best = epoch
            weights.store(bundle, weights.serialise(model))
        history.append(asdict(epoch))
        bundle.update(training={"settings": settings, "best_epoch": best.epoch, "history": history})
        events.note(
            f"Epoch {epoch.epoch:>2}  train loss {epoch.train_loss:.3f}  val loss {epoch.val_loss:.3f}  "
            f"val top-1 {epoch.val_top1:7.2%}  {epoch.images_per_s:,.0f} images/s"
        )
    return bundle


def _labels_of(training: Dataset, judging: Dataset) -> Labels:
    assert training.targets is not None
    assert judging.targets is not None
    if len(untrained := np.setdiff1d(judging.targets, training.targets)):
        raise BadInput(
            f"The class '{judging.classes[untrained[0]]}' has no images to train on in {training.source}. "
            "Add some, or remove the class."
        )
    present = np.unique(training.targets)
    if len(present) < 2:
        raise BadInput(f"{training.describe()} has one class. Put its images in a folder for each class.")
    return Labels(tuple(training.classes[index] for index in present))


def _usual_size(images: Dataset) -> tuple[int, int]:
    if not isinstance(images.images, list):
        return images.images.shape[1], images.images.shape[2]
    width, height = np.median([read_image(str(path)).size for path in images.sample(9).images], axis=0)
    return int(height), int(width)


def _usual_arch(training: Dataset) -> str:
    if training.source == DIGITS:
        return "cifar_resnet8"
    return "cifar_resnet20" if max(_usual_size(training)) <= _SMALL_SIDE else "torchvision/resnet18"


def _fitted_to(training: Dataset, usual: Preprocess) -> Preprocess:
    """A CIFAR ResNet takes small pictures at their own size."""
    size = _usual_size(training)
    return replace(usual, size=size) if max(size) <= _SMALL_SIDE else usual
