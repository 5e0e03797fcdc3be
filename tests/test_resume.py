import shutil
import signal
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import torchvision

from pipeline import events, files
from pipeline.bundle import workspace
from pipeline.bundle.manifest import LAST, WEIGHTS
from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput, Stopped
from pipeline.images.preprocessing import PreprocessChanges
from stages.common.context import Context
from stages.common.options import Destination
from stages.train import TrainOptions, session, train
from tests.helpers import FEEDS, choosing, interrupt, needs_gpu, outcome, photo, pipe

RESUME = TrainOptions(resume=True)
DIGITS_RUN = "train", "--epochs", 8, "--augment", "pad-crop,cutout", "--device", "cpu", "--log-every", 1


@contextmanager
def ctrl_c(activity, done):
    def press(event):
        if isinstance(event, events.Progress) and event.activity.startswith(activity) and event.done == done:
            signal.raise_signal(signal.SIGINT)

    with events.listening(press), pytest.raises(Stopped, match="--resume"):
        yield


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return outcome(pipe(*DIGITS_RUN, "--json", cwd=tmp_path_factory.mktemp("unbroken")).json["bundle"])


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (signal.SIGINT, 130),
        pytest.param(signal.SIGTERM, 130, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, -9, marks=pytest.mark.slow),
    ],
)
def test_after_a_signal_it_reaches_the_very_same_weights(unbroken, tmp_path, sent, status):
    log = interrupt(*DIGITS_RUN, cwd=tmp_path, after="Epoch 2 of 8: 3 of", sent=sent, status=status)
    assert ("--resume" in log) == (sent != signal.SIGKILL)
    resumed = pipe("train", "--resume", "--json", cwd=tmp_path)
    assert "Epoch 8 " in resumed.stderr
    assert "Epoch 1 " not in resumed.stderr
    assert outcome(resumed.json["bundle"]) == unbroken


@pytest.mark.parametrize("feed", FEEDS)
def test_every_feed_resumes_within_an_epoch(colours, feed, notes):
    options = replace(
        choosing(colours, epochs=3, augment=("resized-crop", "mirror"), balance=True), feed=feed
    )
    expected = outcome(train(options).path)
    with ctrl_c("Epoch 2", 2):
        train(options)
    Context(workspace.open_bundle(None))
    assert "only 1 of its 3 epochs" in notes[-1]
    with ctrl_c("Validating epoch 2", 0):
        train(RESUME)
    assert outcome(train(replace(options, resume=True)).path) == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def test_dropout_and_adams_moments_resume_too(colours, device):
    options = replace(
        choosing(colours, epochs=2, optimizer="adamw", accumulate=2, deterministic=True),
        arch="squeezenet1_1",
        preprocess=PreprocessChanges(size=(32, 32)),
        device=device,
        log_every=1,
    )
    expected = outcome(train(options).path)
    with ctrl_c("Epoch 1", 1):
        train(options)
    assert outcome(train(RESUME).path) == expected


@pytest.mark.slow
def test_a_kill_between_any_two_writes_loses_nothing(colours, tmp_path, monkeypatch):
    options = choosing(colours, epochs=2, batch_size=16)
    atomic_rename = files.atomic_rename
    copies = []

    def rename_and_copy(temporary, path):
        atomic_rename(temporary, path)
        copies.append(shutil.copytree(tmp_path / "out", tmp_path / f"killed-{len(copies)}"))

    with monkeypatch.context() as patch:
        patch.setattr(files, "atomic_rename", rename_and_copy)
        patch.setattr(session, "_SECONDS_BETWEEN_SAVES", 0)
        expected = outcome(train(replace(options, destination=Destination(tmp_path / "out"))).path)
    assert len(copies) > 20
    for copy in copies:
        assert outcome(train(replace(RESUME, resume_from=copy)).path) == expected


def test_a_damaged_last_checkpoint_gives_way_to_the_best(colours, notes):
    bundle = train(colours)
    expected = outcome(bundle.path)
    content = bytearray((bundle.path / LAST).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4000] = bytes(4000)
    (bundle.path / LAST).write_bytes(content)
    assert outcome(train(RESUME).path) == expected
    assert any("Going back to the best" in note for note in notes)


