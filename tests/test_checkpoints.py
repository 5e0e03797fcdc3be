"""Checkpoints as training scripts save them."""

import argparse
import enum
import os
import pickle
import types
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from pipeline.errors import BadInput
from pipeline.models import weights
from pipeline.models.checkpoints import checkpoint
from pipeline.models.zoo import registry
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import BuildOptions
from stages.export import export
from stages.load import LoadOptions, load
from tests.helpers import colour_folders

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
RESNET8 = LoadOptions(arch="cifar_resnet8")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def random_model(name="cifar_resnet8", classes=3):
    return registry.build(registry.describe(name, classes)[0]).eval()


def with_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


class AttributeDict(dict):
    pass


class Mode(enum.Enum):
    MIN = 1


def lightning(state):
    extras = {
        "hyper_parameters": AttributeDict(lr=0.1, root=Path("data"), mode=Mode.MIN),
        "epoch": np.int64(3),
    }
    callbacks = {"best": {"score": torch.tensor(0.9), "seen": {1, 2}, "history": np.zeros(3)}}
    return {
        "state_dict": with_prefix("model.", state),
        "callbacks": callbacks,
        "lr_schedulers": [types.SimpleNamespace(a=1)],
    } | extras


def imagenet_example(state):
    optimizer = torch.optim.Adam([torch.nn.Parameter(torch.ones(1))]).state_dict()
    return {
        "state_dict": with_prefix("module.", state),
        "optimizer": optimizer,
        "args": argparse.Namespace(lr=1),
    }


def save_as_from_a_gpu(state, path):
    torch.serialization._package_registry.insert(0, (0, lambda _: "cuda:3", lambda *_: None))
    try:
        torch.save(state, path)
    finally:
        torch.serialization._package_registry.pop(0)
    assert b"cuda:3" in Path(path).read_bytes()


SAVERS = {
    "bare": torch.save,
    "safetensors": safetensors.torch.save_file,
    "model": lambda state, path: torch.save({"model": state, "epoch": 1}, path),
    "ema alone": lambda state, path: torch.save(
        {"model_ema": with_prefix("module.", state) | {"n_averaged": torch.tensor(5)}}, path
    ),
    "own key": lambda state, path: torch.save({"best": with_prefix("backbone.", state), "note": "x"}, path),
    "lightning": lambda state, path: torch.save(lightning(state), path),
    "old lightning": lambda state, path: torch.save(
        lightning(state), path, _use_new_zipfile_serialization=False
    ),
    "protocol 5": lambda state, path: torch.save(imagenet_example(state), path, pickle_protocol=5),
    "example": lambda state, path: torch.save(imagenet_example(state), path),
    "gpu": save_as_from_a_gpu,
    "prefixes": lambda state, path: torch.save(with_prefix("module.model._orig_mod.", state), path),
    "other order": lambda state, path: torch.save(with_prefix("_orig_mod.module.model.module.", state), path),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_a_checkpoint_gives_its_own_model(kind, notes):
    model = random_model(classes=7)
    SAVERS[kind](model.state_dict(), "m.pth.tar")
    bundle = load("m.pth.tar", LoadOptions())
    assert (bundle.path.name, bundle.manifest.architecture.name) == ("m", "cifar_resnet8")
    assert torch.equal(weights.restore(bundle)(IMAGES), model(IMAGES))
    assert "Assuming --size 32 --mean 0.4914,0.4822,0.4465" in notes[-1]


def test_half_precision_and_a_wrapper_within_the_model():
    model = random_model("torchvision/squeezenet1_1").half()
    torch.save(
        {key.replace("features.", "features.module."): t for key, t in model.state_dict().items()}, "m.pt"
    )
    restored = weights.restore(load("m.pt", LoadOptions("squeezenet1_1")))
    assert torch.equal(restored(IMAGES), model.float()(IMAGES))


def test_of_two_sets_of_weights_the_choice_is_reported_and_can_be_changed(notes):
    plain = random_model()
    averaged = random_model()
    torch.save({"model": plain.state_dict(), "model_ema": averaged.state_dict()}, "m.pt")
    assert torch.equal(weights.restore(load("m.pt", RESNET8))(IMAGES), plain(IMAGES))
    assert "with --key model_ema" in notes[0]
    assert torch.equal(weights.restore(load("m.pt", LoadOptions(key="model_ema")))(IMAGES), averaged(IMAGES))
    torch.save({"student": plain.state_dict(), "teacher": averaged.state_dict()}, "m.pt")
    with pytest.raises(BadInput, match="under student and teacher"):
        load("m.pt", RESNET8)


@pytest.mark.parametrize(
    ("saved", "asked", "message"), [(8, 14, "missing: layer1.1.bn1"), (14, 8, "left over: layer1.1.bn1")]
)
def test_a_key_that_does_not_fit_is_named(saved, asked, message):
    torch.save(random_model(f"cifar_resnet{saved}").state_dict(), "m.pt")
    with pytest.raises(BadInput, match=message):
        load("m.pt", LoadOptions(f"cifar_resnet{asked}"))
    assert not Path("artifacts").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [("resnet18", "torchvision/resnet18"), ("resnet26d", "timm/resnet26d"), ("efficientnet_b0", None)],
)
def test_an_architecture_is_recognized_only_where_one_fits(name, expected):
    torch.save(timm.create_model(name, num_classes=4).state_dict(), "m.pt")
    if expected:
        assert checkpoint.load_checkpoint(Path("m.pt"), None).architecture.name == expected
    else:
        with pytest.raises(BadInput, match=r"fit timm/efficientnet_b0, .*timm/tf_efficientnet_b0"):
            checkpoint.load_checkpoint(Path("m.pt"), None)


