import numpy as np
import pytest
import torch
import torchvision

from pipeline.errors import BadInput
from pipeline.feeds.pillow import fit
from pipeline.models import weights
from pipeline.models.zoo import registry
from stages.load import LoadOptions, load
from tests.helpers import colour_folders, photo

RESNET8 = LoadOptions(arch="cifar_resnet8")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fresh(name="cifar_resnet8", classes=3):
    return registry.build(registry.describe(name, classes)[0]).eval()


@pytest.mark.parametrize(("depth", "count"), [(20, 269_722), (32, 464_154), (56, 853_018), (110, 1_727_962)])
def test_cifar_resnets_have_the_papers_sizes(depth, count):
    assert sum(p.numel() for p in fresh(f"cifar_resnet{depth}", 10).parameters()) == count


def test_the_same_model_keeps_its_bundle_and_another_gets_its_own():
    torch.save(fresh().state_dict(), "m.pt")
    first = load("m.pt", RESNET8)
    assert load("m.pt", RESNET8).path == first.path
    torch.save(fresh().state_dict(), "m.pt")
    assert load("m.pt", RESNET8).path.name == "m-2"


def test_labels_come_from_a_data_set_and_must_match_the_head(tmp_path):
    torch.save(fresh().state_dict(), "m.pt")
    colour_folders(tmp_path / "data", 1)
    assert load("m.pt", LoadOptions("cifar_resnet8", "data")).manifest.labels.names == (
        "blue",
        "green",
        "red",
    )
    with pytest.raises(BadInput, match="10 labels, starting with '0', and the model has 3"):
        load("m.pt", LoadOptions("cifar_resnet8", "digits"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet81", "Did you mean resnet18"),
        ("cifar_resnet21", r"6n\+2"),
        ("timm/resnet50.a1_in1kk", r"Did you mean timm/resnet50\.a1_in1k"),
        ("torchvision/resnet50.V3", "IMAGENET1K_V2"),
    ],
)
def test_an_unknown_architecture(name, message):
    with pytest.raises(BadInput, match=message):
        registry.describe(name, 10)


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "googlenet", "shufflenet_v2_x2_0"])
def test_torchvision_models_give_torchvisions_answers(name, monkeypatch):
    """Seeded weights stand in for the download, which needs a network."""
    torch.manual_seed(0)
    state = torchvision.models.get_model(
        name, **{"init_weights": False} if name == "googlenet" else {}
    ).state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    published = torchvision.models.get_model_weights(name).DEFAULT
    picture = photo(333, 250)
    expected = published.transforms()(picture)[None]

    bundle = load(f"torchvision/{name}", LoadOptions())
    actual = bundle.preprocess.normalize(fit(picture, bundle.preprocess)[None])
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert torch.equal(
        weights.restore(bundle)(expected),
        torchvision.models.get_model(name, weights=published).eval()(expected),
    )
    assert bundle.label(1) == "goldfish"
    assert bundle.manifest.labels.indices_of(["n01443537"]) == [1]


def test_every_torchvision_model_resizes_to_its_published_frame():
    for name in torchvision.models.list_models(torchvision.models):
        for published in torchvision.models.get_model_weights(name):
            _, preprocess = registry.describe(f"torchvision/{name}.{published.name}", 1000)
            assert preprocess.axes(500, 500)[0].resized == published.transforms().resize_size[0]
