"""What training does differently on CUDA. The CPU runs as much of it as it can."""

import contextlib
import copy
from dataclasses import replace
from threading import Event
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pipeline.bundle.architecture import Architecture
from pipeline.system.distributed.dist_info import DistInfo
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.tasks.classification import ClassificationTask
from pipeline.training import optimizers, trial_steps, validation
from pipeline.training.loop import LabelledFeed, StepOptions, Trainer
from stages.train.training_setup import TrainingSetup
from tests.helpers import needs_gpu
from tests.test_loop import FLAT, IMAGES, TARGETS, TwoHeads

SGD = replace(FLAT, optimizer="sgd")


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 6)
    )


def trainer_for(settings=SGD, device="cpu", **step_options):
    images = IMAGES.to(device).contiguous(memory_format=torch.channels_last)
    feed = SimpleNamespace(tensors=lambda order, _=None: iter(images[order].split(settings.batch_size)))
    group = ProcessGroup(DistInfo(), torch.device(device))
    training = LabelledFeed(feed, TARGETS, (4, 4))
    options = StepOptions(**step_options)
    return Trainer(
        small_network(), training, settings, group, task=ClassificationTask(), step_options=options
    )


def weights_after_an_epoch(*arguments, **options):
    trainer = trainer_for(*arguments, **options)
    list(trainer.rest_of_epoch(Event()))
    return trainer.model.state_dict()


def test_fused_sgd_takes_the_same_steps_and_survives_a_skipped_first_one(monkeypatch):
    expected = weights_after_an_epoch()
    monkeypatch.setattr(optimizers, "_is_on_cuda", lambda _: True)
    torch.testing.assert_close(weights_after_an_epoch(), expected)

    model = small_network()
    optimizer = optimizers.create(model, SGD, {})
    optimizers.restore(optimizer, model, {})
    assert optimizer.defaults["fused"]
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(IMAGES).sum() * torch.inf).backward()
    scaler.step(optimizer)
    buffers = [state["momentum_buffer"] for state in optimizer.state.values()]
    assert len(buffers) == 5
    assert not any(buffer.any() for buffer in buffers)


@pytest.mark.parametrize("is_capturable", [True, False])
def test_capturing_a_graph_changes_no_weight_or_statistic(monkeypatch, notes, is_capturable):
    replays = []

    def make_graphed_callables(module, sample_args, *, allow_unused_input):
        """Like torch's, it runs the module a few times, and replaces its `forward`."""
        assert not torch.is_autocast_cache_enabled()
        for _ in range(3):
            module(*sample_args)
        if not is_capturable:
            raise RuntimeError("operation not permitted when stream is capturing")
        eager = module.forward

        def replay(images):
            assert (images.shape, images.stride()) == (sample_args[0].shape, sample_args[0].stride())
            replays.append(images)
            return eager(images)

        module.forward = replay
        return module

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", make_graphed_callables)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    torch.testing.assert_close(
        weights_after_an_epoch(cuda_graph=True), weights_after_an_epoch(), rtol=0, atol=0
    )
    assert (len(replays), len(notes)) == ((4, 0) if is_capturable else (0, 1))


@pytest.mark.parametrize(
    ("name", "side", "changes", "device", "expected"),
    [
        ("cifar_resnet20", 32, {}, "cuda", True),
        ("cifar_resnet20", 32, {}, "cpu", False),
        ("cifar_resnet20", 32, {"accumulate": 2}, "cuda", False),
        ("timm/resnet50", 224, {}, "cuda", False),
        ("captured/Mine", 32, {}, "cuda", False),
    ],
)
def test_only_small_steps_that_never_vary_get_a_graph(name, side, changes, device, expected):
    manifest = SimpleNamespace(
        architecture=Architecture(name, 10), preprocess=SimpleNamespace(size=(side, side))
    )
    setup = SimpleNamespace(settings=replace(SGD, batch_size=128, **changes), manifest=manifest)
    group = SimpleNamespace(device=torch.device(device), is_distributed=False)
    assert TrainingSetup._gains_from_cuda_graph(setup, group) == expected


def test_a_trial_step_finds_unused_parameters_and_leaves_no_trace():
    heads = TwoHeads()
    assert trial_steps.has_unused_parameters(heads, lambda: heads(IMAGES)[0].sum())
    trainer = trainer_for()
    before = copy.deepcopy(trainer.model.state_dict())
    assert not trial_steps.has_unused_parameters(trainer.model, trainer._loss_on_blank_images)
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_on_a_gpu_many_validation_batches_are_read_back_at_once():
    def sizes(device):
        batches = iter(IMAGES[:1].expand(120, -1, -1, -1).split(1))
        model = small_network().eval()
        outputs = validation._outputs_on_host(
            model, ClassificationTask(), batches, torch.device(device), "fp32"
        )
        return list(map(len, outputs))

    assert (sizes("cuda"), sizes("cpu")) == ([50, 50, 20], [1] * 120)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_real_graph_trains_as_eager_steps_do(notes, precision):
    settings = replace(SGD, precision=precision)
    graphed = weights_after_an_epoch(settings, "cuda", cuda_graph=True)
    assert not notes
    torch.testing.assert_close(graphed, weights_after_an_epoch(settings, "cuda"), rtol=1e-2, atol=1e-3)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_step_never_waits_for_the_gpu(optimizer):
    trainer = trainer_for(replace(FLAT, optimizer=optimizer, precision="fp16"), "cuda")
    batches = iter(list(trainer._remaining_batches()))
    sums = torch.zeros(6, dtype=torch.float64, device="cuda")
    trainer._step(batches, 1, sums)  # it creates the optimizer's and the scaler's state
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer._step(batches, 2, sums)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sums[0].item() == 2 * FLAT.batch_size
