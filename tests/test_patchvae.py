import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import distributions

from pipeline import events
from pipeline.bundle import image_lists, workspace
from pipeline.bundle.architecture import AUTOENCODER
from pipeline.bundle.store import Bundle
from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.errors import BadInput, Stopped
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.models import weights
from pipeline.models.zoo.patchvae import Design, PatchVae
from stages.build import build
from stages.common.context import Context
from stages.common.options import Destination
from stages.export import export
from stages.train import TrainOptions, train
from tests.helpers import choosing, colour_folders, outcome, pipe

SMALL = {"width": 4, "decoder_width": 4, "parts": 4, "hidden_size": 2}
IMAGES = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def test_the_trunk_is_resnet18_up_to_its_second_stage():
    theirs = torch.nn.Sequential(*list(torchvision.models.resnet18().children())[:6]).eval()
    ours = PatchVae(Design()).features.eval()
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
    torch.testing.assert_close(ours(IMAGES), theirs(IMAGES))


@pytest.mark.parametrize("categorical", [False, True])
def test_the_loss_is_the_error_and_both_divergences(categorical):
    model = PatchVae(Design(**SMALL, categorical=categorical)).eval()
    code = model.encode(IMAGES)
    features = model.features(IMAGES)
    logits = model.occurrence(features)
    if categorical:
        posterior = distributions.Categorical(logits=logits.movedim(1, -1))
        prior = distributions.Categorical(torch.ones(4))
    else:
        posterior = distributions.Bernoulli(logits=logits)
        prior = distributions.Bernoulli(1 / 4)
    where = distributions.kl_divergence(posterior, prior).flatten(1).sum(1)
    maps = model.appearance(features).view(3, 2, 4, 2, 4, 4)
    weight = code.occurrence[:, None, :, None]
    mean, log_variance = ((maps * weight).sum((4, 5)) / weight.sum((4, 5))).unbind(1)
    what = distributions.kl_divergence(
        distributions.Normal(mean, (log_variance / 2).exp()), distributions.Normal(0, 1)
    )
    torch.testing.assert_close(code.divergence, where + what.sum((1, 2)), atol=1e-4, rtol=1e-3)
    error = (model.decode(code.latent) - IMAGES).square().sum((1, 2, 3)) / 2
    torch.testing.assert_close(model(IMAGES) * 3072, error + model.design.kl_weight * code.divergence)


@pytest.mark.parametrize("categorical", [False, True])
def test_hard_samples_put_one_appearance_wherever_a_part_occurs(categorical):
    model = PatchVae(Design(**SMALL, categorical=categorical, hard=True))
    code = model.encode(torch.randn(200, 3, 32, 32))
    latent = code.latent.view(200, 4, 2, 16)
    occurs = latent[:, :, 0] != 0
    torch.testing.assert_close(
        occurs.float().mean((0, 2)), code.occurrence.mean((0, 2, 3)), atol=0.05, rtol=0
    )
    assert (occurs.sum(1) == 1).all() == categorical
    assert all(
        len(part[0][mask].unique()) <= 1
        for image, masks in zip(latent, occurs, strict=True)
        for part, mask in zip(image, masks, strict=True)
    )
    latent.sum().backward()
    assert model.occurrence.weight.grad.any()


@pytest.mark.parametrize("scale", [2, 4, 8, 16])
@pytest.mark.parametrize("kind", ["resnet", "pyramid"])
def test_every_design_rebuilds_the_image_and_trains_every_weight(kind, scale):
    model = PatchVae(Design(**SMALL, encoder=kind, decoder=kind, scale=scale, independent=scale == 4))
    assert model.encode(IMAGES).occurrence.shape == (3, 4, 32 // scale, 32 // scale)
    assert len(model.decoders) == (4 if scale == 4 else 1)
    model(IMAGES).sum().backward()
    assert all(weight.grad is not None and weight.grad.any() for weight in model.parameters())


@pytest.fixture
def pretraining(tmp_path, monkeypatch):
    """On a folder with no classes."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loose").mkdir()
    for path in colour_folders(tmp_path / "colours", 20).glob("*/*.png"):
        (tmp_path / "loose" / f"{path.parent.name}-{path.name}").write_bytes(path.read_bytes())
    return TrainOptions(
        "loose", AUTOENCODER, model_args=SMALL, given_settings={"epochs": 20, "lr": 0.01}, device="cpu"
    )


def test_it_learns_draws_and_gives_its_trunk_to_a_classifier(pretraining, tmp_path):
    flags = [
        f"--{name.replace('_', '-')}={value}" for name, value in (SMALL | pretraining.given_settings).items()
    ]
    document = pipe("pretrain", "--data", "loose", *flags, "--json", cwd=tmp_path).json
    first, *_, last = document["history"]
    assert (last["val_loss"] < first["val_loss"] / 2, last["val_top1"], document["labels"]) == (
        True,
        None,
        None,
    )
    parent = Bundle(Path(document["bundle"]))
    originals, rebuilt = np.split(np.float32(Image.open(parent.path / "results/reconstructions.png")), 2)
    assert np.corrcoef(originals.ravel(), rebuilt.ravel())[0, 1] > 0.8
    assert Image.open(parent.path / "results/parts.png").size == (5 * 66, 6 * 66)
    with pytest.raises(BadInput, match="only pretrained"):
        Context(parent)
    assert workspace.newest_bundle() is None

    bundle = train(
        TrainOptions(
            "colours", "patchvae", str(parent.path), given_settings={"epochs": 3, "freeze": 3}, device="cpu"
        )
    )
    assert bundle.manifest.training["history"][-1]["val_top1"] == 1
    trunks = (weights.restore(source).features.state_dict() for source in (parent, bundle))
    torch.testing.assert_close(*trunks, atol=0, rtol=0)
    assert image_lists.recorded(bundle, image_lists.INHERITED) == image_lists.recorded(
        parent, image_lists.TRAINING
    )
    context = Context(bundle)
    assert [artifact.details["check"]["agreement"] for artifact in export(context)] == [1] * 4
    if tensorrt_library.installed():
        assert build(context, ["int8"])[0].details["tensors"][1]["shape"] == [-1, 3]


def test_it_resumes_to_the_very_same_weights(pretraining):
    options = choosing(pretraining, epochs=2)
    whole = train(replace(options, destination=Destination(Path("whole"))))

    def interrupt(event):
        if isinstance(event, events.Progress) and (event.activity, event.done) == ("Epoch 2 of 2", 2):
            signal.raise_signal(signal.SIGINT)

    with events.listening(interrupt), pytest.raises(Stopped):
        train(options)
    assert outcome(train(TrainOptions(arch=AUTOENCODER, resume=True)).path) == outcome(whole.path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_args": {"scale": 3}}, "--scale"),
        ({"model_args": {"parts": 1}}, "--parts"),
        ({"preprocess": PreprocessChanges(size=(30, 30))}, "multiple of --scale 8"),
        ({"pretrained": "timm/resnet18"}, "does not apply to pretraining"),
    ],
)
def test_a_design_that_cannot_be_is_refused(pretraining, change, message):
    with pytest.raises(BadInput, match=message):
        train(replace(pretraining, **change))
