"""Kills, full disks, other commands, and bundles that are read-only, damaged or from elsewhere."""

import errno
import json
import os
import shutil
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import events, files
from pipeline.bundle import workspace
from pipeline.bundle.architecture import Architecture
from pipeline.bundle.manifest import FOREIGN_ONNX, MANIFEST, Manifest, Provenance
from pipeline.bundle.store import Bundle
from pipeline.data.labels import Labels
from pipeline.errors import BadInput, PipeError
from pipeline.images.preprocessing import Preprocess
from pipeline.models import weights
from pipeline.precisions.variants import FP32_ONNX
from pipeline.results import result_files, tuning
from pipeline.system.worker import Worker
from stages import bench, tune
from stages.bench import schedule
from stages.common.artifacts import ArtifactStore
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import (
    BuildOptions,
    DataOptions,
    Destination,
    RowFilter,
    RunOptions,
    Timing,
    TuneOptions,
)
from stages.export import export
from stages.load import LoadOptions, load
from stages.train import train
from tests import made_up
from tests.helpers import choosing, colour_folders, outcome, pipe, started
from tests.onnx_models import classifier

ORT = RunOptions(("ort",), ("cpu",), ("fp32",))


@pytest.fixture
def small(tmp_path, monkeypatch):
    """A bundle that every stage takes a moment over."""
    monkeypatch.chdir(tmp_path)
    data = str(colour_folders(tmp_path / "data", 10))
    return load(classifier("m.onnx", layout="NHWC"), LoadOptions(labels=data, data=data))


def stages(out):
    bundle = load("m.onnx", LoadOptions(labels="data", data="data", destination=Destination(out)))
    made = export(Context(bundle, Inputs(build=BuildOptions(search_time=0))))
    targets, labels = made_up.truth(20)
    result_files.save(bundle, made_up.result(targets, made_up.row("ort fp32", labels, 100)))
    return {each.path.name: each.sha256 for each in made}


def at_each_write(monkeypatch, action):
    """Just before a file's bytes are made to last, and just after it takes its name."""
    fsync, rename = os.fsync, Path.replace
    monkeypatch.setattr(os, "fsync", lambda handle: (action(), fsync(handle))[1])
    monkeypatch.setattr(Path, "replace", lambda *paths: (rename(*paths), action())[0])


def assert_sound(path):
    bundle = Bundle(path)
    assert all(map(bundle.is_intact, bundle.manifest.files))
    assert not list(path.rglob(".draft-*"))


def test_after_a_kill_at_any_write_the_same_commands_finish_the_job(small, tmp_path, monkeypatch):
    moments = []
    with monkeypatch.context() as during:  # a copy holds just what a kill would leave
        at_each_write(during, lambda: moments.append(shutil.copytree("out", f"moment-{len(moments)}")))
        expected = stages(Path("out"))
    assert len(moments) > 30
    for left in map(Path, moments):
        assert not workspace.is_bundle(left) or Bundle(left)
        assert stages(left) == expected
        assert_sound(left)


