"""`--pretrained auto`: the list of backbones, their latencies, and the choice among them."""

from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline.data import holdout
from pipeline.data.dataset import Dataset
from pipeline.errors import BadInput
from pipeline.measure import clock
from pipeline.models.zoo import from_timm
from pipeline.onnx_io import ort_session
from pipeline.tasks.classification import ClassificationTask
from pipeline.tasks.multi_label import MultiLabelTask
from pipeline.training import linear_probe
from stages.train import backbone_list, backbone_search
from tests.helpers import needs_openvino
from tests.test_backbones import odd_class, saved_by_transformers, start_in, train


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    start_in(tmp_path, monkeypatch)


@needs_openvino
@pytest.mark.parametrize(("slowed", "engine"), [("ort", "openvino"), ("openvino", "ort")])
def test_auto_takes_the_latency_of_the_faster_engine(monkeypatch, slowed, engine):
    def time_calls(run, _):
        run()
        is_ort = run.func is ort_session.run_batches
        return [0.02 if is_ort == (slowed == "ort") else 0.01] * 4

    monkeypatch.setattr(clock, "time_calls", time_calls)
    bundle = train(pretrained="auto", backbones=f"{saved_by_transformers('resnet')}@16", max_latency=15)
    (trial,) = bundle.manifest.training["backbones"]
    assert (trial["engine"], trial["latency_ms"]) == (engine, pytest.approx(10))


def test_auto_passes_over_what_it_cannot_get_and_keeps_to_the_latency(monkeypatch, caplog):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(from_timm.timm, "create_model", offline)
    source = saved_by_transformers("resnet")
    Path("list.toml").write_text(f'"timm/resnet18.a1_in1k" = [32, 64]\n{source} = [16, 512]\n')
    with caplog.at_level("INFO"):
        bundle = train(pretrained="auto", backbones="list.toml")
    assert caplog.text.count("Passing over timm/resnet18.a1_in1k") == 1
    small, large = bundle.manifest.training["backbones"]
    assert small["latency_ms"] < large["latency_ms"]
    chosen = small if small["chosen"] else large
    assert (list(bundle.preprocess.size), chosen["top1"]) == (chosen["size"], 1)
    assert bundle.manifest.source.endswith("resnet")

    with pytest.raises(BadInput, match=r"The fastest is resnet at 16 pixels"):
        train(pretrained="auto", backbones=f"{source}@16", max_latency=1e-6)


def test_top1_decides_unless_it_is_within_the_noise():
    def with_errors(count, margin):
        return np.where(np.arange(400)[:, None] < count, [0, 0.01], [margin, 0]).astype(np.float32)

    def choice(*candidates):
        return backbone_search.most_accurate(
            dict(enumerate(candidates)), ClassificationTask(), np.zeros(400, int)
        )

    assert choice(with_errors(30, margin=5), with_errors(10, margin=1)) == 1
    assert choice(with_errors(12, margin=5), with_errors(10, margin=1)) == 0


def test_tags_are_compared_by_map_even_if_none_reaches_the_threshold():
    tags = np.random.default_rng(0).random((400, 3)) < 0.1
    well_ranked = np.where(tags, -9, -10).astype(np.float32)
    well_calibrated = np.random.default_rng(1).normal(-2.2, 0.1, tags.shape).astype(np.float32)
    logits = {0: well_calibrated, 1: well_ranked}
    assert backbone_search.most_accurate(logits, MultiLabelTask([0.5] * 3), tags) == 1


@pytest.mark.parametrize(("entry", "message"), [("a@0", "gives a 0 pixels"), ("net.py:Net@8", "pipe load")])
def test_a_list_entry_that_cannot_be_tried_is_named(entry, message):
    with pytest.raises(BadInput, match=message):
        backbone_list.read(entry, None)


def test_a_size_replaces_those_of_the_list():
    assert backbone_list.read("a@64, a@128,b,", (32, 32)) == [("a", (32, 32)), ("b", (32, 32))]
    assert ("hf/facebook/dinov2-small", (224, 224)) in backbone_list.read(None, None)


def test_folds_share_each_class_and_split_no_group():
    groups = np.array([f"p{index // 3}" for index in range(60)])
    images = Dataset("", "", np.zeros((60, 1, 1, 3)), np.arange(60) // 3 % 2, groups=groups)
    folds = holdout.folds(images, 5)
    assert (folds.reshape(20, 3) == folds[::3, None]).all()
    assert np.bincount(folds[images.targets == 1]).tolist() == [6] * 5


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", None), ("fp16", torch.float16)])
def test_the_search_and_the_fit_compute_features_in_the_precision_given(monkeypatch, precision, dtype):
    parent = train(**odd_class("Flat"))
    seen = []
    head_inputs = linear_probe.head_inputs

    def recording(*args):
        seen.append(torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None)
        return head_inputs(*args)

    monkeypatch.setattr(linear_probe, "head_inputs", recording)
    train(pretrained="auto", backbones=parent.path, precision=precision)
    assert seen == [dtype] * 3
