import pytest

from pipeline import environment, tensorrt_library
from pipeline.convert.to_tensorrt import PlanBuilder
from pipeline.errors import PipeError, Unavailable
from pipeline.worker import Worker
from stages.build import build
from stages.job import Job
from tests.helpers import needs_tensorrt


@needs_tensorrt
def test_real_engines_for_each_precision(digits):
    engines = build(Job(digits))
    assert [(engine.precision, engine.reused) for engine in engines] == [
        (p, True) for p in ("fp32", "fp16", "int8")
    ]
    for engine in engines:
        assert engine.path.read_bytes()[1:4] == b"trt"
        assert engine.details["tensors"] == [
            {"name": "images", "shape": [-1, 3, 8, 8], "dtype": "FLOAT"},
            {"name": "logits", "shape": [-1, 10], "dtype": "FLOAT"},
        ]
    int8 = digits.manifest.files[f"engines/{engines[2].path.name}"]
    assert int8.made_from.inputs == digits.hashes("onnx/int8-tensorrt.onnx")


@needs_tensorrt
def test_another_batch_size_or_version_gets_its_own_engine(digits, monkeypatch):
    assert [engine.reused for engine in build(Job(digits), ["fp16"], [32, 2])] == [True, False]
    real = environment.version
    monkeypatch.setattr(
        environment, "version", lambda name: real(name) and real(name) + ".1" * ("tensorrt" in name)
    )
    assert not build(Job(digits), ["fp16"])[0].reused


@needs_tensorrt
@pytest.mark.parametrize(("name", "message"), [("empty.onnx", "one input"), ("onnx/int8-cpu.onnx", "node ")])
def test_a_graph_that_tensorrt_cannot_read(digits, tmp_path, name, message):
    (digits.path / "empty.onnx").touch()
    with Worker(PlanBuilder) as builder, pytest.raises(PipeError, match=message):
        builder.call("build", digits.path / name, tmp_path / "plan", 4, False)
    assert not (tmp_path / "plan").exists()


def test_without_tensorrt_it_says_what_to_install(digits, monkeypatch):
    monkeypatch.setattr(tensorrt_library, "installed", lambda: None)
    with pytest.raises(Unavailable, match="pip install tensorrt"):
        build(Job(digits))
