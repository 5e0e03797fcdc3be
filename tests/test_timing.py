"""bench-train, bench-feed and profile. Only what is planted is slow enough to be sure of."""

import json
import pstats
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from pipeline.data.sources import open_data
from pipeline.engines.base import RunConfig
from pipeline.errors import Unavailable
from pipeline.feeds import tensors
from pipeline.feeds.base import Batch
from pipeline.feeds.dataloader import TorchLoader
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import IMAGENET, PreprocessChanges
from pipeline.models.zoo import cifar_resnet
from pipeline.profiling.records import Detail
from pipeline.runtime.session import EngineSession, SessionSpec
from pipeline.system import environment
from pipeline.system.devices import CPU, CUDA
from pipeline.system.distributed.dist_info import DistInfo
from pipeline.system.distributed.process_group import ProcessGroup
from stages import profile
from stages.bench_train import Trials, steps
from stages.common.context import Context
from stages.common.options import Destination, Timing
from stages.load import LoadOptions, load
from stages.profile.stage import _profile_session, _profile_steps
from tests.helpers import colour_folders, needs_gpu, needs_openvino, pipe

DELAY = 0.1
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]


def measured(options, trials, device="cpu"):
    return steps.measure(
        trials,
        replace(options, device=device),
        options.open_data(),
        ProcessGroup(DistInfo(), torch.device(device)),
    )


def plant(monkeypatch, owner, name):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: (time.sleep(DELAY), real(*args, **kwargs))[1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("owner", "name", "phase", "bottleneck"),
    [
        (Batch, "checked_images", "data", "data"),
        (cifar_resnet.CifarResNet, "forward", "forward", "model"),
        (torch.Tensor, "backward", "backward", "model"),
        (torch.optim.SGD, "zero_grad", "update", "model"),
    ],
)
def test_a_planted_delay_shows_in_its_own_phase(colours, monkeypatch, device, owner, name, phase, bottleneck):
    plant(monkeypatch, owner, name)
    result = measured(colours, Trials(("pillow",), timing=Timing(1, 4, 2)), device)
    (row,) = result.rows
    assert (max(row.phases_ms, key=row.phases_ms.get), result.bottleneck) == (phase, bottleneck)
    assert 900 * DELAY <= row.phases_ms[phase] <= sum(row.phases_ms.values()) <= 1.01 * row.step_ms
    assert row.images_per_s == pytest.approx(result.workload["batch_size"] * 1000 / row.step_ms)
    assert result.sentence.startswith(f"The {bottleneck} is the bottleneck")


def test_each_row_runs_in_its_own_layout_and_forward_only_learns_nothing(colours, monkeypatch):
    seen = set()
    forward = cifar_resnet.CifarResNet.forward

    def watch(model, images):
        if model.training:
            seen.add(
                (
                    images.is_contiguous(),
                    model.layer1[0].conv1.weight.is_contiguous(),
                    torch.is_grad_enabled(),
                )
            )
        return forward(model, images)

    monkeypatch.setattr(cifar_resnet.CifarResNet, "forward", watch)
    result = measured(
        colours, Trials(("preloaded",), ("nhwc", "nchw"), forward_only=True, epochs=2, test_pass=True)
    )
    assert seen == {(False, False, False), (True, True, False)}
    assert [(row.id, row.steps, row.phases_ms["backward"]) for row in result.rows] == [
        ("preloaded-nhwc", 14, 0),
        ("preloaded-nchw", 14, 0),
    ]
    assert (result.bottleneck, result.rows[1].speedup["against"], result.rows[0].test_images_per_s > 0) == (
        None,
        "preloaded-nhwc",
        True,
    )


@pytest.mark.slow
def test_bench_train_on_two_ranks_keeps_nothing_but_what_is_saved(tmp_path):
    arguments = (
        "--data",
        "digits",
        "--nproc",
        2,
        "--device",
        "cpu",
        "--feed",
        "memory,preloaded",
        "--iterations",
        4,
    )
    done = pipe("bench-train", *arguments, "--save", "kept.json", "--json", cwd=tmp_path)
    assert (done.json["workload"]["ranks"], [row["steps"] for row in done.json["rows"]]) == (2, [4, 4])
    assert [path.name for path in tmp_path.iterdir()] == ["kept.json"]
    assert json.loads((tmp_path / "kept.json").read_text()) == done.json
    assert "is the bottleneck" in done.stderr


@pytest.mark.parametrize("device", DEVICES)
def test_bench_feed(tmp_path, device):
    for split, count in (("train", 9), ("test", 3)):
        colour_folders(tmp_path / "data" / split, count)
    feed = "dali" if environment.version("dali") else "pillow"
    result = pipe(
        "bench-feed",
        "--data",
        "data",
        "--feed",
        feed,
        "--batch-size",
        4,
        "--device",
        device,
        "--json",
        cwd=tmp_path,
    ).json
    row_ids = [feed]
    if feed == "dali":
        row_ids = ["dali-cpu", "dali-gpu"] if device == "cuda" else ["dali-cpu"]
    peer, *ours = result["rows"]
    assert ([row["id"] for row in result["rows"]], result["workload"]["images"]) == (
        ["dataloader", *row_ids],
        {"train": 27, "test": 9},
    )
    assert ours[0]["speedup"]["test"]["ratio"] == pytest.approx(
        ours[0]["images_per_s"]["test"] / peer["images_per_s"]["test"]
    )


