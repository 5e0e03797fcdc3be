"""The files that are made for TensorRT: int8 and fp8 with the rest in fp16, and bf16."""

from collections import Counter
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from pipeline.convert.to_half import BF16, FP16, to_half
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import onnx_variant
from pipeline.errors import Unavailable
from pipeline.int8.placement import quantizable_layers
from pipeline.int8.quantizer import Quantizer
from pipeline.int8.recipe import Int8Recipe
from pipeline.measure.budget import AccuracyEstimator
from pipeline.onnx_io.graphs import producers_in
from pipeline.precisions import hardware
from pipeline.precisions.conversion import Conversion, SearchSettings
from pipeline.precisions.parity import relative_error
from pipeline.precisions.registry import PRECISIONS
from pipeline.system.devices import CPU, CUDA, Gpu
from tests.helpers import needs_no_gpu, needs_tensorrt, pipe
from tests.onnx_models import chain, correlated_images, run

SHAPE = (32, 4, 4)
IMAGES = correlated_images(128, SHAPE)


def weight(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape) / np.sqrt(np.prod(shape[1:]))


def two_convolutions(gain=1.0):
    """The values between the two are `gain` times as large as those around them."""
    return chain(
        SHAPE,
        ("Conv", [gain * weight(32, 32, 3, 3)], {"pads": [1] * 4}),
        ("Relu", [], {}),
        ("Conv", [weight(32, 32, 4, 4, seed=1) / gain], {}),
        ("Flatten", [], {}),
        ("Gemm", [3 * weight(10, 32)], {"transB": 1}),
    )


def convert(precision, model, tmp_path):
    onnx.save(model, tmp_path / "fp32.onnx")
    data = SimpleNamespace(
        calibration_batches=lambda *_: [IMAGES],
        validation_logits=lambda file, _, count=None: run(onnx.load_from_string(file), IMAGES[:count], True),
        estimator=lambda _: AccuracyEstimator(run(model, IMAGES)),
    )
    search = SearchSettings(keep_accuracy=0.9, replay=True)
    return PRECISIONS[precision].convert(Conversion(tmp_path / "fp32.onnx", "tensorrt", (), search, data, {}))


def graph_of(nodes, **constants):
    tensors = [numpy_helper.from_array(np.float32(values), name) for name, values in constants.items()]
    source = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", *SHAPE])
    result = helper.make_tensor_value_info("logits", TensorProto.FLOAT, None)
    made = [helper.make_node(op, inputs.split(), [output], **named) for op, inputs, output, named in nodes]
    graph = helper.make_graph(made, "graph", [source], [result], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def activation_scales(model):
    quantized = Quantizer(model, lambda: [IMAGES]).quantize(Int8Recipe(equalise="none"), "tensorrt").graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in quantized.initializer}
    nodes = [node for node in quantized.node if node.op_type == "QuantizeLinear"]
    return {node.input[0]: float(constants[node.input[1]]) for node in nodes}


@pytest.mark.parametrize(
    ("precision", "element_type", "limit"),
    [("int8", TensorProto.INT8, 0.03), ("fp8", TensorProto.FLOAT8E4M3FN, 0.08)],
)
def test_what_is_not_quantized_is_fp16_with_no_cast_beside_a_layer(tmp_path, precision, element_type, limit):
    model = two_convolutions()
    converted, record = convert(precision, model, tmp_path)
    graph = onnx.shape_inference.infer_shapes(converted, strict_mode=True).graph
    types = Counter(info.type.tensor_type.elem_type for info in graph.value_info)
    assert (set(types), record["float_type"]) == ({TensorProto.FLOAT16, element_type}, "fp16")
    assert [node.op_type for node in graph.node].count("Cast") == 2  # the input's and the output's
    producers = producers_in(graph)
    for node in graph.node:
        if node.op_type == "Conv":
            assert {producers[name].op_type for name in node.input[:2]} == {"DequantizeLinear"}
    assert 1e-3 < relative_error(run(converted, IMAGES, True), run(model, IMAGES)) < limit
    assert record["share_in_float"] == pytest.approx(320 / (320 + 32 * 32 * 16 * 10))


def test_if_fp16_overflows_the_rest_stays_in_fp32_and_bf16_is_the_way_out(tmp_path, notes):
    model = two_convolutions(gain=1e5)
    expected = run(model, IMAGES)
    converted, record = convert("int8", model, tmp_path)
    assert (record["float_type"], record["judgement"]["standing"]) == ("fp32", "met")
    assert "stays in fp32" in notes[-1]
    assert relative_error(run(converted, IMAGES, True), expected) < 0.03
    assert not np.isfinite(run(to_half(model, half=FP16), IMAGES, True)).all()
    assert 1e-3 < relative_error(run(to_half(model, half=BF16), IMAGES, True), expected) < 0.02


@pytest.mark.parametrize(("half", "dtype"), [(FP16, np.float16), (BF16, ml_dtypes.bfloat16)])
def test_the_simulation_rounds_after_each_operator(half, dtype):
    model = chain(SHAPE, ("Add", [[100, 100, 100, 100]], {}), ("Sub", [[100]], {}), ("Flatten", [], {}))
    expected = (IMAGES.astype(dtype) + dtype(100)) - dtype(100)
    actual = run(to_half(model, half=half), IMAGES, True)
    np.testing.assert_array_equal(actual, np.float32(expected).reshape(len(IMAGES), -1))


