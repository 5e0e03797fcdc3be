"""The contract that every engine keeps, on every device that this machine has."""

import numpy as np
import pytest
import torch

from pipeline import environment
from pipeline.convert.contract import FP32, Form
from pipeline.convert.parity import relative_error
from pipeline.data import open_data
from pipeline.devices import CPU, CUDA, Device
from pipeline.engines import ENGINES, Setting, ort, require
from pipeline.engines.ort_session import open_session
from pipeline.engines.streams import Streams
from pipeline.errors import PipeError, Unavailable
from pipeline.feeds import CudaImages, open_feed
from pipeline.models import weights
from stages.build import artifact_for
from stages.export import Exporter
from stages.job import Job
from tests import tensorrt_double
from tests.helpers import needs_no_gpu, needs_openvino

TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2, "int8": 0.05}
DOUBLE, PADDED = "double", "padded"  # GPU code paths, run on the CPU
CASES = [
    pytest.param(
        (name, kind, precision),
        id=f"{name}-{kind}-{precision}",
        marks=[pytest.mark.gpu] * (kind == "cuda") + [pytest.mark.slow] * (name == "torch-compile"),
    )
    for name, engine in ENGINES.items()
    for kind, precisions in engine.precisions.items()
    for precision in precisions
] + [
    pytest.param(("trt", DOUBLE, "fp32"), id="trt-double"),
    pytest.param(("ort", PADDED, "fp32"), id="ort-padded"),
]


@pytest.fixture(params=CASES)
def setting_and_engine(request, digits, monkeypatch):
    name, kind, precision = request.param
    setting = Setting(name, CPU if kind in (DOUBLE, PADDED) else Device(kind), precision)
    if kind == PADDED:
        monkeypatch.setattr(ort, "_ONE_SHAPE", ("cpu",))
    if kind == DOUBLE:
        tensorrt_double.install(monkeypatch, setting.batch_size)
        return setting, ENGINES[name](setting, digits, digits.path / Form.of(precision, "tensorrt").file)
    if name == "torch":  # it emulates bf16 on any CPU
        monkeypatch.setattr(environment, "has_bf16", lambda: True)
    try:
        require(setting)
    except Unavailable as error:
        pytest.skip(str(error))
    return setting, ENGINES[name](setting, digits, artifact_for(Exporter(Job(digits)), setting).path)


def test_contract(setting_and_engine, digits):
    setting, engine = setting_and_engine
    dataset = open_data("digits").split("test")
    images = next(open_feed("pillow", dataset, digits.preprocess, 64).batches()).images
    expected = weights.restore(digits)(torch.from_numpy(images)).detach().numpy()

    def is_right(logits, part):
        fits = logits.dtype == np.float32 and logits.shape == expected[part].shape
        return fits and relative_error(logits, expected[part]) < TOLERANCE[setting.precision]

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

    if environment.version("dali"):
        feed = open_feed("dali", dataset, digits.preprocess, 32, setting.device)
        assert is_right(engine.infer(next(feed.batches()).images), slice(32))


@pytest.mark.parametrize("engine", ["ort", pytest.param("openvino", marks=needs_openvino)])
@pytest.mark.parametrize(("streams", "threads", "input_type"), [(3, 3, "uint8"), (2, 4, "float32")])
def test_streams_give_one_streams_answers_in_order(digits, engine, streams, threads, input_type):
    dataset, exporter = open_data("digits").split("test"), Exporter(Job(digits))

    def logits(setting):
        opened = Streams(setting, digits, artifact_for(exporter, setting).path)
        feed = open_feed("pillow", dataset, digits.preprocess, 4, input_type=setting.input_type)
        abandoned = opened.infer(feed.batches())
        next(abandoned)
        abandoned.close()
        return np.concatenate([found for _, found in opened.infer(feed.batches())])

    expected = logits(Setting("ort", CPU, "fp32", 4))
    np.testing.assert_allclose(
        logits(Setting(engine, CPU, "fp32", 4, threads, streams, input_type)), expected, atol=1e-4
    )


def test_bf16_is_refused_where_it_would_be_emulated(monkeypatch):
    monkeypatch.setattr(environment, "has_bf16", lambda: False)
    with pytest.raises(Unavailable, match="no bf16"):
        require(Setting("torch", CPU, "bf16"))


def test_trt_reads_a_batch_on_the_device_in_place(digits, monkeypatch):
    tensorrt_double.install(monkeypatch, largest_batch=4)
    engine = ENGINES["trt"](Setting("trt", CUDA, "fp32", 4), digits, digits.path / FP32.file)
    images = np.random.default_rng(0).normal(size=(3, 3, 8, 8)).astype(np.float32)
    in_place = engine.infer(CudaImages(images.ctypes.data, images.shape, images))
    np.testing.assert_array_equal(in_place, engine.infer(images))
    with pytest.raises(PipeError, match="logged cause"):
        engine.put(np.zeros((5, 3, 8, 8), np.float32))


@needs_no_gpu
def test_onnx_runtime_may_not_run_on_the_cpu_in_place_of_cuda(digits):
    with pytest.raises(Unavailable, match="CUDAExecutionProvider"):
        open_session(digits.path / FP32.file, CUDA)
