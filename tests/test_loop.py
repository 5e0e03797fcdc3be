"""The loop's arithmetic, against PyTorch's own pieces put together by hand."""

import copy
from dataclasses import replace
from threading import Event

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

from pipeline.models import layout
from pipeline.system.distributed.dist_info import DistInfo
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.tasks.classification import ClassificationTask
from pipeline.training import sampling, schedule
from pipeline.training.history import Epoch, TrainState
from pipeline.training.loop import LabelledFeed, Trainer
from pipeline.training.settings import TrainSettings

IMAGES = torch.randn(48, 3, 4, 4, generator=torch.Generator().manual_seed(0))
TARGETS = np.arange(48) % 6
FLAT = TrainSettings(epochs=1, batch_size=12, lr=0.01, schedule="step", weight_decay=0.1)


class Rows:
    def __init__(self, batch_size):
        self.batch_size = batch_size

    def tensors(self, order, draws=None):
        return iter(IMAGES[order].split(self.batch_size))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Linear(48, 6)
        self.auxiliary = nn.Linear(48, 6)

    def forward(self, images):
        return self.main(images.flatten(1)), self.auxiliary(images.flatten(1))


def one_epoch(model, settings):
    training = LabelledFeed(Rows(settings.batch_size), TARGETS, (4, 4))
    group = ProcessGroup(DistInfo(), torch.device("cpu"))
    task = ClassificationTask(settings.label_smoothing)
    trainer = Trainer(copy.deepcopy(model), training, settings, group, task=task)
    list(trainer.rest_of_epoch(Event()))
    return trainer


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_an_epoch_is_that_of_a_plain_loop(optimizer, accumulate):
    model = TwoHeads()
    trainer = one_epoch(
        model, replace(FLAT, optimizer=optimizer, batch_size=12 // accumulate, accumulate=accumulate)
    )
    weights = [model.main.weight, model.auxiliary.weight]
    biases = [model.main.bias, model.auxiliary.bias]
    plain = {
        "sgd": torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=0.1, nesterov=True),
        "adam": torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.1),
        "adamw": torch.optim.AdamW(
            [{"params": weights, "weight_decay": 0.1}, {"params": biases}], 0.01, weight_decay=0
        ),
    }[optimizer]
    sums = np.zeros(3)
    for batch in sampling.epoch_share(TARGETS, (4, 4), FLAT, DistInfo(), 1)[0].reshape(4, 12):
        outputs = model(IMAGES[batch])
        targets = torch.from_numpy(TARGETS[batch])
        main = nn.functional.cross_entropy(outputs[0], targets, label_smoothing=0.1)
        auxiliary = nn.functional.cross_entropy(outputs[1], targets, label_smoothing=0.1)
        plain.zero_grad()
        (main + 0.3 * auxiliary).backward()
        plain.step()
        sums += (
            12 * main.item(),
            (outputs[0].argmax(1) == targets).sum(),
            (outputs[0].argmin(1) != targets).sum(),
        )
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
    running = trainer.state.running
    assert (running.steps, running.images, running.loss, running.top1, running.top5) == pytest.approx(
        (4, 48, *sums), rel=1e-5
    )


@pytest.mark.parametrize(
    ("chosen", "torch_scheduler"),
    [
        ({"schedule": "step", "step_every": 3}, lambda sgd: lr_scheduler.StepLR(sgd, 3)),
        (
            {"schedule": "step", "step_at": (2, 7), "step_factor": 0.5},
            lambda sgd: lr_scheduler.MultiStepLR(sgd, [2, 7], 0.5),
        ),
        ({"schedule": "cosine"}, lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 10)),
    ],
)
def test_schedules_are_pytorchs(chosen, torch_scheduler):
    sgd = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 0.4)
    scheduler = torch_scheduler(sgd)
    for epoch in range(10):
        assert schedule.learning_rate(TrainSettings(epochs=10, lr=0.4, **chosen), epoch) == pytest.approx(
            sgd.param_groups[0]["lr"]
        )
        sgd.step()
        scheduler.step()


