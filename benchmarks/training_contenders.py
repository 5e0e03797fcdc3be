"""The contenders of training.py. Each has a process of its own, and gives a batch or a step at a time."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from threading import Event
from typing import Any

import torch
from torch.nn import functional

from pipeline.data.sources import open_data
from pipeline.feeds.dataloader import TorchLoader
from pipeline.images.augmentation import MIRROR, PAD_CROP
from pipeline.models.zoo.cifar_resnet import PREPROCESS, CifarResNet
from pipeline.system import environment
from pipeline.system.distributed.dist_info import DistInfo
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.tasks.classification import ClassificationTask
from pipeline.training import runtime, sampling
from pipeline.training.history import TrainState
from pipeline.training.loop import LabelledFeed, Trainer
from pipeline.training.settings import TrainSettings
from stages.train import defaults, feeding

SETTINGS = TrainSettings(augment=(PAD_CROP, MIRROR), lr=0.05)
CPU = torch.device("cpu")


class Contender:
    def __init__(self, work: Callable[..., Iterator[object]], *args: object) -> None:
        self._batches = work(*args)

    def images_per_s(self, batches: int) -> float:
        start = time.perf_counter()
        done = sum(1 for _ in itertools.islice(self._batches, batches))
        return done * SETTINGS.batch_size / (time.perf_counter() - start)


def plain_batches(data: str) -> Iterator[Any]:
    images = open_data(data).split("train")
    size = SETTINGS.batch_size
    loader = TorchLoader(images, PREPROCESS, size, CPU, 2, SETTINGS.augment)
    targets = torch.from_numpy(images.targets)
    while True:
        order = torch.randperm(len(images))[: len(images) // size * size]
        yield from zip(loader.tensors(order.numpy()), targets[order].split(size), strict=True)


def plain_steps(data: str) -> Iterator[object]:
    model = CifarResNet(20, 10)
    optimizer = torch.optim.SGD(model.parameters(), SETTINGS.lr, 0.9, weight_decay=5e-4, nesterov=True)
    for images, targets in plain_batches(data):
        loss = functional.cross_entropy(model(images), targets, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def pipe_batches(data: str, feed: str) -> Iterator[object]:
    with runtime.prepared(environment.default_threads()):
        training = _open_training_feed(data, feed)
        for epoch in itertools.count(1):
            order, params = sampling.epoch_share(training.targets, training.size, SETTINGS, DistInfo(), epoch)
            yield from training.feed.tensors(order, params)


def pipe_steps(data: str, precision: str | None = None) -> Iterator[object]:
    model = CifarResNet(20, 10)
    default_precision = defaults.precision(model, SETTINGS.batch_size * 32 * 32, CPU)
    settings = replace(SETTINGS, precision=precision or default_precision)
    with runtime.prepared(environment.default_threads()):
        task = ClassificationTask(settings.label_smoothing)
        trainer = Trainer(
            model, _open_training_feed(data, "memory"), settings, ProcessGroup(DistInfo(), CPU), task=task
        )
        while True:
            yield from trainer.rest_of_epoch(Event())
            trainer.state = TrainState()


def _open_training_feed(data: str, feed: str) -> LabelledFeed:
    images = open_data(data).split("train")
    assert images.targets is not None
    tensor_feed = feeding.open_tensor_feed(
        feed,
        images,
        PREPROCESS,
        batch_size=SETTINGS.batch_size,
        device=CPU,
        workers=environment.usable_cpus(),
        augment=SETTINGS.augment,
    )
    return LabelledFeed(tensor_feed, images.targets, PREPROCESS.size)
