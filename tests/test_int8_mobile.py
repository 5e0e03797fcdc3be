"""int8 for networks with SiLUs, gates and channel shuffles, which runtimes leave in float unless helped."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from timm.models.mobilevit import MobileVitBlock
from torch import nn
from torchvision import ops
from torchvision.models import shufflenetv2

import pipe_classifier as pc
from pipeline.bundle.store import Bundle
from pipeline.convert.to_onnx import to_onnx
from pipeline.images.preprocessing import Preprocess
from pipeline.int8.graph import Graph
from pipeline.int8.patches import gather_patches
from pipeline.int8.quantizer import Quantizer
from pipeline.int8.recipe import Int8Recipe
from pipeline.int8.shuffles import fold_shuffles
from pipeline.precisions.parity import relative_error
from tests.helpers import colour_folders, needs_openvino
from tests.onnx_models import correlated_images, run

PREPROCESS = Preprocess((16, 16), (0.5,) * 3, (0.25,) * 3)
IMAGES = correlated_images(64, (3, 16, 16))


def network(*blocks):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3)
    )
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(
                layer.weight, generator=torch.Generator().manual_seed(layer.weight.numel())
            )
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.bias, std=0.5, generator=torch.Generator().manual_seed(0))
    return model.eval()


def gated():
    return network(nn.SiLU(), ops.SqueezeExcitation(16, 8, nn.SiLU), nn.Conv2d(16, 32, 1))


def gated_after_relu():
    return network(nn.ReLU(), ops.SqueezeExcitation(16, 8), nn.Conv2d(16, 32, 1))


def shuffled(*ending):
    unit = shufflenetv2.InvertedResidual
    return network(
        unit(16, 32, 2), unit(32, 32, 1), unit(32, 32, 1), unit(32, 32, 2), unit(32, 32, 1), *ending
    )


def operators_as_run(model, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node)


def test_shuffles_are_folded_into_the_weights():
    model = to_onnx(shuffled(nn.Conv2d(32, 32, 1)), PREPROCESS)
    graph = fold_shuffles(Graph(model))
    assert "Transpose" not in {node.op_type for node in graph.nodes}
    np.testing.assert_allclose(
        run(graph.to_model(graph.nodes, {}), IMAGES), run(model, IMAGES), rtol=1e-3, atol=1e-4
    )


def test_shuffles_that_no_convolution_reads_are_left_alone():
    graph = Graph(to_onnx(shuffled(), PREPROCESS))
    assert fold_shuffles(graph) is graph


@pytest.mark.parametrize("build", [gated, gated_after_relu, lambda: shuffled(nn.Conv2d(32, 32, 1))])
def test_onnx_runtime_stays_in_int8_up_to_the_last_pool(tmp_path, build):
    model = to_onnx(build(), PREPROCESS)
    quantizer = Quantizer(model, lambda: [IMAGES])
    for recipe in (Int8Recipe(equalise="everywhere"), Int8Recipe()):
        quantized = quantizer.quantize(recipe, "cpu")
        assert relative_error(run(quantized, IMAGES), run(model, IMAGES)) < 0.1
    operators = operators_as_run(quantized, tmp_path)
    assert (operators["DequantizeLinear"], operators["Sigmoid"], operators["Concat"]) == (1, 0, 0)


def test_mobilevits_patches_are_gathered_as_whole_pixels():
    block = MobileVitBlock(16, 32, transformer_dim=24, transformer_depth=1, patch_size=2)
    model = to_onnx(network(nn.AvgPool2d((3, 7), stride=1), block), PREPROCESS)
    graph = gather_patches(Graph(model))
    gathers = [node for node in graph.nodes if node.op_type == "Gather" and node.output[0] in graph.shapes]
    assert [graph.shapes[node.output[0]][1:] for node in gathers] == [(12 * 8, 24)] * 2
    np.testing.assert_allclose(
        run(graph.to_model(graph.nodes, {}), IMAGES[:5]), run(model, IMAGES[:5]), rtol=1e-3, atol=1e-4
    )
    quantized = Quantizer(model, lambda: [IMAGES]).quantize(Int8Recipe(), "cpu")
    assert relative_error(run(quantized, IMAGES), run(model, IMAGES)) < 0.1


def test_steps_that_mix_a_pixels_channels_with_anothers_are_left_alone():
    class Scramble(nn.Module):
        def forward(self, maps):
            tokens = maps.reshape(-1, 4, 4, 196).transpose(1, 2).reshape(-1, 16, 7, 28).transpose(2, 3)
            return tokens.reshape(-1, 196, 16).softmax(-1)[:, 0]

    graph = Graph(to_onnx(nn.Sequential(nn.Conv2d(3, 16, 3), Scramble()).eval(), PREPROCESS))
    assert gather_patches(graph) is graph


def test_logits_that_a_pool_gives_stay_in_float():
    layers = nn.Conv2d(3, 16, 3), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    quantizer = Quantizer(to_onnx(nn.Sequential(*layers).eval(), PREPROCESS), lambda: [IMAGES])
    logits = run(quantizer.quantize(Int8Recipe(), "cpu"), IMAGES)
    assert len(np.unique(logits)) > 256


@needs_openvino
def test_openvino_gets_a_file_with_float_gates_in_every_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = colour_folders(tmp_path / "photos", 40)
    path = pc.load_model(
        gated(), size=16, mean=0.5, std=0.25, labels=["blue", "green", "red"], data=str(photos)
    )
    how = {"precision": "int8", "device": "cpu"}
    names = [file.path.name for file in pc.export_onnx(path, precision="int8", keep_accuracy=0)]
    assert names[:2] == ["int8-cpu.onnx", "int8-cpu-float-gates.onnx"]
    graph = Graph(onnx.load(path / "onnx" / names[1]))
    sigmoids = [node for node in graph.nodes if node.op_type == "Sigmoid"]
    assert [graph.producers[node.input[0]].op_type for node in sigmoids] == ["Conv"] * 3

    image = next(photos.glob("red/*"))
    fp32 = pc.Classifier.open(path, device="cpu").logits(image)
    assert (
        relative_error(pc.Classifier.open(path, engine="openvino", build=False, **how).logits(image), fp32)
        < 0.1
    )
    rows = pc.evaluate(path, engine=["ort", "openvino"], feed="pillow", **how).rows
    assert [row.artifact["path"].rpartition("onnx/")[2] for row in rows] == names[:2]
    pack = pc.pack_model(path, engine="openvino", input_type="uint8", **how)
    packed = Bundle(path).path / "onnx/int8-cpu-float-gates-uint8.onnx"
    assert (pack.path / "model.onnx").read_bytes() == packed.read_bytes()
