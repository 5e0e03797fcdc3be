"""--overwrite: nothing old goes until the new is in place, and the user's own files never go."""

import errno
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from pipeline import events, files
from pipeline.bundle.manifest import WEIGHTS
from pipeline.bundle.store import Bundle
from pipeline.errors import PipeError, Stopped
from stages import load_model, pack_model
from stages.common.options import Destination
from stages.train import session, train
from tests.helpers import choosing


def visible_files(folder):
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    shown = [path for path in paths if not any(part.startswith(".") for part in path.parts)]
    return {path.as_posix(): files.sha256(folder / path) for path in shown}


def is_whole(bundle):
    return WEIGHTS in bundle.manifest.files and all(map(bundle.is_intact, bundle.manifest.files))


def load_over_itself(bundle):
    architecture = bundle.manifest.architecture.name
    return load_model(bundle.path / WEIGHTS, arch=architecture, out=bundle.path, overwrite=True)


@pytest.fixture
def full_disk(monkeypatch):
    """No model can be written, though small files can."""
    write_bytes = Path.write_bytes

    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def write_if_small(path, content):
        return refuse() if len(content) > 50_000 else write_bytes(path, content)

    def fill():
        monkeypatch.setattr(Path, "write_bytes", write_if_small)
        monkeypatch.setattr(shutil, "copyfile", refuse)

    return fill


@pytest.fixture
def killed_copies(digits, tmp_path, monkeypatch):
    """The bundle's folder as a kill after each rename would leave it."""
    atomic_rename = files.atomic_rename
    copies = []

    def rename_and_copy(temporary, path):
        atomic_rename(temporary, path)
        if path.is_relative_to(digits.path):
            copies.append(shutil.copytree(digits.path, tmp_path / f"killed-{len(copies)}"))

    with monkeypatch.context() as patch:
        patch.setattr(files, "atomic_rename", rename_and_copy)
        yield copies, patch.undo


def test_a_full_disk_leaves_the_old_bundle(digits, full_disk):
    before = visible_files(digits.path)
    full_disk()
    with pytest.raises((OSError, PipeError), match=r"(?i)space|full"):
        load_over_itself(digits)
    assert visible_files(digits.path) == before
    assert not (digits.path / ".pipe-staging").exists()


def test_a_kill_while_loading_leaves_the_old_bundle_or_the_new(digits, killed_copies):
    copies, stop_copying = killed_copies
    load_over_itself(digits)
    stop_copying()
    opened = [Bundle(copy) for copy in copies]
    assert all(map(is_whole, opened))
    new_files = frozenset({"weights.safetensors", "roles/training.txt", "roles/judging.txt"})
    assert {frozenset(bundle.manifest.files) for bundle in opened} == {
        frozenset(digits.manifest.files),
        new_files,
    }
    assert not list((digits.path / "checkpoints").iterdir())


def test_a_kill_while_training_leaves_a_model(digits, colours, killed_copies, monkeypatch):
    copies, stop_copying = killed_copies
    monkeypatch.setattr(session, "_SECONDS_BETWEEN_SAVES", 0)
    train(replace(choosing(colours, epochs=1), destination=Destination(digits.path, overwrite=True)))
    stop_copying()
    opened = [Bundle(copy) for copy in copies]
    assert all(map(is_whole, opened))
    assert {bundle.manifest.architecture.classes for bundle in opened} == {10, 3}
    assert len(list((digits.path / "tensorboard").iterdir())) == 1


def test_a_stop_within_the_first_epoch_keeps_the_old_model(digits, colours):
    def press_ctrl_c(event):
        if isinstance(event, events.Progress) and event.activity.startswith("Epoch 1") and event.done == 1:
            signal.raise_signal(signal.SIGINT)

    before = visible_files(digits.path)
    with events.listening(press_ctrl_c), pytest.raises(Stopped, match="still holds its earlier model"):
        train(replace(colours, destination=Destination(digits.path, overwrite=True)))
    assert visible_files(digits.path) == before


def test_the_users_own_model_in_a_bundle_is_set_aside(digits, notes):
    (digits.path / "model.onnx").write_text("mine")
    loaded = load_model(digits.path / "onnx/fp32.onnx", out=digits.path, overwrite=True)
    assert Bundle(loaded).is_intact("model.onnx")
    assert (digits.path / "model.onnx.old").read_text() == "mine"
    assert any("kept as model.onnx.old" in str(note) for note in notes)


def test_a_full_disk_leaves_the_old_pack(digits, tmp_path, full_disk):
    pack = pack_model(digits.path, precision="fp32", out=tmp_path / "pack")
    before = visible_files(pack.path)
    full_disk()
    with pytest.raises((OSError, PipeError), match=r"(?i)space|full"):
        pack_model(digits.path, precision="int8", out=pack.path, overwrite=True)
    assert visible_files(pack.path) == before
    assert not list(pack.path.glob(".*"))


def test_the_users_own_models_in_a_pack_are_set_aside(digits, tmp_path):
    pack = pack_model(digits.path, precision="fp32", out=tmp_path / "pack")
    for name in ("model.onnx", "model.onnx.old", "model.plan"):
        (pack.path / name).write_text(f"my {name}")
    pack_model(digits.path, precision="int8", out=pack.path, overwrite=True)
    assert {path.name: path.read_text() for path in pack.path.glob("*.old*")} == {
        "model.onnx.old": "my model.onnx.old",
        "model.onnx.old1": "my model.onnx",
        "model.plan.old": "my model.plan",
    }
    pack_model(digits.path, precision="fp32", out=pack.path, overwrite=True)
    assert len(list(pack.path.glob("*.old*"))) == 3


def test_a_plan_stays_while_its_model_does(digits, tmp_path):
    pack = pack_model(digits.path, precision="fp32", out=tmp_path / "pack")
    (pack.path / "model.plan").write_text("built from this model")
    (pack.path / "README.md").write_text("an older card")
    pack_model(digits.path, precision="fp32", out=pack.path, overwrite=True)
    assert (pack.path / "model.plan").is_file()
