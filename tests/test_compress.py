"""`pipe compress`. No test asserts a speed, so the clock's answer is given."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pipe_classifier as pc
from pipeline import events, files
from pipeline.bundle import image_lists
from pipeline.bundle.store import Bundle
from pipeline.data.sources import open_data
from pipeline.errors import Stopped
from pipeline.results.records import document
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import DataOptions
from stages.compress import distillation
from stages.compress import images as compression_images
from stages.compress.baseline import Baseline
from stages.compress.search import Search, _Rung
from tests.helpers import check_schema, pipe

DIGITS = open_data("digits")
QUICK = {"engine": "ort", "precision": "fp32", "device": "cpu", "keep_accuracy": 0.95}


@pytest.fixture
def original(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Baseline, "speedup_of", lambda *_: 10.0)
    monkeypatch.setattr(Search, "_next_rung", lambda _: None)
    return digits


def hashes(folder):
    return {path: files.sha256(path) for path in folder.rglob("*") if path.is_file()}


def test_a_smaller_input_in_int8_keeps_the_budget_and_the_original_is_untouched(original):
    before = hashes(original.path)
    how = QUICK | {"precision": "int8", "keep_accuracy": 0.98}
    found = pc.compress_model(original.path, method="resize,cascade", out="small", **how)
    check_schema(document("compress", **found))
    assert hashes(original.path) == before
    assert found["chosen"]["method"].startswith("resize")
    assert found["chosen"]["kept_at_least"] >= 0.98
    assert found["chosen"] in found["candidates"]
    assert found["candidates"][1]["multiply_adds"] < found["candidates"][0]["multiply_adds"]

    bundle = Bundle(Path(found["bundle"]))
    assert bundle.manifest.compression.finished
    assert not list(bundle.path.glob(".pipe-*/"))
    assert image_lists.recorded(bundle, image_lists.COMPRESSION).isdisjoint(DIGITS.split("test").digests)
    shutil.rmtree(original.path)
    assert all(artifact.reused for artifact in pc.export_onnx(bundle.path, precision="fp32"))
    reference, row = pc.evaluate(bundle.path, engine="ort", precision="int8").rows
    assert row.top1 >= 0.97 * reference.top1
    assert pc.tune_settings(bundle.path, engine="ort", precision="int8", time_limit=1)["precision"] == "int8"
    with pytest.raises(pc.BadInput, match="compressed already"):
        pc.compress_model(bundle.path)


def test_with_nothing_faster_it_recommends_the_original_and_writes_nothing(original, monkeypatch):
    monkeypatch.setattr(Baseline, "speedup_of", lambda *_: 1.0)
    found = pc.compress_model(original.path, method="resize,cascade", out="small", **QUICK)
    assert (found["chosen"]["method"], found["bundle"]) == ("original", str(original.path))
    assert not Path("small").exists()


@pytest.mark.parametrize("had_bundle", [False, True])
def test_a_model_that_turns_out_unsafe_leaves_the_folder_as_it_was(original, monkeypatch, had_bundle):
    if had_bundle:
        shutil.copytree(original.path, "small")

    def run(search, after_each, _):
        search._try_rung(_Rung(next(search._families()), 1))
        assert search.best
        after_each()
        search.offers = []

    def visible():
        return [path for path in sorted(Path("small").rglob("*")) if "/." not in str(path)]

    before = visible()
    monkeypatch.setattr(Search, "run", run)
    found = pc.compress_model(original.path, method="resize,cascade", out="small", overwrite=True, **QUICK)
    assert (found["chosen"]["method"], visible()) == ("original", before)


def test_an_onnx_model_is_compressed_on_unlabelled_images_and_tested_on_the_rest(original, tmp_path):
    (tmp_path / "loose").mkdir()
    for index, pixels in enumerate(DIGITS.split("train").images[:600]):
        Image.fromarray(pixels).save(tmp_path / "loose" / f"{index}.png")
    (tmp_path / "a/b").mkdir(parents=True)
    foreign = shutil.copy(original.path / "onnx/fp32.onnx", tmp_path / "a/b/model.onnx")
    student = original.path
    with pytest.raises(pc.CheckFailed, match="images, apart from the test set and the student's training"):
        pc.compress_model(foreign, data="digits", student=student, keep_accuracy=0.99)
    found = pc.compress_model(foreign, data="loose", student=student, method="cascade", out="small", **QUICK)
    assert (found["chosen"]["method"], found["chosen"]["top1"]) == ("student+cascade", None)
    bundle = Bundle(Path(found["bundle"]))
    test_set = Context(bundle, Inputs(DataOptions("loose"))).data.test_set
    assert len(test_set) == 200
    assert image_lists.recorded(bundle, image_lists.COMPRESSION).isdisjoint(test_set.digests)
    with pytest.raises(pc.Unavailable, match="loaded from ONNX"):
        pc.Classifier.open(bundle.path, engine="torch")

    found = pc.compress_model(foreign, data="digits", method="resize,cascade", out="resized", **QUICK)
    assert Bundle(Path(found["bundle"])).manifest.architecture.is_onnx


def test_an_interrupt_keeps_the_best_so_far_and_the_distillation_resumes_exactly(original, monkeypatch):
    monkeypatch.setattr(distillation, "_MAX_EPOCHS", 4)
    how = QUICK | {"student": "cifar_resnet8", "keep_accuracy": 0.8}
    trained = []
    train = distillation._train

    def recording(trainer, *arguments):
        train(trainer, *arguments)
        trained.append(trainer.model.state_dict())

    def interrupt(event):
        if getattr(event, "activity", "") == "Distilling" and event.done == event.total // 2 + 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(distillation, "_train", recording)
    with (
        events.listening(interrupt),
        pytest.raises(Stopped, match="best model so far is in small") as stopped,
    ):
        pc.compress_model(original.path, out="small", **how)
    assert stopped.value.result["chosen"]["method"].startswith("resize")
    assert not Bundle(Path("small")).manifest.compression.finished

    with events.collecting_notes() as notes:
        found = pc.compress_model(original.path, out="small", method="distill", **how)
    assert any(note.startswith("Resuming the distillation after 2 epoch(s) and 3 step(s)") for note in notes)
    assert (found["chosen"]["method"], found["chosen"]["agreement"] > 0.85) == ("distill", True)
    pc.compress_model(original.path, out="again", method="distill", **how)
    resumed, whole = trained
    assert all(np.array_equal(resumed[key], whole[key]) for key in whole)
    with pytest.raises(pc.BadInput, match="already holds a bundle"):
        pc.compress_model(original.path, out="small", **how)


def test_an_interrupted_rerun_replaces_the_earlier_model_only_with_a_faster_one(original, monkeypatch):
    def run(search, after_each, _):
        search._try_rung(_Rung(next(search._families()), 1))
        after_each()
        raise KeyboardInterrupt

    def interrupted_at(speedup):
        monkeypatch.setattr(Baseline, "speedup_of", lambda *_: speedup)
        with pytest.raises(Stopped) as stopped:
            pc.compress_model(original.path, method="resize,cascade", out="small", **QUICK)
        return str(stopped.value), Path("small/bundle.json").stat().st_mtime_ns

    monkeypatch.setattr(Search, "run", run)
    _, first = interrupted_at(10.0)
    message, second = interrupted_at(5.0)
    assert "small keeps the faster model of the earlier search" in message
    assert second == first
    message, third = interrupted_at(20.0)
    assert "best model so far is in small" in message
    assert third != first


def test_no_image_has_two_roles_and_the_unseen_ones_validate_first(original):
    images = compression_images.choose(Context(original), 0.95)
    fitting = set(images.fitting.digests)
    assert fitting
    assert fitting <= set(DIGITS.split("train").digests)
    assert fitting.isdisjoint(images.validation.digests)
    unseen = images.validation.digests[: (~images.is_seen).sum()]
    assert set(unseen) == set(DIGITS.split("val").digests)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--limit", 100], 1, "too few to choose a model safely. A budget of 99% needs at least 280"),
        (["--method", "prune"], 2, "Choose from resize, distill, cascade"),
        (["--keep-accuracy", 1], 2, "Lower --keep-accuracy"),
        (["--out", "artifacts/digits/inside"], 2, "overlaps the original"),
        (["--student", "./nope"], 2, "does not exist"),
        (["--student", "cifar_resnet8", "--method", "cascade"], 2, "Add distill to --method"),
        (["--data", "fake"], 2, "needs real images"),
    ],
)
def test_what_cannot_work_is_refused_before_the_search(digits, tmp_path, flags, status, message):
    before = hashes(tmp_path)
    assert message in pipe("compress", *flags, "--json", cwd=tmp_path, status=status).json["error"]
    assert hashes(tmp_path) == before


@pytest.mark.slow
def test_run_compresses_first(digits, tmp_path):
    flags = [
        "--compress",
        "--compress-time",
        30,
        "--method",
        "resize,cascade",
        "--time-limit",
        3,
        "--engine",
        "ort",
    ]
    found = pipe("run", "digits", *flags, "--json", cwd=tmp_path).json
    models = {"original"} if found["chosen"]["method"] == "original" else {"original", "compressed"}
    assert {row["model"] for row in found["rows"]} == models
