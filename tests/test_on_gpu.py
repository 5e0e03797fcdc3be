"""What only a real GPU can show. test_cuda.py runs the same code against doubles."""

import numpy as np
import onnx
import pytest
from onnx import helper

from pipe_classifier import Classifier, compress_model, evaluate
from pipeline.data.sources import open_data
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES, require
from pipeline.engines.streams import Streams
from pipeline.errors import Unavailable
from pipeline.precisions.parity import relative_error
from pipeline.precisions.variants import FP32_ONNX
from pipeline.system.devices import CPU, CUDA
from stages.common.context import Context
from tests.compressed import make_cascade
from tests.helpers import needs_gpu

pytestmark = [pytest.mark.gpu, needs_gpu]


def require_or_skip(config):
    try:
        require(config)
    except Unavailable as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    "config",
    [RunConfig("ort", CUDA, "fp16", 8, nhwc=True), RunConfig("trt", CUDA, "fp16", 8, streams=2)],
    ids=str,
)
def test_what_tune_may_choose_gives_the_cpus_logits(digits, config):
    require_or_skip(config)
    images = open_data("digits").split("test")

    def logits(config):
        streams = Streams(config, digits, Context(digits).artifacts.for_config(config).path)
        return streams.logits(streams.feed("pillow", images).batches())

    assert relative_error(logits(config), logits(RunConfig("ort", CPU, "fp32"))) < 1e-2


@pytest.mark.parametrize("engine", ["torch", "ort", "trt"])
def test_every_size_of_call_gives_the_same_logits(digits, engine):
    require_or_skip(RunConfig(engine, CUDA, "fp32"))
    pictures = open_data("digits").split("test").images
    classifier = Classifier.open(digits.path, engine=engine, device="cuda")
    expected = classifier.logits(pictures[:32])
    for count in (1, 3, 9, 1):
        assert relative_error(classifier.logits(pictures[:count]), expected[:count]) < 1e-3


@pytest.mark.parametrize("engine", ["torch", "ort", "trt"])
def test_a_cascade_gives_the_cpus_labels(digits, engine, tmp_path):
    require_or_skip(RunConfig(engine, CUDA, "fp32"))
    bundle = make_cascade(digits, tmp_path / "cascade")
    (on_cpu,) = evaluate(bundle.path, engine="ort", device="cpu", precision="fp32").rows[1:]
    (on_gpu,) = evaluate(bundle.path, engine=engine, device="cuda", precision="fp32").rows[1:]
    assert on_gpu.passed_on == pytest.approx(on_cpu.passed_on, abs=0.02)
    assert np.equal(on_gpu.top_labels, on_cpu.top_labels).mean() > 0.99


def test_a_student_is_distilled_and_timed_on_the_gpu(digits, tmp_path):
    require_or_skip(RunConfig("ort", CUDA, "fp32"))
    how = {"student": "cifar_resnet8", "keep_accuracy": 0.9, "time_limit": 60}
    found = compress_model(digits.path, engine="ort", device="cuda", out=tmp_path / "small", **how)
    assert "cuda" in found["measured_with"]
    assert any(
        model["method"].startswith("distill") and model["within_budget"] for model in found["candidates"]
    )


def test_onnx_runtime_runs_a_concat_that_is_too_wide_to_capture(digits, tmp_path):
    """DenseNet-161 has such a Concat. Inputs of unequal widths take the kernel that has the limit."""
    config = RunConfig("ort", CUDA, "fp32", 4)
    require_or_skip(config)
    model = onnx.load(digits.path / FP32_ONNX.file)
    graph = model.graph
    for node in graph.node:
        node.output[:] = ["scores" if name == "logits" else name for name in node.output]
    for name, value in {"zero": 0, "one": 1, "ten": 10}.items():
        graph.initializer.append(helper.make_tensor(name, onnx.TensorProto.INT64, [1], [value]))
    graph.node.extend(
        [
            helper.make_node("ReduceMax", ["scores", "one"], ["largest"]),
            helper.make_node("Concat", ["scores", *["largest"] * 40], ["wide"], axis=1),
            helper.make_node("Slice", ["wide", "zero", "ten", "one"], ["logits"]),
        ]
    )
    onnx.save(model, tmp_path / "wide.onnx")
    images = np.random.default_rng(0).normal(size=(4, 3, 8, 8)).astype(np.float32)
    expected = (
        ENGINES["ort"].open(RunConfig("ort", CPU, "fp32"), digits, digits.path / FP32_ONNX.file).infer(images)
    )
    actual = ENGINES["ort"].open(config, digits, tmp_path / "wide.onnx").infer(images)
    assert relative_error(actual, expected) < 1e-3
