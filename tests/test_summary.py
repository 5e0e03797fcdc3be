import pytest
from torchvision.models import get_model_weights

from pipeline.images.preprocessing import PreprocessChanges
from stages.summary import SummaryOptions, summary
from tests.helpers import pipe


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "squeezenet1_1", "vit_b_32"])
def test_totals_are_those_that_torchvision_publishes(name):
    totals = summary(name, SummaryOptions())
    published = get_model_weights(name).DEFAULT.meta
    assert totals.parameters == published["num_params"]
    assert totals.multiply_adds / 1e9 == pytest.approx(published["_ops"], abs=1e-3)


def test_rows_have_shapes_and_blocks():
    options = SummaryOptions(None, {"shortcut": "projection"}, 100, PreprocessChanges(size=(32, 64)))
    layers = {layer.name: layer for layer in summary("cifar_resnet20", options).layers}
    projection = layers["layer2.0.shortcut.0"]
    head = layers["linear"]
    assert (projection.shape, projection.parameters, projection.block) == ([1, 32, 16, 32], 512, 3)
    assert projection.multiply_adds == 512 * 16 * 32
    assert (layers["bn1"].block, head.block, head.shape) == (1, None, [1, 100])


def test_with_no_name_it_takes_the_newest_bundle(digits, tmp_path):
    done = pipe("summary", "--json", cwd=tmp_path)
    assert (done.json["layers"][0]["shape"], done.json["parameters"]) == ([1, 16, 8, 8], 75_290)
    assert "75,290 parameters" in done.stderr