def test_the_dataloader_does_the_same_work_as_the_feeds(tmp_path):
    images, order = open_data(str(colour_folders(tmp_path, 2))).first_of(), np.array([4, 0, 5])
    preprocess = replace(IMAGENET, size=(14, 14))
    theirs = TorchLoader(images, preprocess, 2, torch.device("cpu"), 0).tensors(order)
    ours = tensors.StreamingLoader(open_feed("pillow", images, preprocess, 2), torch.device("cpu")).tensors(
        order
    )
    torch.testing.assert_close(torch.cat(list(theirs)), torch.cat(list(ours)))


class Planted(nn.Module):
    """Its third convolution has two hundred times the work of any other."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 32, 1)
        self.slow, self.last = nn.Conv2d(32, 16, 15, padding=7), nn.Conv2d(16, 3, 1)

    def forward(self, images):
        return self.last(self.slow(self.second(self.first(images).relu()).relu()).relu()).mean((2, 3))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    out = Destination(tmp_path_factory.mktemp("planted"))
    options = LoadOptions(preprocess=PreprocessChanges(size=(32, 32)), destination=out)
    return Context(load(Planted(), options))


@pytest.mark.parametrize(
    "config",
    [
        RunConfig("torch", CPU, "fp32", 8),
        RunConfig("ort", CPU, "fp32", 8),
        pytest.param(RunConfig("openvino", CPU, "fp32", 8), marks=needs_openvino),
        pytest.param(RunConfig("torch", CUDA, "fp32", 256), marks=[pytest.mark.gpu, needs_gpu]),
    ],
    ids=str,
)
def test_a_planted_slow_layer_comes_first(planted, tmp_path, config):
    config, images = replace(config, profiled=True, cuda_graphs=False), open_data("fake").first_of()
    session = EngineSession(
        SessionSpec(planted.bundle.path, config, planted.artifacts.for_config(config).path, "pillow", images)
    )
    result = _profile_session(
        session, profile.ProfileOptions(Detail(3, shapes=True), 1, tmp_path / "trace.json")
    )
    slowest = result.operators[0]
    assert (slowest.layer, "conv" in slowest.kind.lower(), slowest.calls) == ("slow", True, 1)
    if config.engine != "openvino":
        assert slowest.memory_mb == pytest.approx(config.batch_size * 16 * 32 * 32 * 4 / 1e6, rel=0.05)
        assert "16x32x15x15" in slowest.shapes
    assert any(
        "conv" in json.dumps(event).lower()
        for event in json.loads(Path(result.trace).read_text())["traceEvents"]
    )


def test_profile_from_the_command_line(digits, tmp_path):
    done = pipe("profile", "--precision", "int8", "--top", 3, "--cprofile", "--json", cwd=tmp_path)
    assert "layer2.0.conv2" in [
        operator["layer"] for operator in done.json["operators"] if "Conv" in operator["kind"]
    ]
    assert Path(done.json["trace"]) == tmp_path / "artifacts/profile.trace.json"
    assert any("run_with_iobinding" in name for *_, name in pstats.Stats(done.json["python_stats"]).stats)
    assert done.stderr.count("%") == 3


def test_a_training_step_is_attributed_to_its_layers_both_ways(colours, tmp_path, monkeypatch):
    plant(monkeypatch, nn.Linear, "forward")
    options = profile.ProfileOptions(Detail(2, stacks=True), 1, tmp_path / "trace.json")
    result = _profile_steps(
        options, colours, colours.open_data(), ProcessGroup(DistInfo(), torch.device("cpu"))
    )
    rows = {(operator.layer, operator.kind): operator for operator in result.operators}
    assert next(iter(rows)) == ("linear", "Python")
    assert rows["layer3.0.conv1", "ConvolutionBackward0"].calls == rows["layer3.0.conv1", "conv2d"].calls == 1
    assert any("cifar_resnet.py" in line for line in rows["layer3.0.conv1", "conv2d"].stack)
    assert {"(update)", "(data)"} <= {layer for layer, _ in rows}


def test_nsight_gets_ranges_between_a_start_and_a_stop(colours, monkeypatch):
    options = profile.ProfileOptions(Detail(1), 1, nsight=True)
    marks = []
    with pytest.raises(Unavailable, match="--nsight"):
        profile.profile_training(colours, options)
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", marks.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: None)
    for name in ("start", "stop"):
        monkeypatch.setattr(torch.cuda.profiler, name, lambda name=name: marks.append(name))
    result = _profile_steps(
        options, colours, colours.open_data(), ProcessGroup(DistInfo(), torch.device("cpu"))
    )
    watched = marks[marks.index("start") :]
    assert [mark for mark in watched if not mark.startswith("layer")] == [
        "start",
        "data",
        "forward",
        "backward",
        "update",
        "stop",
    ]
    assert ("layer layer1.0.conv1" in watched, result.trace) == (True, None)