def with_head(state, head, body=""):
    return {
        key.replace("linear.", head) if key.startswith("linear.") else body + key: tensor
        for key, tensor in state.items()
    }


TRAINING_STATE = {
    "criterion.weight": torch.ones(3),
    "loss_fn.pos_weight": torch.ones(3),
    "val_acc.tp": torch.zeros(3),
    "metrics.best.value": torch.tensor(torch.nan),
    "class_weights": torch.ones(3),
}
ARRANGEMENTS = {
    "mmpretrain": (lambda state: with_head(state, "head.fc.", "backbone."), "head.fc as the head, linear"),
    "encoder": (lambda state: with_head(state, "model.classifier.", "model.encoder."), "classifier as the"),
    "nested": (lambda state: with_head(state, "net.head.2.", "net.backbone."), "Removed 'net.backbone.'"),
    "dropout": (lambda state: with_head(state, "linear.1."), "linear.1 as the head"),
    "loss": (
        lambda state: with_prefix("model.", state) | TRAINING_STATE,
        "class_weights, criterion.weight and 3",
    ),
    "all": (lambda state: with_head(state, "head.1.", "backbone.") | TRAINING_STATE, "Left out"),
}


@pytest.mark.parametrize("options", [RESNET8, LoadOptions()])
@pytest.mark.parametrize("kind", ARRANGEMENTS)
def test_a_renamed_head_and_a_losss_weights_give_the_plain_model(kind, options, notes):
    model = random_model()
    arrange, note = ARRANGEMENTS[kind]
    torch.save({"state_dict": arrange(model.state_dict())}, "m.pt")
    assert torch.equal(weights.restore(load("m.pt", options))(IMAGES), model(IMAGES))
    assert sum(note in text for text in notes) == 1


@pytest.mark.parametrize(
    ("body", "first", "second"),
    [
        ("", "linear.0.", "linear.2."),
        ("", "linear.", "metric_fc."),
        ("backbone.", "backbone.linear.", "linear."),
        ("backbone.", "backbone.linear.", "head."),
        ("backbone.", "neck.", "head."),
    ],
)
def test_a_head_of_two_layers_is_refused(body, first, second):
    state = with_head(random_model(classes=64).state_dict(), first, body)
    torch.save(state | with_prefix(second, torch.nn.Linear(64, 3).state_dict()), "m.pt")
    with pytest.raises(BadInput, match=r"left over: .*name its class"):
        load("m.pt", RESNET8)


@pytest.mark.parametrize(
    "extras",
    [
        {"meta": {"dataset_meta": {"classes": ["c", "a", "b"]}}},
        {"meta": {"CLASSES": ("c", "a", "b")}},
        {"class_to_idx": {"a": 1, "b": 2, "c": 0}},
    ],
)
def test_class_names_beside_the_weights_are_taken(extras):
    torch.save({"state_dict": random_model().state_dict()} | extras, "m.pt")
    assert load("m.pt", RESNET8).manifest.labels.names == ("c", "a", "b")


def test_one_logit_becomes_two_classes_and_is_quantized(tmp_path):
    model = random_model(classes=1)
    torch.save(model.state_dict(), "m.pt")
    bundle = load("m.pt", LoadOptions(labels=("no", "yes")))
    torch.testing.assert_close(weights.restore(bundle)(IMAGES).softmax(1)[:, 1:], model(IMAGES).sigmoid())
    options = BuildOptions(str(colour_folders(tmp_path / "data", 10)), search_time=0)
    int8, _ = export(Context(bundle, Inputs(build=options)), ["int8"])
    assert int8.details["check"]["relative_error"] < 0.2


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_a_checkpoint_runs_no_code():
    torch.save({"state_dict": random_model().state_dict(), "hook": Calls(os.mkdir, ("made",))}, "m.pt")
    with pytest.raises(BadInput, match=r"holds code as well as tensors: opening it would run \w+\.mkdir"):
        load("m.pt", RESNET8)
    # A function that is not on the block list is not called either.
    torch.save({"state_dict": random_model().state_dict(), "hook": Calls(np.save, ("made", 1))}, "m.pt")
    load("m.pt", RESNET8)
    assert not list(Path().glob("made*"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is damaged"),
        (b"PK\x03\x04 and no more", "is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (pickle.dumps([1]), "not a checkpoint"),
    ],
)
def test_a_file_that_is_not_a_checkpoint(content, message):
    Path("m.pt").write_bytes(content)
    with pytest.raises(BadInput, match=message):
        load("m.pt", RESNET8)


def test_weights_that_diverged_and_one_output_with_no_labels_are_refused():
    torch.save(random_model(classes=1).state_dict(), "m.pt")
    with pytest.raises(BadInput, match="one output"):
        load("m.pt", RESNET8)
    torch.save(random_model().state_dict() | {"linear.bias": torch.full((3,), torch.nan)}, "m.pt")
    with pytest.raises(BadInput, match=r"linear\.bias in m\.pt holds NaN"):
        load("m.pt", RESNET8)