def test_the_first_command_keeps_a_later_rate_and_naming_the_bundle_sets_it(colours):
    first = replace(choosing(colours, epochs=1, lr=0.1), resume=True)
    path = train(first).path
    runs = choosing(RESUME, lr=0.01), first, replace(first, resume_from=path)
    assert [train(run).manifest.training["settings"]["lr"] for run in runs] == [0.01, 0.01, 0.1]


def test_a_bundle_with_no_finished_epoch_says_so(colours):
    with ctrl_c("Epoch 1", 1):
        train(colours)
    with pytest.raises(BadInput, match="no epoch has finished"):
        Context(workspace.newest_bundle(with_weights=False))


def test_a_run_can_be_lengthened_and_its_data_moved(colours, tmp_path):
    first = train(choosing(colours, epochs=1))
    moved = shutil.move(colours.data, tmp_path / "moved")
    longer = train(
        TrainOptions(str(moved), given_settings={"epochs": 2}, resume=True, resume_from=first.path)
    )
    assert [epoch["epoch"] for epoch in longer.manifest.training["history"]] == [1, 2]
    assert longer.manifest.data == str(moved)
    photo(16, 16).save(moved / "red/new.png")
    with pytest.raises(BadInput, match="have changed since this run started"):
        train(RESUME)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"given_settings": {"batch_size": 16}}, "--batch-size cannot change .* has 78"),
        ({"given_settings": {"augment": ()}}, "--augment cannot change .* has pad-crop"),
        ({"given_settings": {"seed": 5}}, "--seed cannot change .* has 0"),
        ({"given_settings": {"balance": True}}, "--balance cannot change .* has off"),
        ({"arch": "resnet18"}, "--arch cannot change"),
        ({"preprocess": PreprocessChanges(size=(16, 16))}, "--size cannot change"),
    ],
)
def test_a_change_that_would_make_another_run_is_refused(digits, change, message):
    with pytest.raises(BadInput, match=message):
        train(replace(RESUME, resume_from=digits.path, **change))
    assert Bundle(digits.path).manifest == digits.manifest


@pytest.mark.parametrize("has_scheduler", [True, False])
def test_a_checkpoint_of_the_imagenet_example_goes_on(colours, tmp_path, has_scheduler):
    model = torch.nn.DataParallel(torchvision.models.shufflenet_v2_x0_5())
    sgd = torch.optim.SGD(model.parameters(), 0.05, momentum=0.8, weight_decay=0)
    for parameter in model.parameters():
        sgd.state[parameter]["momentum_buffer"] = torch.randn_like(parameter)
    extra = {"scheduler": torch.optim.lr_scheduler.StepLR(sgd, 30).state_dict()} if has_scheduler else {}
    sgd.param_groups[0]["lr"] = 0.005
    saved = {"arch": "shufflenet_v2_x0_5", "state_dict": model.state_dict(), "optimizer": sgd.state_dict()}
    torch.save(
        saved | extra | {"epoch": 31, "best_acc1": torch.tensor(50.0)}, tmp_path / "checkpoint.pth.tar"
    )

    options = replace(RESUME, data=colours.data, device="cpu", resume_from=tmp_path / "checkpoint.pth.tar")
    with pytest.raises(BadInput, match="31 epochs already"):
        train(replace(options, given_settings={"epochs": 31}))
    bundle = train(
        replace(options, given_settings={"epochs": 32}, preprocess=PreprocessChanges(size=(32, 32)))
    )
    (epoch,) = bundle.manifest.training["history"]
    assert (epoch["epoch"], epoch["lr"], bundle.is_intact(WEIGHTS)) == (32, pytest.approx(0.005), True)
    # The whole epoch is one step, in which the head's bias has a gradient that sums to nothing.
    after = torch.load(bundle.path / LAST)["optimizer"]["fc.bias"]["momentum_buffer"]
    before = sgd.state[model.module.fc.bias]["momentum_buffer"][:3]
    assert after.sum().item() == pytest.approx(0.8 * before.sum().item(), abs=1e-4)
    again = train(replace(options, given_settings={"epochs": 33}))
    assert (again.path, again.manifest.training["history"][0]) == (bundle.path, epoch)
    assert 'arch = "torchvision/shufflenet_v2_x0_5"' in (bundle.path / "train.toml").read_text()
