"""Mixup, CutMix, RandAugment, weight averaging and layer-wise rate decay."""

import copy
import re
import tomllib
from dataclasses import replace
from pathlib import Path
from threading import Event

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import InterpolationMode, v2

import pipe_classifier
from pipeline.bundle.architecture import AUTOENCODER
from pipeline.bundle.manifest import BEST, LAST, WEIGHTS
from pipeline.errors import BadInput
from pipeline.images.preprocessing import IMAGENET
from pipeline.system.distributed.dist_info import DistInfo
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.tasks.classification import ClassificationTask
from pipeline.training import overfitting
from pipeline.training.batch_augmentation import BatchAugmenter
from pipeline.training.history import Epoch, TrainState
from pipeline.training.loop import LabelledFeed, Trainer
from pipeline.training.settings import TrainSettings
from stages.bench_feed.options import FeedTrials
from stages.bench_train import Trials, steps
from stages.common.options import AUGMENT, Timing
from stages.train import TrainOptions, train, training_setup
from tests.helpers import choosing, outcome, photo
from tests.test_backbones import OWN_CLASS, own_class
from tests.test_loop import FLAT, IMAGES, TARGETS, Rows, TwoHeads
from tests.test_resume import RESUME, ctrl_c

CPU = torch.device("cpu")
ONE_RANK = ProcessGroup(DistInfo(), CPU)
EVERYTHING = {"augment": ("randaugment", "mixup", "mirror", "cutmix"), "ema": True, "layer_decay": 0.8}


def trainer_of(model, settings, **keywords):
    training = LabelledFeed(Rows(settings.batch_size), TARGETS, (4, 4))
    return Trainer(model, training, settings, ONE_RANK, task=ClassificationTask(), **keywords)


@pytest.mark.parametrize("channel_order", ["rgb", "bgr"])
def test_randaugment_is_torchvisions_on_each_images_own_pixels(channel_order):
    preprocess = replace(IMAGENET, mean=(0.2, 0.2, 0.2), channel_order=channel_order)
    pixels = np.stack([np.asarray(photo(24, 24))] * 12)
    augmenter = BatchAugmenter(TrainSettings(augment=("randaugment",)), preprocess, 3, CPU)
    torch.manual_seed(0)
    images, _ = augmenter(torch.from_numpy(preprocess.normalize(pixels)), torch.zeros(12))

    torch.manual_seed(0)
    plain = v2.RandAugment(interpolation=InterpolationMode.BILINEAR, fill=51)
    expected = torch.stack([plain(image) for image in torch.from_numpy(pixels).permute(0, 3, 1, 2)])
    np.testing.assert_allclose(images, preprocess.normalize(expected.permute(0, 2, 3, 1).numpy()), atol=1e-5)
    assert len(images.unique(dim=0)) > 8


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_a_mixed_label_has_each_images_share_of_the_pixels(kind):
    augmenter = BatchAugmenter(TrainSettings(augment=(kind,), mixup_alpha=5), IMAGENET, 2, CPU)
    targets = torch.tensor([0, 1])
    torch.manual_seed(0)
    images, mixed = augmenter(targets.float().view(2, 1, 1, 1).repeat(1, 3, 16, 16), targets)
    torch.testing.assert_close(images.mean((1, 2, 3)), mixed[:, 1])
    assert 0 < mixed[0, 1] < 1
    assert (set(images.unique().tolist()) == {0, 1}) == (kind == "cutmix")


def test_auxiliary_heads_learn_the_mixed_labels_too():
    model = TwoHeads()
    mixed = torch.eye(6)[TARGETS] * 0.7 + torch.eye(6)[TARGETS - 1] * 0.3
    main, auxiliary = (-(mixed * logits.log_softmax(1)).sum(1).mean() for logits in model(IMAGES))
    torch.testing.assert_close(ClassificationTask().loss(model, IMAGES, mixed).loss, main + 0.3 * auxiliary)


