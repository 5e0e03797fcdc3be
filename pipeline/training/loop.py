"""The training loop: channels-last, in mixed precision if asked, and the same on one rank or many."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from threading import Event
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pipeline import events
from pipeline.data.dataset import Indices
from pipeline.errors import CheckFailed
from pipeline.feeds.tensors import TensorFeed
from pipeline.models import blocks, layout, state_dicts
from pipeline.models.zoo.patchvae import PatchVae
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training import optimizers, sampling, schedule
from pipeline.training.checkpoints import Checkpoint
from pipeline.training.history import Epoch, RunningMetrics, TrainState
from pipeline.training.objectives import Classifying, Rebuilding, Validation
from pipeline.training.settings import TrainSettings

PHASES = DATA, FORWARD, BACKWARD, UPDATE = ("data", "forward", "backward", "update")
_STEPS_BETWEEN_GPU_READINGS = 10  # each reading makes the host wait for the GPU


class Labelled(NamedTuple):
    feed: TensorFeed
    targets: Indices
    size: tuple[int, int]


class Diverged(CheckFailed):
    """The loss, the weights or the outputs are no longer finite."""


@dataclass(frozen=True)
class StepOptions:
    """How the steps are taken. Real training changes only `compiled`; the rest is for measuring it."""

    compiled: bool = False
    channels_last: bool = True
    forward_only: bool = False
    phase: Callable[[str], AbstractContextManager[object]] = nullcontext
    """Entered around each of a step's PHASES, by its name."""


