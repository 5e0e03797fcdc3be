"""The contract that every engine keeps, on every device that this machine has."""

import subprocess
import sys
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch

from pipe_classifier import Classifier
from pipeline.data.sources import open_data
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES, require
from pipeline.engines.streams import Streams
from pipeline.errors import Unavailable
from pipeline.feeds.registry import open_feed
from pipeline.models import weights
from pipeline.onnx_io import directml, ort_session
from pipeline.onnx_io.ort_session import open_session
from pipeline.precisions.parity import relative_error
from pipeline.precisions.variants import FP32_ONNX, OnnxVariant
from pipeline.system import environment
from pipeline.system.devices import CPU, CUDA, WEBGPU, Device, nvidia_gpus
from stages import doctor
from stages.common.context import Context
from stages.common.options import device_for
from tests import cuda_double, cuda_engines
from tests.helpers import ROOT, needs_no_gpu, needs_openvino, pipe
from tests.onnx_models import classifier

TOLERANCE = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 1e-2, "bf16": 5e-2, "int8": 0.05, "fp8": 0.1}
LAZY = "lazy-double"
EAGER = "eager-double"
DOUBLED = [("trt", LAZY, precision) for precision in ("fp32", "fp16", "int8")]
DOUBLED += [("trt", EAGER, "fp32"), ("ort", LAZY, "fp32"), ("ort", EAGER, "fp16"), ("torch", LAZY, "fp32")]


def marks_for(engine, kind, precision):
    marks = []
    if kind in ("cuda", "dml"):
        marks.append(pytest.mark.gpu)
    if engine == "torch-compile" and (kind, precision) != ("cuda", "fp16"):
        marks.append(pytest.mark.slow)
    return marks


CASES = [
    pytest.param(
        (name, kind, precision),
        id=f"{name}-{kind}-{precision}",
        marks=marks_for(name, kind, precision),
    )
    for name, engine in ENGINES.items()
    for kind, precisions in engine.precisions.items()
    for precision in precisions
] + [pytest.param(case, id="-".join(case)) for case in DOUBLED]


@pytest.fixture(params=CASES)
def opened(request, digits, monkeypatch):
    """A configuration, its runner, and the CUDA double if it runs on that."""
    name, kind, precision = request.param
    if kind in (LAZY, EAGER):
        config = RunConfig(name, CUDA, precision)
        cuda = cuda_double.install(monkeypatch, eager_copies=kind == EAGER)
        return config, cuda_engines.open_runner(monkeypatch, cuda, config, digits), cuda
    config = RunConfig(name, Device(kind), precision)
    if kind == "webgpu":
        request.getfixturevalue("webgpu")
    if name == "torch":  # it emulates bf16 on any CPU
        monkeypatch.setattr(environment, "has_bf16", lambda: True)
    try:
        require(config)
    except Unavailable as error:
        pytest.skip(str(error))
    artifact = Context(digits).artifacts.for_config(config)
    return config, ENGINES[name].open(config, digits, artifact.path), None


