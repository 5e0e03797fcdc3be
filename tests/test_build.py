import onnx
import pytest
import torch

from pipeline import events, files
from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.engines.tensorrt.builder import BuildSettings, PlanBuilder
from pipeline.errors import PipeError, Unavailable
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.models.zoo import registry
from pipeline.precisions.registry import PRECISIONS
from pipeline.system import environment
from pipeline.system.devices import CUDA, nvidia_gpus
from pipeline.system.worker import Worker
from stages.build import build
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import BuildOptions, Destination
from stages.load import LoadOptions, load
from tests.helpers import colour_folders, needs_tensorrt


@needs_tensorrt
def test_real_engines_for_each_precision(digits):
    engines = build(Context(digits))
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
    assert [engine.reused for engine in build(Context(digits), ["fp16"], [32, 2])] == [True, False]
    real = environment.version
    monkeypatch.setattr(
        environment,
        "version",
        lambda name: f"{real(name)}.1" if real(name) and "tensorrt" in name else real(name),
    )
    assert not build(Context(digits), ["fp16"])[0].reused


@needs_tensorrt
@pytest.mark.parametrize(("name", "message"), [("empty.onnx", "one input"), ("onnx/int8-cpu.onnx", "node ")])
def test_a_graph_that_tensorrt_cannot_read(digits, tmp_path, name, message):
    (digits.path / "empty.onnx").touch()
    with Worker(PlanBuilder) as builder, pytest.raises(PipeError, match=message):
        builder.call(PlanBuilder.build, digits.path / name, tmp_path / "plan", BuildSettings(4))
    assert not (tmp_path / "plan").exists()


def builds_here(precision):
    try:
        PRECISIONS[precision].require_hardware(CUDA)
    except Unavailable:
        return not nvidia_gpus()  # with no GPU, the plan is portable
    return True


@needs_tensorrt
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arch", "args"),
    [("cifar_resnet8", {}), ("timm/mobilenetv3_small_050", {}), ("timm/test_vit", {"depth": 2})],
)
def test_every_precision_builds_for_each_family(arch, args, tmp_path):
    torch.manual_seed(0)
    architecture = registry.configure(registry.describe(arch, 3)[0], (32, 32), args)
    model = registry.build(architecture)
    for _ in range(20):  # or batch norm's fresh statistics let the signal die out
        model(torch.randn(16, 3, 32, 32))
    torch.save(model.state_dict(), tmp_path / "model.pt")
    data = str(colour_folders(tmp_path / "data", 30))
    size = PreprocessChanges(size=(32, 32))
    bundle = load(
        str(tmp_path / "model.pt"),
        LoadOptions(
            arch, data=data, preprocess=size, destination=Destination(tmp_path / "out"), model_args=args
        ),
    )
    precisions = ["fp32", "tf32", "fp16", "int8", *filter(builds_here, ["bf16", "fp8"])]
    engines = build(
        Context(bundle, Inputs(build=BuildOptions(search_time=0, optimization_level=0))),
        precisions,
        [4],
    )
    assert [engine.details["tensors"][1]["shape"] for engine in engines] == [[-1, 3]] * len(precisions)
    assert [engine.details["tf32"] for engine in engines] == [name != "fp32" for name in precisions]
    assert len({engine.path for engine in engines}) == len(precisions)

    for file in ("fp16", "int8-tensorrt"):
        half = onnx.shape_inference.infer_shapes(onnx.load(bundle.path / f"onnx/{file}.onnx")).graph
        types = {value.name: value.type.tensor_type.elem_type for value in half.value_info}
        heavy = [node for node in half.node if node.op_type in ("Conv", "MatMul", "LayerNormalization")]
        assert {types[node.output[0]] for node in heavy} == {onnx.TensorProto.FLOAT16}


@needs_tensorrt
def test_build_settings_are_kept_and_a_plan_from_elsewhere_is_rebuilt(digits, monkeypatch):
    def built(**options):
        (engine,) = build(Context(digits, Inputs(build=BuildOptions(**options))), ["fp32"])
        return engine.reused, engine.details["workspace_mib"], engine.details["optimization_level"]

    emitted = []
    with events.listening(emitted.append):
        assert built(workspace_mib=64, optimization_level=1) == (False, 64, 1)
    assert any(getattr(event, "total", None) for event in emitted)
    assert list(files.cache_folder("tensorrt").glob("*.cache"))
    assert built() == (True, 64, 1)
    for timings in files.cache_folder("tensorrt").glob("*.cache"):
        timings.write_bytes(b"damaged")
    monkeypatch.setattr(tensorrt_library.platform, "system", lambda: "Another")
    assert built() == (False, 64, 1)


def test_without_tensorrt_it_says_what_to_install(digits, monkeypatch):
    monkeypatch.setattr(tensorrt_library, "installed", lambda: None)
    with pytest.raises(Unavailable, match="pip install tensorrt"):
        build(Context(digits))
