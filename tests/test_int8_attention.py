"""Attention in int8: the rewritten graph, and the product of queries and keys."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from torch import nn

from pipeline.convert.to_onnx import to_onnx
from pipeline.engines import openvino_linear
from pipeline.engines.openvino import compile_for_shape, run_properties
from pipeline.images.preprocessing import Preprocess
from pipeline.int8.assemble import quantized_name
from pipeline.int8.attention import queries_and_keys, score_products, streamline
from pipeline.int8.graph import Graph
from pipeline.int8.observe import probe
from pipeline.int8.quantizer import Quantizer
from pipeline.int8.recipe import Int8Recipe
from pipeline.onnx_io.ort_session import open_session
from pipeline.precisions.parity import relative_error
from stages.explain import int8_layers
from tests.helpers import needs_openvino
from tests.onnx_models import correlated_images, run
from tests.test_int8 import in_openvino

IMAGES = correlated_images(32, (3, 32, 32))
BLOCKS = 2


class Dinov2(nn.Module):
    """It has separate layers for queries and keys, and a scale for each channel after each branch."""

    def __init__(self):
        super().__init__()
        config = transformers.Dinov2Config(
            hidden_size=32, num_hidden_layers=BLOCKS, num_attention_heads=2, image_size=32, patch_size=8
        )
        self.model = transformers.Dinov2ForImageClassification(config)
        for name, parameter in self.named_parameters():
            if "lambda" in name:
                nn.init.uniform_(parameter, -1, 1)
            elif parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.2)

    def forward(self, images):
        return self.model(images).logits


def exported(kind):
    torch.manual_seed(0)
    if kind == "dinov2":
        module = Dinov2()
    else:
        module = timm.create_model("test_vit", num_classes=10, img_size=32, depth=BLOCKS, init_values=0.5)
    for name, parameter in module.named_parameters():
        if "bias" in name:  # the exporter merges equal constants, and with them their layers' names
            nn.init.uniform_(parameter, -1, 1)
    return to_onnx(module.eval(), Preprocess((32, 32), (0, 0, 0), (1, 1, 1)))


@pytest.fixture(scope="module", params=["dinov2", "timm"])
def model(request):
    return exported(request.param)


@pytest.fixture(scope="module")
def quantizer(model):
    return Quantizer(model, lambda: [IMAGES])


def int8_operands(model):
    graph = Graph(model)
    operands = [name for product in score_products(graph) for name in product.input]
    return [name for name in operands if graph.producers[name].op_type == "DequantizeLinear"]


def test_streamlining_keeps_the_outputs_and_the_layers(model):
    before = Graph(model)
    after = streamline(Graph(model))
    assert relative_error(run(after.to_model(after.nodes, {}), IMAGES), run(model, IMAGES)) < 1e-5
    assert [(layer.name, layer.output) for layer in after.layers] == [
        (layer.name, layer.output) for layer in before.layers
    ]
    removed = Counter(node.op_type for node in before.nodes) - Counter(node.op_type for node in after.nodes)
    assert removed["Mul"] >= 2 * BLOCKS


@pytest.mark.parametrize("equalise", ["folded", "everywhere"])
def test_only_the_cpu_file_multiplies_queries_and_keys_in_int8(quantizer, equalise):
    assert len(int8_operands(quantizer.quantize(Int8Recipe(equalise=equalise), "cpu"))) == 2 * BLOCKS
    assert not int8_operands(quantizer.quantize(Int8Recipe(equalise=equalise), "tensorrt"))


def test_queries_and_keys_stay_in_float_with_their_layers(quantizer):
    first_block = list(queries_and_keys(quantizer.graph).values())[:2]
    recipe = Int8Recipe(keep_float=tuple(layer.name for layer in first_block))
    assert len(int8_operands(quantizer.quantize(recipe, "cpu"))) == 2 * (BLOCKS - 1)


def test_keys_take_seven_bits(quantizer):
    queries, keys = score_products(quantizer.graph)[0].input
    graph = Graph(quantizer.quantize(Int8Recipe(), "cpu"))
    sources = [graph.producers[quantized_name(name)].input[0] for name in (queries, keys)]
    values = probe(graph, sources, simulate=True)(IMAGES)
    largest = [np.abs(values[name]).max() / graph.constants[f"{name}/scale"] for name in sources]
    assert largest == pytest.approx([127, 63.5], rel=0.05)


@pytest.mark.parametrize("runtime", [run, pytest.param(in_openvino, marks=needs_openvino)])
def test_int8_attention_stays_close_to_fp32_with_a_dynamic_batch(model, quantizer, runtime):
    quantized = quantizer.quantize(Int8Recipe(), "cpu")
    assert 1e-4 < relative_error(runtime(quantized, IMAGES), run(model, IMAGES)) < 0.1


@pytest.mark.parametrize(
    ("flags", "is_needed"), [("sse2 fma avx avx2 f16c", True), ("fma avx2 avx_vnni", False), ("", False)]
)
def test_linear_layers_are_replaced_only_with_avx2_alone(monkeypatch, flags, is_needed):
    monkeypatch.setattr(openvino_linear.environment, "_cpuinfo", lambda _: flags)
    assert openvino_linear.is_needed() is is_needed


@needs_openvino
def test_linear_layers_give_the_same_logits_as_convolutions(quantizer, monkeypatch):
    quantized = quantizer.quantize(Int8Recipe(), "cpu")
    logits = {}
    convolutions = {}
    for is_replaced in (False, True):
        monkeypatch.setattr(openvino_linear, "is_needed", lambda is_replaced=is_replaced: is_replaced)
        compiled = compile_for_shape(
            quantized.SerializeToString(), IMAGES.shape, run_properties("int8", 1, 1)
        )
        logits[is_replaced] = compiled(IMAGES)[0]
        kernels = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
        convolutions[is_replaced] = [
            kernel["runtimePrecision"].astype(str)
            for kernel in kernels
            if kernel["layerType"].astype(str) == "Convolution"
        ]
    assert relative_error(logits[True], logits[False]) < 0.01
    assert len(convolutions[True]) >= len(convolutions[False]) + 4 * BLOCKS
    assert set(convolutions[True]) <= {"u8", "i8"}


def test_explain_finds_no_fault_in_folded_scales(model, quantizer, tmp_path):
    (tmp_path / "fp32.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "int8.onnx").write_bytes(quantizer.quantize(Int8Recipe(), "cpu").SerializeToString())
    findings = int8_layers.rank(tmp_path / "fp32.onnx", tmp_path / "int8.onnx", "cpu", iter([IMAGES]))
    assert len(findings) == len(quantizer.graph.layers)
    assert not any(finding.fault for finding in findings)


@pytest.mark.parametrize("fixed_batch", [None, len(IMAGES)])
def test_onnx_runtime_runs_every_linear_layer_in_int8(quantizer, fixed_batch):
    content = quantizer.quantize(Int8Recipe(), "cpu").SerializeToString()
    session = open_session(content, fixed_batch=fixed_batch, profiled=True)
    session.run(None, {"images": IMAGES})
    profile = Path(session.end_profiling())
    kernels = Counter(event["args"].get("op_name") for event in json.loads(profile.read_text()))
    profile.unlink()
    linear_layers = sum(layer.node.op_type == "MatMul" for layer in quantizer.graph.layers)
    assert kernels["MatMulIntegerToFloat"] == linear_layers + BLOCKS