def test_contract(opened, digits):
    config, engine, cuda = opened
    dataset = open_data("digits").split("test")
    images = next(open_feed("pillow", dataset, digits.preprocess, 64).batches()).images
    expected = weights.restore(digits)(torch.from_numpy(images)).detach().numpy()

    def is_right(logits, part):
        fits = logits.dtype == np.float32 and logits.shape == expected[part].shape
        return fits and relative_error(logits, expected[part]) < TOLERANCE[config.precision]

    # Any batch size in any order, and earlier answers stay as they were.
    parts = [slice(0, 32), slice(32, 33), slice(33, 40), slice(32, 64)]
    answers = [engine.infer(images[part]) for part in parts]
    assert all(map(is_right, answers, parts))

    channels_last = np.ascontiguousarray(images[:8].transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    assert is_right(engine.infer(channels_last), slice(8))

    engine.put(images[8:16].copy())
    for _ in range(3):
        engine.run()
    assert is_right(engine.logits(), slice(8, 16))

    # Batches that are all submitted before any is collected, and to which the caller keeps no reference.
    senders = [np.array, cuda.batch] if cuda else [np.array]
    for send in senders:
        collectors = [engine.submit(send(images[part])) for part in parts]
        assert all(map(is_right, [collect() for collect in collectors[::-1]], parts[::-1]))

    if environment.version("dali") and not cuda:
        feed = open_feed("dali", dataset, digits.preprocess, 32, config.device)
        collectors = [engine.submit(batch.images) for batch in feed.batches(np.arange(40))]
        assert all(map(is_right, [collect() for collect in collectors], [slice(32), slice(32, 40)]))
    if config.device.kind == "cuda" and not cuda:
        assert engine.options["cuda_graphs"], engine.options


@pytest.mark.parametrize("engine", ["ort", pytest.param("openvino", marks=needs_openvino)])
@pytest.mark.parametrize(("streams", "threads", "input_type"), [(3, 3, "uint8"), (2, 4, "float32")])
def test_streams_give_one_streams_answers_in_order(digits, engine, streams, threads, input_type):
    dataset = open_data("digits").split("test")
    context = Context(digits)

    def logits(config):
        opened = Streams(config, digits, context.artifacts.for_config(config).path)
        feed = open_feed("pillow", dataset, digits.preprocess, 4, input_type=config.input_type)
        abandoned = opened.infer(feed.batches())
        next(abandoned)
        abandoned.close()
        return np.concatenate([output for _, output in opened.infer(feed.batches())])

    expected = logits(RunConfig("ort", CPU, "fp32", 4))
    np.testing.assert_allclose(
        logits(RunConfig(engine, CPU, "fp32", 4, threads, streams, input_type)), expected, atol=1e-4
    )


def test_doctor_tries_a_plugin_engine_in_the_widest_precision_that_it_has(monkeypatch):
    class Narrow(ENGINES["ort"]):
        precisions: ClassVar = {"cpu": ("int8", "fp16"), "cuda": ("int8",)}

    monkeypatch.setitem(ENGINES, "narrow", Narrow)
    assert doctor._probe_config("narrow", CPU).precision == "fp16"
    with pytest.raises(Unavailable, match="need calibration images"):
        doctor._probe_config("narrow", CUDA)


def test_bf16_is_refused_where_it_would_be_emulated(monkeypatch):
    monkeypatch.setattr(environment, "has_bf16", lambda: False)
    with pytest.raises(Unavailable, match="no bf16"):
        require(RunConfig("torch", CPU, "bf16"))


def test_webgpu_says_what_ran_and_what_fell_back_to_the_cpu(digits, webgpu):
    def options(variant):
        return (
            ENGINES["ort"].open(RunConfig("ort", WEBGPU, "fp32"), digits, digits.path / variant.file).options
        )

    assert (options(FP32_ONNX)["provider"], options(FP32_ONNX)["cpu_nodes"]) == (
        "WebGpuExecutionProvider",
        {},
    )
    partly = options(OnnxVariant("int8", "cpu"))
    assert partly["cpu_nodes"]["QuantizeLinear"] > 5
    assert "fell back to the CPU" in partly["note"]


def test_a_webgpu_row(digits, webgpu, tmp_path):
    running = "--engine", "ort", "--device", "cpu,webgpu", "--precision", "fp32"
    cpu, gpu = pipe("eval", *running, "--limit", 40, "--json", cwd=tmp_path).json["rows"]
    assert (gpu["device"], gpu["top_labels"]) == ("webgpu", cpu["top_labels"])
    assert gpu["hardware"].startswith("a software adapter") or nvidia_gpus()


@needs_no_gpu
@pytest.mark.skipif(not environment.distribution_version("onnxruntime-gpu"), reason="needs onnxruntime-gpu")
def test_onnx_runtime_may_not_run_on_the_cpu_in_place_of_cuda(digits):
    with pytest.raises(Unavailable, match="CUDAExecutionProvider"):
        open_session(digits.path / FP32_ONNX.file, CUDA)


CTRL_C_AFTER_OPENVINO = """
import signal, sys
from pathlib import Path
from pipeline.engines.openvino import compile_for_shape
first, second = (compile_for_shape(Path(sys.argv[1]), (1, 3, 8, 8), {}) for _ in range(2))
del first, second
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    print("interrupted")
"""


@needs_openvino
def test_ctrl_c_is_caught_after_openvino_models_are_freed_oldest_first(tmp_path):
    command = [sys.executable, "-c", CTRL_C_AFTER_OPENVINO, classifier(tmp_path / "model.onnx")]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (finished.returncode, finished.stdout) == (0, "interrupted\n")


@pytest.mark.parametrize(
    ("engine", "sizes_run"),
    [("ort", [32] * 5), pytest.param("openvino", [1, 4, 16, 32, 1], marks=needs_openvino)],
)
def test_a_short_call_runs_at_the_smallest_size_that_fits(digits, monkeypatch, engine, sizes_run):
    pictures = open_data("digits").split("test").images
    classifier = Classifier.open(digits.path, engine=engine, device="cpu")
    expected = classifier.logits(pictures[:32])
    ran = []
    real = Streams.logits
    monkeypatch.setattr(Streams, "logits", lambda self, batches: ran.append(self) or real(self, batches))
    for count in (1, 3, 16, 17, 1):
        np.testing.assert_allclose(classifier.logits(pictures[:count]), expected[:count], atol=1e-4)
    assert [streams._config.batch_size for streams in ran] == sizes_run
    assert ran[0] is ran[-1]


def test_plain_dml_is_the_fastest_adapter_and_has_a_name(monkeypatch):
    import onnxruntime

    def adapter(provider, options, **metadata):
        return SimpleNamespace(
            ep_name=provider, ep_options=options, device=SimpleNamespace(metadata=metadata)
        )

    laptop = [
        adapter("CPUExecutionProvider", {}, Description="A CPU"),
        adapter(
            "DmlExecutionProvider", {"device_id": "0"}, Description="Built in", DxgiHighPerformanceIndex="1"
        ),
        adapter(
            "DmlExecutionProvider", {"device_id": "1"}, Description="Discrete", DxgiHighPerformanceIndex="0"
        ),
        adapter("DmlExecutionProvider", {"device_id": "2"}),
    ]
    assert all(hasattr(onnxruntime.OrtEpDevice, name) for name in vars(laptop[0]))
    monkeypatch.setattr(onnxruntime, "get_ep_devices", lambda: laptop)
    monkeypatch.setattr(environment, "distribution_version", lambda name: name == "onnxruntime-directml")
    monkeypatch.setattr(directml, "_adapters", directml._adapters.__wrapped__)
    monkeypatch.setattr(ort_session, "start_failure", lambda _: None)
    chosen = [device_for("ort", name) for name in ("auto", "dml", "dml:0", "dml:2")]
    assert list(map(directml.adapter_name, chosen)) == [
        "Discrete",
        "Discrete",
        "Built in",
        "DirectML adapter 2",
    ]
    packed = ENGINES["ort"].pack_settings(RunConfig("ort", Device("dml"), "fp16"))
    assert packed["engine_options"] == {"performance_preference": "high_performance"}
