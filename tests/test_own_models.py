"""The user's own class, a torch.export file, TorchScript, a pickled model, and transformers' models."""

import runpy
import sys
import zipfile
from collections import namedtuple
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision.models import VisionTransformer

from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput
from pipeline.feeds.pillow import fit
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.images.reading import find_images
from pipeline.models import weights
from pipeline.models.capture import custom_model
from pipeline.models.capture.program import Program
from pipeline.system import environment
from stages.load import LoadOptions, load
from stages.summary import SummaryOptions, summary
from tests.helpers import colour_folders, photo, pipe

SMALL = PreprocessChanges(size=(16, 16))
IMAGES = torch.randn(7, 3, 16, 16, generator=torch.Generator().manual_seed(0))
NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes, width=8):
        super().__init__()
        layers = nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        self.model = nn.Sequential(*layers)
        self.drop, self.fc = nn.Dropout(), nn.Linear(width * 49, num_classes)

    def forward(self, x):
        a, b = self.model(x).chunk(2, 1)
        x = torch.cat([b, a * torch.ones(1, device=x.device)], 1)
        return self.fc(self.drop(x.view(x.size(0), -1)))

def trained():
    net = Net(3)
    net.load_state_dict(torch.load("net.pt"))
    return net
"""


@pytest.fixture
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "my_net", raising=False)
    Path("my_net.py").write_text(NET)
    model = runpy.run_path("my_net.py", run_name="my_net")["Net"](3)
    model(IMAGES)  # for batch-norm statistics of its own
    torch.save(model.state_dict(), "net.pt")
    return model.eval()


def assert_same(bundle, model, images=IMAGES):
    for count in (1, len(images)):
        torch.testing.assert_close(weights.restore(bundle)(images[:count]), model(images[:count]))


def test_a_class_is_captured_and_then_needs_no_code(net, tmp_path):
    data = colour_folders(tmp_path / "data", 8)
    pipe(
        "load",
        "my_net.py:Net",
        "--weights",
        "net.pt",
        "--model-arg",
        "num_classes=3",
        "--size",
        16,
        cwd=tmp_path,
    )
    Path("my_net.py").unlink()
    running = "--engine", "torch,ort", "--device", "cpu", "--precision", "fp32"
    reference, exported = pipe("eval", "--data", data, *running, "--json", cwd=tmp_path).json["rows"]
    bundle = Bundle(tmp_path / "artifacts/Net")
    images = np.stack([np.asarray(Image.open(path)) for path in find_images(data)])
    expected = net(torch.from_numpy(bundle.preprocess.normalize(images))).argmax(1).tolist()
    assert reference["top_labels"] == exported["top_labels"] == expected
    assert [layer.name for layer in summary(str(bundle.path), SummaryOptions()).layers] == ["model.0", "fc"]


def test_a_factory_may_bring_its_own_weights_but_never_random_ones(net):
    assert_same(load("my_net:trained", LoadOptions(preprocess=SMALL)), net)
    for options, message in (
        ({"model_args": {"num_classes": 3}}, "random weights, such as model.0.weight"),
        ({"weights": Path("net.pt")}, "--model-arg"),
        ({"weights": Path("net.pt"), "model_args": {"num_classes": 4}}, "of another shape: fc.bias"),
    ):
        with pytest.raises(BadInput, match=message):
            load("my_net.py:Net", LoadOptions(preprocess=SMALL, **options))
    with pytest.raises(BadInput, match="cannot take --size 224"):
        load("my_net.py:trained", LoadOptions())
    with pytest.raises(BadInput, match="Did you mean Net"):
        load("my_net.py:Nett", LoadOptions())


@pytest.mark.parametrize("batch", ["any", 1, 4])
def test_a_pt2_file_needs_no_trust_and_takes_any_batch(net, batch):
    shapes = ({0: torch.export.Dim("batch")},) if batch == "any" else None
    torch.export.save(
        torch.export.export(net, (IMAGES[: 2 if shapes else batch],), dynamic_shapes=shapes), "m.pt2"
    )
    bundle = load("m.pt2", LoadOptions())
    assert bundle.preprocess.size == (16, 16)
    assert_same(bundle, net)


def test_a_pt2_file_from_training_mode_is_refused(net):
    torch.export.save(torch.export.export(net.train(), (IMAGES,)), "m.pt2")
    with pytest.raises(BadInput, match=r"after model\.eval"):
        load("m.pt2", LoadOptions())


@pytest.mark.parametrize("target", ["torch.ops.aten.from_file.default", "os.system", "_operator.call"])
def test_a_pt2_file_can_call_only_arithmetic(net, target):
    torch.export.save(torch.export.export(net, (IMAGES,)), "good.pt2")
    with zipfile.ZipFile("good.pt2") as good, zipfile.ZipFile("m.pt2", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, good.read(name).replace(b"torch.ops.aten.relu_.default", target.encode()))
    with pytest.raises(BadInput, match="which pipe does not run"):
        load("m.pt2", LoadOptions())


@pytest.mark.parametrize(
    "step",
    [
        {"args": [{"value": "images"}], "kwargs": {"x=print(1),y": 1}},
        {"args": [{"weight": 'a");print(1);("'}], "kwargs": {}},
        {"args": [{"dtype": "load"}], "kwargs": {}},
    ],
)
def test_no_name_in_a_program_becomes_code(step):
    state = {'a");print(1);("': torch.ones(1)}
    with pytest.raises((ValueError, KeyError)):
        Program([step | {"op": "relu.default", "out": "y"}], "y", state).module()


@pytest.mark.parametrize("kind", ["traced", "pickled"])
def test_torchscript_and_pickled_models_need_trust(net, kind, monkeypatch):
    if kind == "traced":
        torch.jit.trace(net, IMAGES[:1]).save("m.pt")
    else:
        with monkeypatch.context() as patch:
            patch.syspath_prepend(".")
            torch.save(nn.DataParallel(__import__("my_net").trained()), "m.pt")
        del sys.modules["my_net"]
    with pytest.raises(BadInput, match="--trust"):
        load("m.pt", LoadOptions(preprocess=SMALL))
    assert "my_net" not in sys.modules
    assert_same(load("m.pt", LoadOptions(preprocess=SMALL, trust=True)), net)


def test_attention_is_captured_for_any_batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vit = timm.create_model("test_vit", img_size=32, depth=1, num_classes=5).eval()
    encoder = nn.Sequential(
        nn.Flatten(2),
        nn.TransformerEncoderLayer(256, 2, 8, batch_first=True),
        nn.Flatten(),
        nn.Linear(768, 4),
    ).eval()
    assert_same(
        load(vit, LoadOptions(preprocess=PreprocessChanges(size=(32, 32)))), vit, torch.randn(4, 3, 32, 32)
    )
    assert_same(load(encoder, LoadOptions(preprocess=SMALL)), encoder)


@pytest.mark.parametrize(("outputs", "end"), [(4, nn.Softmax(1)), (4, nn.LogSoftmax(1)), (1, nn.Sigmoid())])
def test_a_grey_model_that_ends_in_probabilities_gets_no_second_softmax(tmp_path, monkeypatch, outputs, end):
    monkeypatch.chdir(tmp_path)
    model = nn.Sequential(nn.Conv2d(1, outputs, 16), nn.Flatten(), end)
    grey = IMAGES[:, :1]
    probabilities = weights.restore(load(model, LoadOptions(preprocess=SMALL)))(
        grey.repeat(1, 3, 1, 1)
    ).softmax(1)
    expected = model(grey).exp() if isinstance(end, nn.LogSoftmax) else model(grey)
    torch.testing.assert_close(probabilities[:, -outputs:], expected)


class WithEnding(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.body, self.fc, self.end = nn.Conv2d(3, 6, 16), nn.Linear(6, 4), end

    def forward(self, images):
        features = self.body(images).flatten(1)
        return self.end(features, self.fc(features))


Outputs = namedtuple("Outputs", ["features", "logits"])
torch.utils._pytree._register_namedtuple(Outputs, serialized_type_name="tests.Outputs")


@pytest.fixture(params=["live", "pt2"])
def loaded(request, tmp_path, monkeypatch):
    def load_as(model, labels=None):
        if request.param == "live":
            return load(model, LoadOptions(labels=labels, preprocess=SMALL))
        torch.export.save(torch.export.export(model.eval(), (IMAGES[:2],)), "m.pt2")
        return load("m.pt2", LoadOptions(labels=labels))

    monkeypatch.chdir(tmp_path)
    return load_as


@pytest.mark.parametrize(
    ("end", "warns"),
    [
        (lambda features, z: {"features": features, "logits": z}, False),
        (lambda features, z: (features, {"aux": -z, "logits": z}), False),
        (Outputs, False),
        (lambda features, z: (z.argmax(1), None, features.view(-1, 2, 3), z), False),
        (lambda features, z: (z, -z), True),
    ],
)
def test_the_scores_are_found_among_other_outputs(loaded, notes, end, warns):
    model = WithEnding(end)
    bundle = loaded(model)
    assert sum("the first is taken" in note for note in notes) == warns
    model.end = lambda _, z: z
    assert_same(bundle, model)


@pytest.mark.parametrize("end", [lambda features, z: (features, z), lambda features, z: (features, z[:, 0])])
def test_outputs_of_differing_widths_are_refused(loaded, end):
    with pytest.raises(BadInput, match=r"outputs of 6 and [41] numbers"):
        loaded(WithEnding(end))


@pytest.mark.parametrize("end", [lambda _, z: z.sigmoid()[:, 0], lambda _, z: z.sigmoid()[:, 1:2]])
def test_a_sigmoid_may_be_indexed(loaded, end):
    model = WithEnding(end)
    probabilities = weights.restore(loaded(model))(IMAGES).softmax(1)
    torch.testing.assert_close(probabilities[:, 1], model(IMAGES).flatten())


@pytest.mark.parametrize("end", [lambda _, z: z[:, 0], lambda _, z: z[:, 1:2]])
def test_one_logit_is_two_classes_if_they_are_named(loaded, end):
    model = WithEnding(end)
    with pytest.raises(BadInput, match=r"one output.*--labels"):
        loaded(model)
    probabilities = weights.restore(loaded(model, ("no", "yes")))(IMAGES).softmax(1)
    torch.testing.assert_close(probabilities[:, 1], model(IMAGES).flatten().sigmoid())


def test_one_probability_is_not_taken_for_a_logit(loaded):
    with pytest.raises(BadInput, match="could be a probability"):
        loaded(WithEnding(lambda _, z: z.softmax(1)[:, 1]), ("no", "yes"))


def test_a_batch_size_that_cannot_be_made_dynamic_is_named_with_a_remedy_that_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = WithEnding(lambda _, z: z.T.reshape(2, 2, z.shape[0]).flatten(0, 1).T).eval()
    torch.export.save(torch.export.export(model, (IMAGES[:3],)), "m.pt2")
    with pytest.raises(BadInput, match=r"batch size of 3 is built into m\.pt2.*Dim\.DYNAMIC"):
        load("m.pt2", LoadOptions())
    free = ({0: torch.export.Dim.DYNAMIC},)
    torch.export.save(torch.export.export(model, (IMAGES[:3],), dynamic_shapes=free), "m.pt2")
    assert_same(load("m.pt2", LoadOptions()), model)


def test_scripted_attention_is_captured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vit = VisionTransformer(16, 8, 1, 2, 8, 8, num_classes=3).eval().requires_grad_(False)
    vit.heads.head.weight.normal_()
    torch.jit.script(vit).save("m.pt")
    assert_same(load("m.pt", LoadOptions(preprocess=SMALL, trust=True)), vit)


def test_a_model_that_its_own_script_pickled_is_found_in_that_script(net, monkeypatch):
    with monkeypatch.context() as patch:
        script = ModuleType("__main__")
        patch.setitem(sys.modules, "__main__", script)
        exec(NET, vars(script))
        torch.save(script.trained(), "whole.pt")
    with pytest.raises(BadInput, match=r"`pipe load my_net\.py:Net --weights whole\.pt --trust`"):
        load("whole.pt", LoadOptions(preprocess=SMALL, trust=True))
    options = LoadOptions(preprocess=SMALL, weights=Path("whole.pt"))
    with pytest.raises(BadInput, match="--trust"):
        load("my_net.py:Net", options)
    for args in ({}, {"num_classes": 3}):
        assert_same(load("my_net.py:Net", replace(options, trust=True, model_args=args)), net)


class Branching(nn.Module):
    def forward(self, images):
        scores = images.mean((2, 3))
        return scores if scores.sum() > 0 else -scores


@pytest.mark.parametrize(
    ("model", "message"), [(nn.Conv2d(3, 4, 3), "not an image classifier"), (Branching(), "branches")]
)
def test_what_cannot_be_captured_is_refused(model, message):
    with pytest.raises(BadInput, match=message):
        load(model, LoadOptions(preprocess=SMALL))


needs_transformers = pytest.mark.skipif(
    not environment.version("transformers"), reason="transformers is missing"
)


def assert_as_transformers(bundle, name):
    import transformers

    image = photo(333, 250)
    theirs = transformers.AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")["pixel_values"]
    ours = bundle.preprocess.normalize(fit(image, bundle.preprocess)[None])
    assert (
        np.abs(ours - theirs.numpy()).mean() < 0.005
    )  # its resize is torchvision's, which rounds differently
    expected = transformers.AutoModelForImageClassification.from_pretrained(name)(theirs).logits
    torch.testing.assert_close(weights.restore(bundle)(theirs), expected, atol=1e-4, rtol=1e-4)


@needs_transformers
def test_a_saved_transformers_model(tmp_path, monkeypatch):
    import transformers

    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(
        image_size=32, id2label=dict(enumerate(["crane", "owl", "crane"])), **sizes
    )
    transformers.ViTForImageClassification(config).save_pretrained("saved")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("saved")
    bundle = load("saved", LoadOptions())
    assert (bundle.manifest.labels.names, bundle.preprocess.resize) == (("crane", "owl", "crane"), "squash")
    assert_as_transformers(bundle, "saved")


@pytest.mark.slow
@needs_transformers
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_transformers_hub_models(real_data, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    bundle = load(f"hf/{name}", LoadOptions())
    assert_as_transformers(bundle, name)
    assert bundle.manifest.labels.indices_of(["n02012849", "n03126707"]) == [134, 517]
    arguments = (
        "--data",
        real_data / "imagenet",
        "--limit",
        60,
        "--engine",
        "ort",
        "--precision",
        "fp32",
        "--json",
    )
    assert pipe("eval", *arguments, cwd=tmp_path).json["rows"][0]["top1"] > 0.7


def test_one_minus_a_sigmoid_is_not_taken_for_a_logit():
    class Healthy(nn.Linear):
        def forward(self, images):
            return 1 - super().forward(images.mean((2, 3))).sigmoid()

    with pytest.raises(BadInput, match="could be a probability or a logit"):
        custom_model.from_module(Healthy(3, 1), PreprocessChanges(size=(8, 8)), has_labels=True)
