"""Faults are planted, and must be named."""

import shlex
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from pipeline.data.sources import open_data
from pipeline.engines.base import RunConfig
from pipeline.models import weights
from pipeline.system.devices import CPU
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import DataOptions
from stages.explain import explain, half_precision, int8_layers, steps, suspects
from tests.helpers import pipe, ruin_range

DIGITS = open_data("digits").split("test")


def test_a_sound_row_gets_no_blame(digits):
    found = explain(Context(digits, Inputs(DataOptions(limit=100))), RunConfig("ort", CPU, "fp32"))
    assert (found.cause, found.remedy, [step.labels_changed for step in found.steps]) == (
        None,
        None,
        [None, 0, 0, 0, 0],
    )
    assert not any(suspect.likely for suspect in found.suspects)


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
    found = pipe("explain", "--precision", "int8", "--device", "cpu", "--json", cwd=tmp_path).json[
        "explanation"
    ]
    assert (found["cause"], found["layers"][0]["name"]) == ("precision", "linear")
    assert found["remedy"].endswith("--precision int8 --keep-float linear")
    reference, *_, last = found["steps"]
    assert (reference["top1"] > 0.97, last["top1"] < 0.9, "within the noise" in found["sentence"]) == (
        True,
        True,
        False,
    )


def test_an_overflow_of_fp16_is_found_and_its_flag_mends_it(digits, tmp_path):
    model = weights.restore(digits)
    block = model.layer2[0]
    with torch.no_grad():  # the same function, with huge values between two layers
        block.bn1.weight *= 4e4
        block.bn1.bias *= 4e4
        block.conv2.weight /= 4e4
    weights.store(digits, weights.serialize(model.state_dict()))
    found = explain(Context(digits, Inputs(DataOptions(limit=64))), RunConfig("ort", CPU, "fp16"))
    assert (found.cause, found.layers[0].name) == ("precision", "layer2.0.bn1")
    assert "overflows fp16" in found.sentence
    assert found.steps[3].not_finite > 0
    _, *arguments = shlex.split(found.remedy)
    assert arguments[-1] == "layer2.0.bn1,layer2.0.conv2"
    (made,) = pipe(*arguments, "--json", cwd=tmp_path).json["artifacts"]
    assert made["details"]["check"]["relative_error"] < 0.01
    logits = half_precision.logits(
        digits, "fp16", arguments[-1].split(","), steps.batches(digits.preprocess, DIGITS)
    )
    assert np.mean(logits.argmax(axis=1) == DIGITS.targets) > 0.97


def likeliest(bundle, images, targets, **mistake):
    bundle.update(preprocess=replace(bundle.preprocess, **mistake))
    fp32 = bundle.path / "onnx/fp32.onnx"
    baseline = steps.logits_of(fp32, steps.batches(bundle.preprocess, images))
    first, *_ = suspects.examine(bundle, fp32, images, targets, baseline)
    return first.flags if first.likely else None


def test_pixels_on_the_wrong_scale_are_found(digits):
    assert likeliest(digits, DIGITS, DIGITS.targets, pixel_range=255) == "--pixel-range 1"


def test_swapped_channels_are_found_in_tinted_digits(digits):
    """The model is made to read the red channel alone, and the blue one holds another digit."""
    model = onnx.load(digits.path / "onnx/fp32.onnx")
    (stem,) = (each for each in model.graph.initializer if each.name == "conv1.weight")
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
        [Image.fromarray(each).resize((64, 64), Image.Resampling.NEAREST) for each in DIGITS.images]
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
    found = pipe("explain", "--split", "train", "--limit", 100, "--json", cwd=tmp_path).json["explanation"]
    assert (found["cause"], found["remedy"]) == (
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
    found = pipe("explain", *arguments, cwd=tmp_path).json["explanation"]
    assert (found["cause"], "--channel-order rgb" in found["remedy"]) == ("preprocessing", True)
    assert "swapped channels" in found["sentence"]
