"""Nesterov SGD on a one-cycle schedule, channels-last, with mixed precision on CUDA."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from pipeline import events
from pipeline.data.dataset import Indices
from pipeline.engines.pytorch import to_tensor
from pipeline.errors import CheckFailed
from pipeline.feeds import Feed
from pipeline.measure.accuracy import Accuracy, Scorer
from pipeline.training.augment import shift_and_mirror

_WARM_UP_SHARE = 0.2


@dataclass(frozen=True)
class Hyperparameters:
    epochs: int
    lr: float
    """The peak of the schedule."""
    batch_size: int
    seed: int
    mirror: bool
    momentum: float = 0.9
    weight_decay: float = 5e-4
    label_smoothing: float = 0.1


@dataclass(frozen=True)
class Epoch:
    epoch: int
    train_loss: float
    val_loss: float
    val_top1: float
    images_per_s: float


class Labelled(NamedTuple):
    feed: Feed
    targets: Indices


class Trainer:
    def __init__(
        self, model: nn.Module, training: Labelled, hyper: Hyperparameters, device: torch.device
    ) -> None:
        self._model: nn.Module = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._training, self._hyper, self._device = training, hyper, device
        # Whole batches only: batch norm cannot learn from a last one of a single image.
        self._steps_per_epoch = len(training.targets) // hyper.batch_size
        self._optimiser = torch.optim.SGD(
            model.parameters(), hyper.lr, hyper.momentum, weight_decay=hyper.weight_decay, nesterov=True
        )
        self._schedule = torch.optim.lr_scheduler.LambdaLR(self._optimiser, self._one_cycle)
        on_cuda = device.type == "cuda"
        has_bf16 = on_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.float16 if on_cuda and not has_bf16 else torch.bfloat16
        self._autocast = torch.autocast(device.type, dtype, enabled=on_cuda)
        self._scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    def epochs(self, judging: Labelled) -> Iterator[Epoch]:
        """Train, and pause after each epoch while the model holds that epoch's weights."""
        for number in range(1, self._hyper.epochs + 1):
            start = time.perf_counter()
            loss = self._train_epoch(number)
            speed = self._steps_per_epoch * self._hyper.batch_size / (time.perf_counter() - start)
            if not math.isfinite(loss):
                raise self._diverged(number)
            accuracy = self._validate(judging, number)
            yield Epoch(number, loss, accuracy.loss, accuracy.top1, speed)

    def _one_cycle(self, step: int) -> float:
        progress = (step + 0.5) / (self._hyper.epochs * self._steps_per_epoch)
        return max(0.0, min(progress / _WARM_UP_SHARE, (1 - progress) / (1 - _WARM_UP_SHARE)))

    def _train_epoch(self, number: int) -> float:
        hyper, steps = self._hyper, self._steps_per_epoch
        order = np.random.default_rng([hyper.seed, number]).permutation(len(self._training.targets))
        batches = self._training.feed.batches(order[: steps * hyper.batch_size])
        self._model.train()
        total = torch.zeros((), device=self._device)
        for batch in events.track(batches, f"Epoch {number} of {hyper.epochs}", steps):
            images = shift_and_mirror(to_tensor(batch.whole(), self._device), mirror=hyper.mirror)
            # This copy waits for the stream, so the feed's buffer has been read before it is let go.
            targets = torch.from_numpy(self._training.targets[batch.indices]).to(self._device)
            with self._autocast:
                logits = self._model(images)
                loss = functional.cross_entropy(logits, targets, label_smoothing=hyper.label_smoothing)
            self._optimiser.zero_grad()
            self._scaler.scale(loss).backward()
            self._scaler.step(self._optimiser)
            self._scaler.update()
            self._schedule.step()
            total += loss.detach()
        return total.item() / steps

    @torch.inference_mode()
    def _validate(self, judging: Labelled, number: int) -> Accuracy:
        self._model.eval()
        scorer = Scorer(len(judging.targets), judging.targets)
        for batch in events.track(judging.feed.batches(), f"Validating epoch {number}", len(judging.feed)):
            logits = self._model(
                to_tensor(batch.whole(), self._device).contiguous(memory_format=torch.channels_last)
            )
            if not logits.isfinite().all():
                raise self._diverged(number)
            scorer.add(batch.indices, logits.cpu().numpy())
        accuracy = scorer.accuracy()
        assert accuracy is not None
        return accuracy

    def _diverged(self, number: int) -> CheckFailed:
        return CheckFailed(
            f"The loss stopped being finite in epoch {number}. Use an --lr below {self._hyper.lr:g}."
        )
