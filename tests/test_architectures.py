"""Models of each kind, with seeded weights, go from a checkpoint to ONNX files and engines."""

import pytest
import torch

from pipeline import tensorrt_library
from pipeline.models import catalogue
from pipeline.preprocess import PreprocessChanges
from stages.build import build
from stages.export import export
from stages.job import Job
from stages.load import LoadOptions, load
from stages.options import Destination
from tests.helpers import colour_folders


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
    torch.save(catalogue.build(catalogue.describe(arch, 3)[0]).state_dict(), tmp_path / "model.pt")
    data = str(colour_folders(tmp_path / "data", 30))
    options = LoadOptions(
        arch, None, data, PreprocessChanges(size=(side, side)), Destination(tmp_path / "out")
    )
    job = Job(load(str(tmp_path / "model.pt"), options))
    assert [artifact.precision for artifact in export(job)] == ["fp32", "fp16", "int8", "int8"]
    if tensorrt_library.installed():
        assert [engine.details["tensors"][1]["shape"] for engine in build(job)] == [[-1, 3]] * 3