def test_after_a_full_disk_at_any_write_the_same_commands_finish_the_job(small, monkeypatch):
    expected, fsync = stages(Path("whole")), os.fsync
    for room in range(15):
        writes = iter(range(room))

        def fill(handle, writes=writes):
            if next(writes, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(handle)

        with monkeypatch.context() as during:
            during.setattr(os, "fsync", fill)
            with pytest.raises(OSError, match="No space"):
                stages(Path(f"out-{room}"))
        assert stages(Path(f"out-{room}")) == expected
        assert_sound(Path(f"out-{room}"))


def test_the_same_train_command_goes_on_from_where_a_kill_left_it(colours, monkeypatch):
    options, moments = choosing(replace(colours, destination=Destination(Path("out"))), epochs=2), []
    with monkeypatch.context() as during:
        at_each_write(during, lambda: moments.append(shutil.copytree("out", f"moment-{len(moments)}")))
        expected = outcome(train(options).path)
    for left in moments[::5]:
        assert (
            outcome(train(replace(options, destination=Destination(Path(left)), keeps_finished=True)).path)
            == expected
        )
    with pytest.raises(BadInput, match="--overwrite"):
        train(options)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_no_child_outlives_an_interrupt_or_a_kill(small, tmp_path, sent):
    with started(
        [
            "bench",
            "--engine",
            "ort",
            "--precision",
            "fp32",
            "--batch-size",
            "1,2",
            "--feed",
            "pillow",
            "--iterations",
            10**8,
        ],
        tmp_path,
    ) as command:
        while len(children := psutil.Process(command.pid).children()) < 2:
            assert command.poll() is None
            time.sleep(0.05)
        time.sleep(1.5)
        command.send_signal(sent)
        try:
            assert command.wait(30) == (130 if sent == signal.SIGINT else -9)
        finally:
            command.kill()
    for _ in range(1 if sent == signal.SIGINT else 200):
        with suppress(psutil.NoSuchProcess):
            children = [
                each for each in children if each.is_running() and each.status() != psutil.STATUS_ZOMBIE
            ]
        time.sleep(0.05 * bool(children))
    assert not children
    assert_sound(small.path)


def test_two_commands_on_one_bundle_make_each_file_once(small, tmp_path):
    with ThreadPoolExecutor() as pool:
        runs = list(
            pool.map(
                lambda _: pipe("export", "--search-time", 0, "--json", cwd=tmp_path).json["artifacts"],
                range(2),
            )
        )
    assert [sorted((a["reused"], b["reused"])) for a, b in zip(*runs, strict=True)] == [[False, True]] * 4
    assert_sound(small.path)


def test_a_command_stops_if_its_model_is_replaced_under_it(small):
    exporter = Context(small)
    load(classifier("m.onnx"), LoadOptions(destination=Destination(small.path, overwrite=True)))
    with pytest.raises(BadInput, match="Another command changed the model"):
        exporter.artifacts.onnx(FP32_ONNX)
    assert list(Bundle(small.path).manifest.files) == [FOREIGN_ONNX]


def test_bench_recommends_nothing_if_its_model_is_replaced_while_it_measures(small, monkeypatch):
    measure = schedule.measure_accuracy_and_speed

    def measure_and_replace(*arguments):
        measure(*arguments)
        load(classifier("m.onnx"), LoadOptions(destination=Destination(small.path, overwrite=True)))

    monkeypatch.setattr(schedule, "measure_accuracy_and_speed", measure_and_replace)
    with pytest.raises(BadInput, match="Another command changed the model"):
        bench.bench(Context(small, Inputs(DataOptions(feeds=("pillow",)))), ORT, Timing(1, 2, 2))


def test_tune_fails_if_it_cannot_store_its_result(small, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tuning, "store", fill)
    with pytest.raises(OSError, match="No space"):
        tune.tune(Context(small, Inputs(DataOptions(feeds=("pillow",)))), ORT, TuneOptions(time_limit=0))


def test_after_new_weights_no_tuning_is_current(digits):
    (found,) = tuning.stored(digits)
    assert tuning.is_current(digits, found)
    digits.write_model(
        weights.serialize({key: t + 1 for key, t in weights.restore(digits).state_dict().items()})
    )
    assert not tuning.is_current(digits, found)


def test_a_read_only_bundle_is_benchmarked_and_left_as_it_was(small, monkeypatch, notes):
    before, touch = sorted(small.path.rglob("*")), Path.touch

    def refusing(path):  # root may write anywhere, whatever the permissions
        if path.is_relative_to(small.path):
            raise PermissionError(errno.EROFS, "Read-only file system")
        touch(path)

    monkeypatch.setattr(Path, "touch", refusing)
    job = Context(workspace.open_bundle(small.path), Inputs(DataOptions(feeds=("pillow",))))
    done = bench.bench(job, ORT, Timing(1, 2, 2))
    assert (done.result.rows[0].top1, done.error, sorted(small.path.rglob("*"))) == (1, None, before)
    assert "is read-only" in notes[0]
    assert result_files.open_result(small.path).path == done.saved_as


@pytest.mark.parametrize("home", ["read-only", "unknown"])
def test_a_read_only_bundle_needs_no_home(small, tmp_path, monkeypatch, notes, home):
    def no_account():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr(Path, "home", no_account if home == "unknown" else lambda: tmp_path / "home")
    monkeypatch.setattr(files, "takes_files", lambda folder: not folder.is_relative_to(tmp_path))
    assert files.cache_folder() == Path(os.environ["PIPE_CACHE"])
    monkeypatch.delenv("PIPE_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    with pytest.raises(BadInput, match="Set PIPE_CACHE"):
        workspace.open_bundle(small.path)
    copy = workspace.open_bundle(small.path, for_inference=True)
    assert not copy.path.is_relative_to(tmp_path)
    assert Context(copy).artifacts.onnx(FP32_ONNX).path.is_file()
    assert "Set PIPE_CACHE" in notes[0]


def test_a_damaged_file_is_remade_or_named(digits, notes):
    for name in digits.manifest.files:
        if name.startswith(("results/", "tuning/", "onnx/fp16")):
            (digits.path / name).write_bytes((digits.path / name).read_bytes()[:-2] + b"  ")
    assert not export(Context(digits), ["fp16"])[0].reused
    assert (tuning.stored(digits), result_files.newest_in(digits)) == ([], None)
    assert [Path(note.split()[0]).parent.name for note in notes if "damaged" in note] == ["tuning", "results"]
    (digits.path / "weights.safetensors").write_bytes(b"x")
    with pytest.raises(BadInput, match=r"weights\.safetensors is missing or damaged"):
        weights.restore(digits)


@pytest.mark.parametrize(
    "architecture",
    [
        Architecture("timm/hf-hub:someone/model", 10),
        Architecture("timm/resnet18", 10, {"checkpoint_path": "x.pt"}),
    ],
)
def test_a_bundle_cannot_make_pipe_fetch_or_open_other_files(digits, architecture):
    digits.update(architecture=architecture)
    with pytest.raises(BadInput, match=r"timm has no model|pipe's to set"):
        weights.restore(digits)


def test_nothing_is_written_or_deleted_through_a_link(small, tmp_path):
    export(Context(small), ["fp32"])
    shutil.move(small.path / "onnx", outside := tmp_path / "outside")
    (small.path / "onnx").symlink_to(outside)
    for action in (
        lambda: export(Context(small), ["fp16"]),
        lambda: Bundle.create(small.path, small.manifest),
    ):
        with pytest.raises(BadInput, match="leads out of the bundle"):
            action()
    assert [path.name for path in outside.iterdir()] == ["fp32.onnx"]


class Slow:
    def work(self, seconds, is_alive):
        for _ in range(int(seconds * 10)):
            time.sleep(0.1)
            if is_alive:
                events.heartbeat()
        return "done"


def test_a_hung_process_times_out_and_a_busy_one_does_not():
    with Worker(Slow) as worker:
        worker._timeout = 1.5  # only now, since starting it takes as long
        assert worker.call(Slow.work, 2, True) == "done"
        with pytest.raises(PipeError, match=r"did not respond for 1\.5 s"):
            worker.call(Slow.work, 60, False)


def test_a_hung_row_fails_alone(small, tmp_path, monkeypatch):
    export(Context(small), ["fp32", "fp16"])
    hung, real = tmp_path / "hung.onnx", ArtifactStore.for_config
    os.mkfifo(hung)  # opening it waits for ever
    monkeypatch.setattr(
        ArtifactStore,
        "for_config",
        lambda *given: replace(real(*given), path=hung) if given[1].precision == "fp16" else real(*given),
    )
    job = Context(small, Inputs(DataOptions(feeds=("pillow",))))
    done = bench.evaluate(job, replace(ORT, precisions=("fp16", "fp32")), RowFilter(timeout=6))
    assert [row.status for row in done.result.rows] == ["failed", "ok"]
    assert "longer --timeout" in done.result.rows[0].reason


def test_a_batch_that_cannot_fit_fails_its_row_at_once(small):
    small.update(preprocess=replace(small.preprocess, size=(8192, 8192)))
    (row,) = bench.evaluate(Context(small), replace(ORT, batch_sizes=(65536,))).result.rows
    assert (row.status, "smaller --batch-size" in row.reason) == ("failed", True)


NUMBERS = st.floats(0.01, 1)
JSON = st.recursive(st.none() | st.booleans() | st.integers() | NUMBERS | st.text(), st.lists, max_leaves=4)


@given(
    st.lists(st.text(), min_size=2, max_size=5),
    st.tuples(NUMBERS, NUMBERS, NUMBERS),
    st.dictionaries(st.text(), JSON, max_size=3),
    st.binary(),
)
def test_any_bundle_opens_as_it_was_saved(names, mean, anything, content):
    manifest = Manifest(
        Architecture("timm/x", len(names), anything),
        Labels(tuple(names)),
        Preprocess((3, 5), mean, mean, crop_fraction=0.1 + mean[0]),
        names[0],
        names[1],
    )
    recipe = Provenance({}, anything)
    with tempfile.TemporaryDirectory() as folder:
        with Bundle.create(Path(folder, "a"), manifest).writing("onnx/x", recipe) as (temporary, details):
            temporary.write_bytes(content)
            details |= anything
        moved = Bundle(Path(shutil.move(Path(folder, "a"), Path(folder, "b"))))
        assert replace(moved.manifest, files={}) == manifest
        assert (moved.is_current("onnx/x", recipe.settings), moved.manifest.files["onnx/x"].details) == (
            True,
            anything,
        )


@pytest.mark.parametrize(
    "change",
    [
        {"labels": "abc"},
        {"labels": ["a", "b"]},
        {"data": 3},
        {"training": {}},
        {"architecture": {"name": 1, "classes": 3}},
        {"format": "1"},
    ],
    ids=str,
)
def test_a_manifest_with_a_wrong_field_is_called_damaged(small, change):
    files.write_json(small.path / MANIFEST, json.loads((small.path / MANIFEST).read_text()) | change)
    with pytest.raises(BadInput, match="is damaged"):
        Bundle(small.path)
