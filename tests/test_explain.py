"""`pipe explain` must name each fault that a test plants."""

import shlex
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from pipeline.bundle.store import Bundle
from pipeline.data.sources import open_data
from pipeline.engines.base import RunConfig
from pipeline.errors import PipeError
from pipeline.models import weights
from pipeline.results import result_files
from pipeline.system.devices import CPU
from stages import load_model
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import DataOptions
from stages.explain import explain, half_precision, int8_layers, preprocessing, steps
from stages.explain.records import Step
from tests.helpers import pipe, ruin_range

DIGITS = open_data("digits").split("test")


def test_a_sound_row_gets_no_blame(digits):
    explanation = explain(Context(digits, Inputs(DataOptions(limit=100))), RunConfig("ort", CPU, "fp32"))
    assert (explanation.cause, explanation.remedy) == (None, None)
    assert [step.labels_changed for step in explanation.steps] == [None, 0, 0, 0, 0]
    assert not any(suspect.likely for suspect in explanation.suspects)


@pytest.mark.parametrize(
    ("layer", "factor", "fault"),
    [("layer1.0.conv2", 200, "too wide"), ("layer3.0.conv2", 0.02, "clipped"), ("linear", 200, "too wide")],
)
def test_a_ruined_int8_range_is_found(digits, layer, factor, fault):
    ruin_range(digits, layer, factor)
    files = (digits.path / f"onnx/{name}.onnx" for name in ("fp32", "int8-cpu"))
    first, *_ = int8_layers.rank(*files, "cpu", steps.batches(digits.preprocess, DIGITS, 32))
    assert (first.name, fault in first.fault) == (layer, True)
    assert first.keep_float == [layer, layer[:-1] + "1"][: 1 if layer == "linear" else 2]


def test_the_command_names_the_step_the_layer_and_the_flag(digits, tmp_path):
    ruin_range(digits, "linear", 200)
    explanation = pipe("explain", "--precision", "int8", "--device", "cpu", "--json", cwd=tmp_path).json[
        "explanation"
    ]
    assert (explanation["cause"], explanation["layers"][0]["name"]) == ("precision", "linear")
    assert explanation["remedy"].endswith("--precision int8 --keep-float linear")
    reference, *_, last = explanation["steps"]
    assert reference["top1"] > 0.97
    assert last["top1"] < 0.9
    assert "within the noise" not in explanation["sentence"]


def test_an_overflow_of_fp16_is_found_and_its_flag_fixes_it(digits, tmp_path):
    model = weights.restore(digits)
    block = model.layer2[0]
    with torch.no_grad():  # the same function, with huge values between two layers
        block.bn1.weight *= 4e4
        block.bn1.bias *= 4e4
        block.conv2.weight /= 4e4
    digits.write_model(weights.serialize(model.state_dict()))
    explanation = explain(Context(digits, Inputs(DataOptions(limit=64))), RunConfig("ort", CPU, "fp16"))
    assert (explanation.cause, explanation.layers[0].name) == ("precision", "layer2.0.bn1")
    assert "overflows fp16" in explanation.sentence
    assert explanation.steps[3].not_finite > 0
    _, *arguments = shlex.split(explanation.remedy)
    assert arguments[-1] == "layer2.0.bn1,layer2.0.conv2"
    (artifact,) = pipe(*arguments, "--json", cwd=tmp_path).json["artifacts"]
    assert artifact["details"]["check"]["relative_error"] < 0.01
    logits = half_precision.logits(
        digits, "fp16", arguments[-1].split(","), steps.batches(digits.preprocess, DIGITS)
    )
    assert np.mean(logits.argmax(axis=1) == DIGITS.targets) > 0.97