def test_a_batch_norm_needs_no_casts_even_if_its_variance_overflows_fp16():
    statistics = {"mean": np.full(32, 300), "variance": np.full(32, 1e6)}
    model = graph_of(
        [
            ("Mul", "images gain", "large", {}),
            ("BatchNormalization", "large scale bias mean variance", "normalized", {}),
            ("Flatten", "normalized", "logits", {}),
        ],
        gain=[1000],
        scale=np.linspace(1, 2, 32),
        bias=np.linspace(-1, 1, 32),
        **statistics,
    )
    converted = to_half(model)
    assert [node.op_type for node in converted.graph.node].count("Cast") == 2
    # ONNX Runtime's CUDA kernel takes parameters only in the type of its input.
    assert {tensor.data_type for tensor in converted.graph.initializer} == {TensorProto.FLOAT16}
    assert relative_error(run(converted, IMAGES, True), run(model, IMAGES)) < 2e-3


@pytest.mark.parametrize(
    ("shape", "groups", "in_int8", "in_fp8"),
    [
        ((32, 32, 3, 3), 1, True, True),
        ((32, 32, 7, 7), 1, True, False),
        ((16, 32, 1, 1), 1, True, False),
        ((32, 1, 3, 3), 32, True, False),
        ((32, 1, 1, 1), 32, False, False),
        ((4, 32, 1, 1), 1, True, False),
        ((4, 32, 1, 3), 1, False, False),
    ],
)
def test_only_layers_that_suit_tensor_cores_are_quantized(shape, groups, in_int8, in_fp8):
    steps = [
        ("Conv", [weight(32, 32, 1, 1)], {}),
        ("Conv", [weight(*shape)], {"group": groups, "pads": [3] * 4}),
    ]
    graph = Quantizer(chain(SHAPE, *steps, ("Flatten", [], {})), list).graph
    chosen = [graph.layers[1] in quantizable_layers(graph, target) for target in ("tensorrt", "fp8")]
    assert chosen == [in_int8, in_fp8]


def test_a_model_with_no_wide_layer_has_int8_and_no_fp8(tmp_path):
    model = chain(SHAPE, ("Flatten", [], {}), ("Gemm", [weight(10, 512)], {"transB": 1}))
    assert convert("int8", model, tmp_path).record["share_in_float"] == 0
    with pytest.raises(Unavailable, match="wide enough for fp8"):
        convert("fp8", model, tmp_path)


def test_gates_and_average_pools_read_int8():
    model = graph_of(
        [
            ("Conv", "images w", "features", {}),
            ("GlobalMaxPool", "features", "pooled", {}),
            ("Conv", "pooled w", "excited", {}),
            ("Sigmoid", "excited", "gate", {}),
            ("Mul", "features gate", "gated", {}),
            ("GlobalAveragePool", "gated", "mean", {}),
            ("Flatten", "mean", "logits", {}),
        ],
        w=weight(32, 32, 1, 1),
    )
    assert set(activation_scales(model)) == {"images", "pooled", "features", "gate", "gated"}


def test_a_concat_shares_its_scale_with_its_quantized_inputs():
    model = graph_of(
        [
            ("Conv", "images large", "features", {}),
            ("Concat", "images features", "both", {"axis": 1}),
            ("Conv", "both last", "mixed", {}),
            ("Flatten", "mixed", "logits", {}),
        ],
        large=5 * weight(32, 32, 1, 1),
        last=weight(32, 64, 1, 1),
    )
    scales = activation_scales(model)
    assert scales["images"] == scales["both"] > 2 * np.abs(IMAGES).max() / 127


@pytest.mark.parametrize(
    ("capability", "lacks"), [("7.5", ["bf16", "fp8"]), ("8.6", ["fp8"]), ("8.9", []), ("12.0", [])]
)
def test_a_gpu_that_lacks_a_precision_is_named(monkeypatch, capability, lacks):
    monkeypatch.setattr(hardware, "require_gpu", lambda *_: Gpu("Some GPU", 1, "13.0", capability))
    for precision in ("bf16", "fp8"):
        if precision in lacks:
            with pytest.raises(Unavailable, match=f"Some GPU has no {precision}"):
                PRECISIONS[precision].require_hardware(CUDA)
        else:
            PRECISIONS[precision].require_hardware(CUDA)


def test_only_tensorrt_takes_the_bf16_file():
    files = [onnx_variant(RunConfig(engine, CPU, "bf16")).file for engine in ("trt", "openvino")]
    assert files == ["onnx/bf16-tensorrt.onnx", "onnx/fp32.onnx"]


@needs_no_gpu
@needs_tensorrt
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_accuracy_is_judged_with_no_gpu(digits, tmp_path, precision):
    flags = "--engine", "trt", "--precision", precision, "--limit", 100, "--json"
    explanation = pipe("explain", *flags, cwd=tmp_path).json["explanation"]
    steps = {step["name"]: step for step in explanation["steps"]}
    assert min(layer["own_snr_db"] for layer in explanation["layers"]) > 20
    assert 0 < steps["precision"]["divergence"] < 0.01
    assert steps["precision"]["top1"] > 0.9
    assert "needs an NVIDIA GPU" in steps["engine"]["reason"]


def test_an_fp8_files_recipe_can_be_reused(digits, tmp_path):
    pipe("export", "--precision", "fp8", "--keep-float", "layer3.0.conv2", "--search-time", 0, cwd=tmp_path)
    assert Int8Recipe.read(digits.path / "onnx/fp8-tensorrt.onnx").keep_float == ("layer3.0.conv2",)