@pytest.mark.parametrize(("name", "late"), [("one-cycle", 0.1), ("cosine", 0.0586), ("step", 0.4)])
def test_warm_up_rises_to_the_peak(name, late):
    settings = TrainSettings(epochs=10, lr=0.4, schedule=name, warmup_epochs=2)
    assert [schedule.learning_rate(settings, at) for at in (0.5, 2, 8)] == pytest.approx(
        [0.1, 0.4, late], abs=1e-4
    )


@given(st.integers(1, 4), st.integers(0, 2), st.booleans())
def test_the_ranks_share_out_the_batches_of_one(world_size, first_step, balance):
    settings = TrainSettings(batch_size=12, augment=("pad-crop",), balance=balance)
    targets = np.arange(50) % 7
    whole, draws = sampling.epoch_share(targets, (32, 32), settings, DistInfo(), 3)
    for rank in range(world_size):
        share, drawn = sampling.epoch_share(
            targets, (32, 32), settings, DistInfo(rank, world_size), 3, first_step
        )
        assert share.tolist() == whole[12 * first_step + rank :: world_size].tolist()
        assert drawn["pad-crop"].tolist() == draws["pad-crop"][12 * first_step + rank :: world_size].tolist()
    assert len(whole) == 48
    assert balance or len(set(whole)) == 48


def test_each_image_is_mirrored_in_every_other_epoch():
    flips = np.zeros((2, 48), int)
    for epoch in (1, 2):
        order, draws = sampling.epoch_share(
            TARGETS, (4, 4), replace(FLAT, augment=("mirror",)), DistInfo(), epoch
        )
        flips[epoch - 1, order] = draws["mirror"]
    assert set(flips.sum(0)) == {1}
    assert 12 < flips[0].sum() < 36


def test_the_last_epochs_settle_with_mirrors_alone():
    settings = replace(FLAT, epochs=5, settle_epochs=2, augment=("pad-crop", "mirror", "cutout"))
    draws = [sampling.epoch_share(TARGETS, (32, 32), settings, DistInfo(), epoch)[1] for epoch in (3, 4)]
    assert [[kind for kind in params if params[kind].any()] for params in draws] == [
        ["pad-crop", "cutout", "mirror"],
        ["mirror"],
    ]


def test_balancing_draws_classes_equally_and_spreads_the_repeats():
    targets = np.repeat([0, 2, 3], [100, 15, 5])
    order, _ = sampling.epoch_share(
        targets, (8, 8), TrainSettings(batch_size=12, balance=True), DistInfo(), 1
    )
    assert np.bincount(targets[order]).tolist() == [40, 0, 40, 40]
    times = np.bincount(order)
    assert (times[:100].max(), set(times[100:115]), set(times[115:])) == (1, {2, 3}, {8})


def test_the_best_epoch_is_by_balanced_top1_and_a_tie_is_no_gain():
    scores = [(0.9, 0.5), (0.8, 0.7), (0.95, 0.6), (0.8, 0.7)]
    history = [
        Epoch(n, 0, 0, 0, None, 0, top1, None, mean, 0, 0, 0) for n, (top1, mean) in enumerate(scores, 1)
    ]
    state = TrainState(4, history=history)
    assert state.best.epoch == 4
    assert [state.should_stop_early(TrainSettings(patience=patience)) for patience in (0, 2, 3)] == [
        False,
        True,
        False,
    ]


def test_channels_last_spares_the_layers_that_cannot_take_it():
    model = nn.ModuleList([nn.Conv2d(3, 48, 1, 2), nn.Conv2d(48, 8, 3), nn.Conv3d(2, 2, 3)])
    layout.to_channels_last(model, torch.device("cpu"))
    features = model[0](torch.ones(4, 3, 224, 224).contiguous(memory_format=torch.channels_last))
    assert features.is_contiguous()
    assert model[1](features).is_contiguous(memory_format=torch.channels_last)
    features.sum().backward()
    assert model[0].weight.grad.unique().tolist() == [4 * 112 * 112]


def test_slow_statistics_keep_up_with_a_short_epoch():
    model = nn.Sequential(nn.BatchNorm2d(3, momentum=0.0003), nn.Flatten(), nn.Linear(48, 6))
    model[0].running_mean.fill_(100)
    assert one_epoch(model, FLAT).model[0].running_mean.tolist() == pytest.approx([100 * 0.9**4] * 3, abs=0.1)