class Overflows(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = torch.nn.Conv2d(3, 10, 1)
        self.wide.weight.data = 6e4 * torch.linspace(0.5, 1, 30).reshape(10, 3, 1, 1)
        self.norm = torch.nn.LayerNorm(10)

    def forward(self, images):
        return self.norm(self.wide(images + 2).flatten(2).transpose(1, 2)).mean(1)


def test_an_overflow_is_named_in_a_model_that_has_no_modules(tmp_path):
    bundle = Bundle(load_model(Overflows(), size=8, mean=0, std=1, out=tmp_path / "bundle"))
    context = Context(bundle, Inputs(DataOptions(data="digits", limit=20)))
    explanation = explain(context, RunConfig("ort", CPU, "fp16"))
    assert (explanation.cause, explanation.remedy) == ("precision", "Use --precision fp32")
    assert "overflow fp16" in explanation.sentence
    assert "pipe explain" not in explanation.sentence


def test_an_engine_that_did_not_run_is_not_cleared(digits, monkeypatch):
    engine_logits = steps._engine_logits

    def crash_on_ort(context, config, *rest):
        if config.engine == "ort":
            raise PipeError("The engine crashed.")
        return engine_logits(context, config, *rest)

    monkeypatch.setattr(steps, "_engine_logits", crash_on_ort)
    context = Context(digits, Inputs(DataOptions(limit=64, feeds=("pillow",))))
    explanation = explain(context, RunConfig("ort", CPU, "fp32"))
    assert (explanation.cause, explanation.sentence.split(":")[0]) == ("unknown", "Inconclusive")


@pytest.mark.parametrize("field", ["engine", "precision"])
def test_the_row_of_a_plugin_that_is_not_loaded_is_passed_over(digits, notes, field):
    result = result_files.newest_in(digits).result
    *others, worst = [row for row in result.ran if not result.is_plain(row)]
    worst.verdict = "lost"
    setattr(worst, field, "gone")
    result.rows = [row for row in result.rows if row not in others]
    result.created = f"2999{result.created[4:]}"
    result_files.save(digits, result)
    explanation = explain(Context(digits, Inputs(DataOptions(limit=16))), None)
    assert explanation.row.startswith("ort-cpu-int8-")
    assert any(f"plug-in that is not loaded: {worst.id}" in note for note in notes)


def likeliest(bundle, images, targets, **mistake):
    bundle.update(preprocess=replace(bundle.preprocess, **mistake))
    fp32 = bundle.path / "onnx/fp32.onnx"
    baseline = steps.logits_of(fp32, steps.batches(bundle.preprocess, images))
    first, *_ = preprocessing.try_alternatives(bundle, fp32, images, targets, baseline)
    return first.flags if first.likely else None


def test_pixels_on_the_wrong_scale_are_found(digits):
    assert likeliest(digits, DIGITS, DIGITS.targets, pixel_range=255) == "--pixel-range 1"


def test_swapped_channels_are_found_in_tinted_digits(digits):
    """The model is artifact to read the red channel alone, and the blue one holds another digit."""
    model = onnx.load(digits.path / "onnx/fp32.onnx")
    (stem,) = (tensor for tensor in model.graph.initializer if tensor.name == "conv1.weight")
    weight = (
        onnx.numpy_helper.to_array(stem).sum(axis=1, keepdims=True) * np.float32([1, 0, 0])[:, None, None]
    )
    stem.CopyFrom(onnx.numpy_helper.from_array(weight, stem.name))
    onnx.save(model, digits.path / "onnx/fp32.onnx")
    pictures = DIGITS.images.copy()
    pictures[..., 2] = pictures[::-1, ..., 2]
    assert (
        likeliest(digits, replace(DIGITS, images=pictures), DIGITS.targets, channel_order="bgr")
        == "--channel-order rgb"
    )


def test_the_wrong_interpolation_is_found(digits):
    """The digits are enlarged and given a fine grain, which any filter but `nearest` averages away."""
    large = np.stack(
        [Image.fromarray(digit).resize((64, 64), Image.Resampling.NEAREST) for digit in DIGITS.images]
    )
    grain = np.random.default_rng(0).normal(0, 90, (*large.shape[:3], 1))
    images = replace(DIGITS.take(np.arange(355)), images=np.uint8(np.clip(large + grain, 0, 255)))
    assert "--interpolation " in likeliest(digits, images, DIGITS.targets, interpolation="nearest")


@pytest.mark.slow
def test_a_hub_models_wrong_interpolation_is_found(real_data, tmp_path):
    pipe(
        "load",
        "timm/resnet18.a1_in1k",
        "--interpolation",
        "nearest",
        "--data",
        real_data / "imagenet",
        cwd=tmp_path,
    )
    explanation = pipe("explain", "--split", "train", "--limit", 100, "--json", cwd=tmp_path).json[
        "explanation"
    ]
    assert (explanation["cause"], explanation["remedy"]) == (
        "preprocessing",
        "Load the model again with --interpolation bicubic",
    )


@pytest.mark.slow
def test_swapped_channels_are_found(real_data, tmp_path):
    statistics = "--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225", "--channel-order", "bgr"
    pipe(
        "load",
        real_data / "models/resnet20-12fca82f.th",
        "--arch",
        "cifar_resnet20",
        *statistics,
        cwd=tmp_path,
    )
    arguments = "--data", real_data / "cifar-10-batches-py", "--precision", "fp32", "--json"
    explanation = pipe("explain", *arguments, cwd=tmp_path).json["explanation"]
    assert (explanation["cause"], "--channel-order rgb" in explanation["remedy"]) == ("preprocessing", True)
    assert "swapped channels" in explanation["sentence"]


def test_a_significant_loss_outranks_a_step_that_only_diverges():
    student = Step("compression", "a student", top1=0.92, top1_change=-0.003, divergence=0.1)
    int8 = Step("precision", "int8", top1=0.88, top1_change=-0.04, significant=True, divergence=0.02)
    assert max([student, int8], key=Step.severity) is int8