def test_the_average_follows_its_formula_and_leaves_the_training_alone():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(48, 6))
    plain = trainer_of(copy.deepcopy(model), FLAT)
    list(plain.rest_of_epoch(Event()))
    trainer = trainer_of(model, replace(FLAT, ema=True, ema_decay=0.2))
    expected = dict.fromkeys(("0.running_mean", "2.weight"), 0)
    for _, decay in zip(trainer.rest_of_epoch(Event()), (0, 1 / 11, 2 / 12, 0.2), strict=True):
        for key in expected:
            expected[key] = decay * expected[key] + (1 - decay) * model.state_dict()[key]

    metrics = trainer.validate(LabelledFeed(Rows(48), TARGETS, (4, 4)), Event())
    checkpoint = trainer.checkpoint()
    torch.testing.assert_close({key: checkpoint.model[key] for key in expected}, expected)
    torch.testing.assert_close(checkpoint.unaveraged_model, plain.model.state_dict(), atol=0, rtol=0)
    plain.model.load_state_dict(checkpoint.model)
    loss = nn.functional.cross_entropy(plain.model.eval()(IMAGES), torch.from_numpy(TARGETS))
    assert metrics.loss == pytest.approx(loss.item(), rel=1e-5)


def test_each_block_moves_by_its_share_of_the_rate(colours):
    def first_step(layer_decay):
        options = choosing(colours, layer_decay=layer_decay, warmup_epochs=0, precision="fp32")
        setup = training_setup.prepare(options, options.open_data(), ONE_RANK)
        before = copy.deepcopy(setup.model.state_dict())
        trainer = setup.create_trainer(setup.open_feeds(ONE_RANK)[0], ONE_RANK)
        next(trainer.rest_of_epoch(Event()))
        convolutions_and_head = [(name, p) for name, p in setup.model.named_parameters() if p.ndim > 1]
        return np.array([(p - before[name]).norm().item() for name, p in convolutions_and_head])

    # The stem, two convolutions in each of three stages, and the head.
    assert first_step(0.5) / first_step(1) == pytest.approx(
        0.5 ** np.array([4, 3, 3, 2, 2, 1, 1, 0]), rel=1e-3
    )


def test_all_of_them_resume_within_an_epoch_to_the_very_same_weights(colours):
    options = choosing(colours, epochs=3, settle_epochs=1, accumulate=2, precision="bf16", **EVERYTHING)
    bundle = train(options)
    with ctrl_c("Epoch 2", 2):
        train(options)
    with ctrl_c("Validating epoch 2", 0):
        train(RESUME)
    assert outcome(train(RESUME).path) == outcome(bundle.path)

    has_top1 = [epoch["train_top1"] is not None for epoch in bundle.manifest.training["history"]]
    assert has_top1 == [False, False, True]
    best = torch.load(bundle.path / BEST)
    torch.testing.assert_close(safetensors.torch.load_file(bundle.path / WEIGHTS), dict(best["model"]))
    assert not torch.equal(best["model"]["conv1.weight"], best["unaveraged_model"]["conv1.weight"])


@pytest.mark.slow
def test_two_ranks_resume_with_all_of_them(colours):
    """A step schedule does not depend on the run's length, so a run made longer is a resumed one."""
    options = replace(choosing(colours, epochs=2, schedule="step", step_every=5, **EVERYTHING), nproc=2)
    expected = outcome(train(options).path)
    train(choosing(options, epochs=1))
    assert outcome(train(choosing(RESUME, epochs=2)).path) == expected


def test_a_graph_trains_with_all_of_them(colours):
    Path("net.py").write_text(OWN_CLASS)
    path = pipe_classifier.train_model(
        data=colours.data, pretrained="net.py:Net", epochs=1, **own_class(), **EVERYTHING
    )
    checkpoint = torch.load(path / LAST)
    assert any(key.startswith("backbone.") for key in checkpoint["optimizer"])
    assert checkpoint["model"].keys() == checkpoint["unaveraged_model"].keys()


@pytest.mark.parametrize(
    ("settings", "file_format", "config"),
    [
        ({}, 1, {}),
        ({"ema_decay": 0.9}, 2, {"ema": True, "ema-decay": 0.9}),
        ({"layer_decay": 0.5}, 2, {"layer-decay": 0.5}),
        ({"augment": ("mixup",)}, 2, {"mixup-alpha": 0.2}),
    ],
)
def test_only_a_run_that_uses_one_is_closed_to_older_releases(colours, settings, file_format, config):
    path = train(choosing(colours, epochs=1, **settings)).path
    assert torch.load(path / LAST)["format"] == file_format
    written = tomllib.loads((path / "train.toml").read_text())
    new_keys = {"ema", "ema-decay", "layer-decay", "mixup-alpha", "cutmix-alpha", "randaugment-magnitude"}
    assert {key: written[key] for key in new_keys & written.keys()} == config


