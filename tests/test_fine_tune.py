from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

from pipeline.bundle import image_lists
from pipeline.bundle.manifest import BEST, WEIGHTS
from pipeline.bundle.store import Bundle
from pipeline.data.labels import Labels
from pipeline.errors import BadInput
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.models.zoo import registry
from stages import evaluate
from stages.common.context import Context
from stages.common.options import Destination
from stages.train import train
from tests.helpers import choosing, colour_folders, photo, pipe


def tuned(colours, source, **chosen):
    return train(replace(choosing(colours, epochs=1, **chosen), arch=None, pretrained=str(source)))


def moved(before, after):
    """The top-level modules in which any tensor differs."""
    old, new = (safetensors.torch.load_file(bundle.path / WEIGHTS) for bundle in (before, after))
    return {key.partition(".")[0] for key in old if not torch.equal(old[key], new[key])}


@pytest.mark.parametrize(
    ("freeze", "expected"),
    [
        (0, {"conv1", "bn1", "layer1", "layer2", "layer3", "linear"}),
        (2, {"layer2", "layer3", "linear"}),
        ("all", {"linear"}),
    ],
)
def test_frozen_blocks_keep_their_weights_and_statistics(colours, digits, freeze, expected):
    bundle = tuned(colours, digits.path, freeze=freeze, freeze_bn=False)
    assert moved(digits, bundle) == expected
    assert (bundle.manifest.labels.names, bundle.preprocess) == (("blue", "green", "red"), digits.preprocess)


@pytest.mark.parametrize(("chosen", "kept"), [({}, True), ({"lr": 0.01}, False)])
def test_statistics_are_kept_unless_the_rate_is_high(colours, digits, chosen, kept):
    bundles = digits, tuned(colours, digits.path, **chosen)
    old, new = (safetensors.torch.load_file(bundle.path / WEIGHTS) for bundle in bundles)
    assert torch.equal(old["bn1.running_mean"], new["bn1.running_mean"]) == kept
    assert not torch.equal(old["bn1.weight"], new["bn1.weight"])


def test_the_new_head_fits_before_any_step(colours, digits):
    (epoch,) = tuned(colours, digits.path / BEST, lr=1e-20).manifest.training["history"]
    assert epoch["val_top1"] == 1


def test_what_trained_the_first_bundle_is_not_scored_after_the_folder_grows(colours, tmp_path):
    first = train(choosing(colours, epochs=1))
    for number in range(9):
        photo(16, 16, number).save(tmp_path / f"colours/blue/0-{number}.png")
    second = tuned(colours, first.path)
    assert image_lists.recorded(first, image_lists.TRAINING).isdisjoint(Context(second).data.test_set.digests)


def test_the_same_command_resumes_a_fine_tuning_and_another_model_does_not(colours, digits):
    first = tuned(colours, "digits")
    again = replace(colours, arch=None, pretrained="digits", resume=True)
    assert train(again).path == first.path
    with pytest.raises(BadInput, match="--pretrained cannot change"):
        train(replace(again, pretrained="timm/resnet18"))


def test_a_new_class_leaves_the_old_ones_their_numbers(colours, tmp_path):
    first = train(choosing(colours, epochs=1))
    colour_folders(tmp_path / "colours", 30, classes={"amber": (250, 190, 0)})
    second = tuned(colours, str(first.path))
    assert second.manifest.labels.names == (*first.manifest.labels.names, "amber")
    assert evaluate(second.path, engine="torch", precision="fp32").rows[0].top1 > 0.9


def test_classes_keep_their_numbers_where_they_can():
    earlier = Labels(("dog", "cat", "hen", "owl"))
    assert Labels(("ant", "cat", "dog", "owl")).numbered_like(earlier).names == ("dog", "cat", "ant", "owl")
    fewer = Labels(("cat", "owl"), ("n1", "n2")).numbered_like(earlier)
    assert fewer == Labels(("owl", "cat"), ("n2", "n1"))
    cranes = Labels(("crane", "hen", "crane"), ("n1", "n2", "n3"))
    assert Labels(("crane", "crane", "hen"), ("n3", "n1", "n2")).numbered_like(cranes) == cranes
    assert cranes.numbered_like(Labels(cranes.names)) == cranes


def test_the_head_stays_for_the_same_classes(colours, digits):
    assert moved(digits, tuned(replace(colours, data="digits"), "digits", lr=1e-20)) == set()


@pytest.mark.parametrize(
    ("arch", "args"), [("cifar_resnet14", {"shortcut": "projection"}), ("torchvision/mnasnet0_5", {})]
)
def test_a_bare_state_dict_implies_its_architecture(colours, tmp_path, arch, args):
    architecture = replace(registry.describe(arch, 7)[0], args=args)
    torch.save(registry.build(architecture).state_dict(), tmp_path / "model.pth")
    bundle = tuned(replace(colours, preprocess=PreprocessChanges(size=(32, 32))), "model.pth", freeze="all")
    assert bundle.manifest.architecture == replace(architecture, classes=3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pretrained": "digits", "arch": "resnet18"}, "is a cifar_resnet8, not a resnet18"),
        ({"pretrained": "digits", "given_settings": {"freeze": 5}}, "has 4 blocks"),
        ({"pretrained": "digits", "model_args": {"shortcut": "projection"}}, "no longer fit"),
        (
            {"pretrained": "digits", "destination": Destination(Path("artifacts/digits"), True)},
            "another --out",
        ),
        ({"pretrained": "gone.pth"}, "does not exist"),
        ({"pretrained": "cifar_resnet20"}, "No weights are published"),
        ({"model_args": {"shortcut": "b"}}, "pad, projection"),
        ({"model_args": {"width": 2}}, "unexpected keyword argument 'width'"),
    ],
)
def test_a_model_that_cannot_be_is_refused(colours, digits, changes, message):
    with pytest.raises(BadInput, match=message):
        train(replace(colours, **changes))


@pytest.mark.slow
def test_a_folder_of_photos_needs_no_flag(real_data, tmp_path):
    """The classes differ only at the left edge, which a centre crop would lose, and one is rare."""
    for name, colour, count in (("marked", "red", 8), ("plain", None, 32)):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(count):
            picture = photo(96, 32, seed=number + count * 100)
            if colour:
                picture.paste(colour, (0, 0, 24, 32))
            picture.save(tmp_path / "photos" / name / f"{number}.jpg")
    arguments = (
        "run",
        "--data",
        "photos",
        "--engine",
        "ort",
        "--precision",
        "fp32",
        "--time-limit",
        0,
        "--json",
    )
    done = pipe(*arguments, cwd=tmp_path)
    assert (done.json["architecture"], done.json["preprocess"]["resize"]) == (
        "timm/resnet18.a1_in1k",
        "squash",
    )
    assert "sampled equally often" in done.stderr
    assert len(done.json["history"]) < 20
    assert {row["balanced_top1"] for row in done.json["rows"]} == {1}


@pytest.mark.slow
def test_resnet18_reaches_80_percent_on_tiny_imagenet(real_data, tmp_path):
    model = "--pretrained", "timm/resnet18.a1_in1k", "--size", 128, "--epochs", 5
    document = pipe("train", "--data", real_data / "tiny-imagenet", *model, "--json", cwd=tmp_path).json
    assert "lemon" in document["labels"]
    kept = Bundle(Path(document["bundle"])).manifest.training["best_epoch"]
    assert document["history"][kept - 1]["val_top1"] >= 0.8
