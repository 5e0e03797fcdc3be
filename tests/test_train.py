from dataclasses import replace

import pytest
import torch

from pipeline import events, workspace
from pipeline.bundle import WEIGHTS, Bundle
from pipeline.errors import BadInput, CheckFailed
from pipeline.training.augment import shift_and_mirror
from stages.bench import evaluate
from stages.job import Inputs, Job
from stages.options import DataOptions, Destination, RunOptions
from stages.train import TrainOptions, train
from tests.helpers import FEEDS, colour_folders, needs_gpu


@pytest.fixture
def colours(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return TrainOptions(
        str(colour_folders(tmp_path / "colours", 30)), "cifar_resnet8", epochs=4, device="cpu"
    )


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def test_learns_class_folders(colours, feed, device):
    bundle = train(replace(colours, feed=feed, device=device))
    assert bundle.manifest.labels.names == ("blue", "green", "red")
    assert bundle.preprocess.size == (16, 16)
    assert bundle.manifest.training["history"][-1]["val_top1"] == 1


def test_a_seed_gives_the_same_weights(colours):
    first, again, other = (train(replace(colours, epochs=1, seed=seed)).hashes(WEIGHTS) for seed in (1, 1, 2))
    assert first == again != other


def test_the_bundle_holds_the_best_epoch(digits):
    best = max(digits.manifest.training["history"], key=lambda epoch: (epoch["val_top1"], epoch["epoch"]))
    job = Job(digits, Inputs(DataOptions(split="val")))
    (row,) = evaluate(job, RunOptions(("ort",), ("cpu",), ("fp32",))).result.rows
    assert (row.top1, row.loss) == pytest.approx((best["val_top1"], best["val_loss"]), abs=2e-3)


def test_a_run_that_diverges_at_once_replaces_nothing(colours, digits):
    with pytest.raises(CheckFailed, match="--lr"):
        train(replace(colours, lr=1e12, destination=Destination(digits.path, overwrite=True)))
    assert Bundle(digits.path).manifest == digits.manifest


def test_a_class_with_no_training_images_is_named(tmp_path):
    colour_folders(tmp_path / "train", 2)
    colour_folders(tmp_path / "val", 1, classes={"pink": (200, 150, 150)})
    with pytest.raises(BadInput, match="'pink' has no images to train on"):
        train(TrainOptions(str(tmp_path)))


@pytest.mark.parametrize("mirror", [False, True])
def test_augmentation_gives_every_shifted_window_and_nothing_else(mirror):
    torch.manual_seed(0)
    image = torch.arange(1.0, 3 * 8 * 16 + 1).view(3, 8, 16)
    padded = torch.nn.functional.pad(image, (2, 2, 1, 1))
    windows = [padded[:, y : y + 8, x : x + 16] for y in range(3) for x in range(5)]
    windows += [window.flip(2) for window in windows if mirror]
    made = shift_and_mirror(image.expand(500, -1, -1, -1), mirror=mirror)
    assert {tuple(each.flatten().tolist()) for each in made} == {tuple(w.flatten().tolist()) for w in windows}


def test_an_interrupted_run_leaves_its_best_weights_and_says_so(colours, notes):
    def interrupt(event):
        if isinstance(event, events.Progress) and event.activity.startswith("Epoch 3"):
            raise KeyboardInterrupt

    with events.listening(interrupt), pytest.raises(KeyboardInterrupt):
        train(colours)
    assert Job(workspace.open_bundle(None)).bundle.is_intact(WEIGHTS)
    assert "only 2 of its 4 epochs" in notes[-1]