def test_a_run_of_an_older_release_resumes_without_them(colours):
    bundle = train(choosing(colours, epochs=1))
    training = bundle.manifest.training
    for name in ("ema", "ema_decay", "layer_decay", "mixup_alpha", "cutmix_alpha", "randaugment_magnitude"):
        del training["settings"][name]
    bundle.update(training=training)
    with pytest.raises(BadInput, match="--ema cannot change"):
        train(choosing(RESUME, ema=True))
    assert train(choosing(RESUME, epochs=2)).manifest.training["settings"]["ema"] is False


@pytest.mark.parametrize(
    ("arch", "settings", "message"),
    [
        (None, {"mixup_alpha": 0.4}, "Add mixup to --augment"),
        (None, {"augment": ("mixup",), "mixup_alpha": 0}, "from 0.01 to 100"),
        (None, {"augment": ("randaugment",), "randaugment_magnitude": 31}, "--randaugment-magnitude"),
        (None, {"ema_decay": 1}, "between 0 and 1"),
        (None, {"layer_decay": float("nan")}, "above 0 and up to 1"),
        (None, {"layer_decay": 0.5, "freeze": "all"}, "only the head is trained"),
        (None, {"epochs": 0, "ema": True}, "--epochs 1 or more"),
        (None, {"epochs": 0, "augment": ("cutmix",)}, "--epochs 1 or more"),
        (AUTOENCODER, {"augment": ("cutmix",)}, "pretraining has none"),
        (AUTOENCODER, {"layer_decay": 0.5}, "does not apply to pretraining"),
    ],
)
def test_what_would_do_nothing_is_refused(arch, settings, message):
    with pytest.raises(BadInput, match=message):
        TrainOptions(arch=arch, given_settings=settings)


def test_bench_feed_points_to_bench_train():
    with pytest.raises(BadInput, match="pipe bench-train"):
        FeedTrials(augment=AUGMENT.kind.from_text("augment", "Rand_Augment"))


def test_bench_train_times_the_augmentation_apart(colours):
    options = choosing(colours, **EVERYTHING)
    (row,) = steps.measure(Trials(timing=Timing(1, 2, 2)), options, options.open_data(), ONE_RANK).rows
    assert 0 < row.phases_ms["augment"] < row.step_ms


def test_bench_train_takes_steps_with_a_frozen_backbone(colours):
    Path("net.py").write_text(OWN_CLASS)
    captured = pipe_classifier.load_model("net.py:Net", **own_class())
    options = replace(colours, arch=None, pretrained=str(captured), given_settings={"freeze": "all"})
    (row,) = steps.measure(Trials(timing=Timing(1, 2, 2)), options, options.open_data(), ONE_RANK).rows
    assert row.steps == 2


def run_of(val_losses, train_top1=0.9, val_top1=0.88):
    return TrainState(
        history=[
            Epoch(number, 0.1, 1 / number, train_top1, None, loss, val_top1, None, val_top1, 1, 1, 1)
            for number, loss in enumerate(val_losses, 1)
        ]
    )


@pytest.mark.parametrize(
    ("state", "images", "sign"),
    [
        (run_of([0.9, 0.5, 0.4]), 500, None),
        (run_of([0.9, 0.5], train_top1=0.99, val_top1=0.8), 500, "99.0% of the training images"),
        (run_of([0.9, 0.5], train_top1=0.99, val_top1=0.8), 10, None),
        (run_of([0.9, 0.5], train_top1=0.3, val_top1=0.0), 3, None),
        (run_of([0.9, 0.4, 0.6, 0.7, 0.8], train_top1=None), 500, "after epoch 2 .* from 0.400 to 0.800"),
        (run_of([0.9, 0.4, 0.42, 0.41, 0.8]), 500, None),
        (run_of([0.01, 0.03, 0.04, 0.05]), 500, None),
    ],
)
def test_overfitting_is_told_from_noise(state, images, sign):
    description = overfitting.describe(state, images)
    assert description is None if sign is None else re.search(sign, description)


def test_a_model_that_learns_noise_by_heart_gets_a_warning(tmp_path, monkeypatch, notes):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for number in range(120):
        folder = tmp_path / "noise" / ("train" if number < 60 else "val") / f"class{number % 3}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(folder / f"{number}.png")
    train(
        TrainOptions(str(tmp_path / "noise"), "cifar_resnet8", given_settings={"epochs": 25, "augment": ()})
    )
    assert re.match("Overfitting: .* or --augment randaugment,mixup.$", notes[-1])