class Trainer:
    def __init__(
        self,
        model: nn.Module,
        training: Labelled,
        settings: TrainSettings,
        team: ProcessGroup,
        manner: StepOptions | None = None,
    ) -> None:
        self._training, self._settings, self._team, self._device = training, settings, team, team.device
        self._manner = manner = manner or StepOptions()
        if manner.channels_last:
            layout.to_channels_last(model, self._device)
        model.to(self._device)
        self.objective = (
            Rebuilding() if isinstance(model, PatchVae) else Classifying(settings.label_smoothing)
        )
        self.model = model
        self.position = TrainState()
        self.steps_per_epoch = sampling.steps_per_epoch(len(training.targets), settings)
        _hasten_statistics(model, self.steps_per_epoch)
        self._optimizer = optimizers.make(model, settings)
        dtype = torch.float16 if settings.precision == "fp16" else torch.bfloat16
        self._autocast = torch.autocast(self._device.type, dtype, enabled=settings.precision != "fp32")
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=settings.precision == "fp16")
        self._shared = None if team.is_alone else self._share(model)
        forward = model if self._shared is None else self._shared
        self._forward: Any = torch.compile(forward, dynamic=False) if manner.compiled else forward

    def checkpoint(self) -> Checkpoint:
        state = self.model.state_dict()
        if not all(self._team.all_gather(all(tensor.isfinite().all() for tensor in state.values()))):
            raise Diverged
        moments = optimizers.state_of(self._optimizer, self.model)
        return Checkpoint(state, moments, self.position, self._scaler.state_dict())

    def restore(self, checkpoint: Checkpoint) -> None:
        state_dicts.load(self.model, checkpoint.model)
        optimizers.restore(self._optimizer, self.model, checkpoint.optimizer)
        if checkpoint.scaler:
            self._scaler.load_state_dict(checkpoint.scaler)
        self.position = checkpoint.position

    def rest_of_epoch(self, stop: Event, read_every: int | None = None) -> Iterator[bool]:
        """Train, pausing between steps with the tally the same on every rank. A pause says if to stop."""
        settings, tally, training = self._settings, self.position.tally, self._training
        epoch, dist = self.position.epochs_done + 1, self._team.dist
        order, draws = sampling.epoch_share(
            training.targets, training.size, settings, dist, epoch, tally.steps
        )
        targets = torch.from_numpy(training.targets[order]).to(self._device)
        batches = zip(
            self._timed(training.feed.tensors(order, draws), tally),
            targets.split(settings.batch_size // dist.world_size),
            strict=False,
        )
        blocks.set_training(self.model, freeze_bn=settings.freeze_bn)
        pace = _STEPS_BETWEEN_GPU_READINGS if self._device.type == "cuda" else 1
        sums, since = torch.zeros(6, dtype=torch.float64, device=self._device), time.perf_counter()
        for step in range(tally.steps + 1, self.steps_per_epoch + 1):
            self._seed(epoch, step)
            self._step(batches, self._rate(step), sums)
            if step % pace and step % (read_every or pace) and step < self.steps_per_epoch:
                continue
            sums[0].item()  # waits for the device, so that the time counts its work
            sums[4], sums[5] = stop.is_set(), (time.perf_counter() - since) / dist.world_size
            images, loss, top1, top5, stops, seconds = self._team.all_reduce(sums)
            if not math.isfinite(loss):
                raise Diverged
            tally.steps, tally.seconds = step, tally.seconds + seconds
            tally.images, tally.loss = tally.images + images, tally.loss + loss
            tally.top1, tally.top5 = tally.top1 + top1, tally.top5 + top5
            yield bool(stops)
            sums, since = sums.zero_(), time.perf_counter()
        next(batches, None)  # lets the feed end its pass, and keep its pipeline for the next

    def validate(self, validation: Labelled, stop: Event) -> Validation | None:
        """`judging.feed` holds this rank's share of the images. None if any rank was asked to stop."""
        self._team.broadcast_buffers(self.model)
        self.model.eval()
        mine = np.arange(len(validation.targets))[self._team.dist.share]
        scorer, done, is_finite = self.objective.tally(validation.targets), 0, True
        for images in validation.feed.tensors(np.arange(len(mine))):
            events.emit(events.Progress(f"Validating epoch {self.position.epochs_done + 1}", done, len(mine)))
            with torch.no_grad():
                logits = self.model(self._laid_out(images)).cpu().numpy()
            is_finite = bool(np.isfinite(logits).all())
            if stop.is_set() or not is_finite:
                break
            scorer.add(mine[done : done + len(logits)], logits)
            done += len(logits)
        scorers, finite, whole = zip(
            *self._team.all_gather((scorer, is_finite, done == len(mine))), strict=True
        )
        if not all(finite):
            raise Diverged
        return self.objective.conclude(list(scorers)) if all(whole) else None

    def close_epoch(self, accuracy: Validation) -> None:
        tally = self.position.tally
        epoch = Epoch(
            epoch=self.position.epochs_done + 1,
            lr=self._rate(self.steps_per_epoch),
            train_loss=tally.loss / tally.images,
            train_top1=None if accuracy.top1 is None else tally.top1 / tally.images,
            train_top5=None if accuracy.top5 is None else tally.top5 / tally.images,
            val_loss=accuracy.loss,
            val_top1=accuracy.top1,
            val_top5=accuracy.top5,
            val_balanced_top1=accuracy.balanced_top1,
            images_per_s=tally.images / tally.seconds,
            data_ms=tally.data_ms,
            step_ms=tally.step_ms,
        )
        self.position = TrainState(epoch.epoch, RunningMetrics(), [*self.position.history, epoch])

    def _step(self, batches: Iterator[tuple[Tensor, Tensor]], rate: float, sums: Tensor) -> None:
        parts, phase, learns = self._settings.accumulate, self._manner.phase, not self._manner.forward_only
        for part in range(1, parts + 1):
            with phase(DATA):
                images, targets = next(batches)
                images = self._laid_out(images)
            with self._shared.no_sync() if self._shared is not None and part < parts else nullcontext():
                with phase(FORWARD), self._autocast, torch.set_grad_enabled(learns):
                    loss, shown = self.objective.loss(self._forward(images), targets)
                    sums[0] += len(targets)
                    sums[1:4] += shown
                if learns:
                    with phase(BACKWARD):
                        self._scaler.scale(loss / parts).backward()
        if learns:
            with phase(UPDATE):
                for group in self._optimizer.param_groups:
                    group["lr"] = rate
                self._scaler.step(self._optimizer)
                self._scaler.update()
                self._optimizer.zero_grad()

    def _laid_out(self, images: Tensor) -> Tensor:
        return images if self._manner.channels_last else images.contiguous()

    def _rate(self, step: int) -> float:
        return schedule.rate(self._settings, self.position.epochs_done + (step - 0.5) / self.steps_per_epoch)

    def _seed(self, epoch: int, step: int) -> None:
        """Dropout then depends on the step alone, and a checkpoint needs no generator's state."""
        entropy = [self._settings.seed, epoch, step, self._team.dist.rank]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _share(self, model: nn.Module) -> DistributedDataParallel:
        on_cuda = self._device.type == "cuda"
        return DistributedDataParallel(
            model,
            device_ids=[self._device] if on_cuda else None,
            broadcast_buffers=False,  # only validation reads them
            # This also stops the buckets being rebuilt after a first step, which reorders the sums.
            find_unused_parameters=self._settings.deterministic or not on_cuda,
        )

    @staticmethod
    def _timed(batches: Iterator[Tensor], tally: RunningMetrics) -> Iterator[Tensor]:
        asked = time.perf_counter()
        for images in batches:
            tally.data_seconds += time.perf_counter() - asked
            yield images
            asked = time.perf_counter()


def _hasten_statistics(model: nn.Module, steps_per_epoch: int) -> None:
    """Some models average over thousands of steps, and on a small set would validate at chance."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and module.momentum:
            module.momentum = max(module.momentum, min(0.1, 10 / steps_per_epoch))
