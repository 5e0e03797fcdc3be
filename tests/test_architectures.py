"""Models of each kind go from training, or from a checkpoint, to ONNX files and engines."""

import shutil
from dataclasses import replace

import pytest
import torch

from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.models.zoo import registry
from stages.build import build
from stages.common.context import Context
from stages.common.options import Destination
from stages.export import export
from stages.load import LoadOptions, load
from stages.train import train
from tests.helpers import choosing, colour_folders, needs_tensorrt

IN_EVERY_RUN = [
    ("squeezenet1_1", 64, {}),
    ("cifar_resnet8", 16, {"shortcut": "projection"}),
]
AT_64 = (
    *(
        "squeezenet1_0",
        "resnet18",
        "resnet34",
        "resnet50",
        "resnet101",
        "resnet152",
        "alexnet",
        "densenet161",
    ),
    *("googlenet", "mobilenet_v2", "mobilenet_v3_large", "mobilenet_v3_small", "resnext50_32x4d"),
    *("wide_resnet50_2", "mnasnet1_0"),
)
SWEPT = [
    *((name, 64, {}) for name in AT_64),
    ("shufflenet_v2_x1_0", 64, {}),
    ("vgg16", 160, {}),
    ("inception_v3", 299, {}),
    ("inception_v3", 299, {"aux_logits": True}),
    ("googlenet", 64, {"aux_logits": True}),
    ("timm/test_vit", 64, {}),
    ("timm/mobileone_s0", 224, {}),
]


@needs_tensorrt
@pytest.mark.parametrize(
    ("arch", "side", "args"),
    [*IN_EVERY_RUN, *(pytest.param(*case, marks=pytest.mark.slow) for case in SWEPT)],
)
def test_it_trains_exports_and_builds(colours, arch, side, args):
    options = replace(
        colours, arch=arch, model_args=args, limit=12, preprocess=PreprocessChanges(size=(side, side))
    )
    context = Context(train(choosing(options, epochs=1, batch_size=6)))
    (onnx,) = export(context, ("fp32",))
    assert onnx.details["check"]["relative_error"] < 1e-3
    (engine,) = build(context, ("fp32",))
    assert [tensor["shape"] for tensor in engine.details["tensors"]] == [[-1, 3, side, side], [-1, 3]]
    shutil.rmtree(context.bundle.path)  # the sweep would leave 10 GB


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "side"),
    [
        ("mobilenet_v2", 64),
        ("mobilenet_v3_small", 64),
        ("squeezenet1_1", 64),
        ("shufflenet_v2_x0_5", 64),
        ("timm/convnext_atto", 64),
        ("timm/test_efficientnet", 64),
        ("timm/test_vit", 160),
    ],
)
def test_every_form_exports_and_builds(arch, side, tmp_path):
    torch.manual_seed(0)
    torch.save(registry.build(registry.describe(arch, 3)[0]).state_dict(), tmp_path / "model.pt")
    data = str(colour_folders(tmp_path / "data", 30))
    preprocess = PreprocessChanges(size=(side, side))
    options = LoadOptions(arch, data=data, preprocess=preprocess, destination=Destination(tmp_path / "out"))
    context = Context(load(str(tmp_path / "model.pt"), options))
    with_float_gates = ["int8-cpu-float-gates"] if "efficientnet" in arch else []
    expected = ["fp32", "fp16", "int8-cpu", *with_float_gates, "int8-tensorrt"]
    assert [artifact.path.stem for artifact in export(context)] == expected
    if tensorrt_library.installed():
        assert [engine.details["tensors"][1]["shape"] for engine in build(context)] == [[-1, 3]] * 3
