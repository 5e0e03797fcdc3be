"""Which students `pipe compress` tries, and at what sizes. A hub's models come with random weights."""

from dataclasses import replace

import pytest
import timm
import torch

import pipe_classifier as pc
from pipeline import events
from pipeline.bundle.store import Bundle
from pipeline.compress.smaller_input import patch_size_of_module
from pipeline.data.sources import open_data
from pipeline.models.capture import tracing
from pipeline.models.graph_classifier import ProgramClassifier
from stages.compress import search
from stages.compress.baseline import Baseline
from stages.compress.students import Students, default_students

RESNET = "timm/resnet18.a1_in1k"
DINOV2 = "hf/facebook/dinov2-small"


@pytest.fixture
def hub(monkeypatch):
    create_model = timm.create_model

    def without_download(name, **keywords):
        if "resnet18" in name and keywords.get("pretrained"):
            raise OSError("no network")
        return create_model(name, **keywords | {"pretrained": False})

    monkeypatch.setattr(timm, "create_model", without_download)


def at_size(bundle, side, source=None):
    bundle.update(preprocess=replace(bundle.preprocess, size=(side, side)), source=source)
    return Bundle(bundle.path)


@pytest.mark.parametrize(
    ("side", "source", "can_fit_head", "expected"),
    [
        (224, "timm/resnet50.a1_in1k", True, [RESNET, DINOV2]),
        (224, "timm/resnet50.a1_in1k", False, [RESNET]),
        (224, DINOV2, True, [RESNET]),
        (128, None, True, [RESNET]),
    ],
)
def test_dinov2_is_tried_only_where_it_could_win(digits, side, source, can_fit_head, expected):
    assert default_students(at_size(digits, side, source), can_fit_head=can_fit_head) == expected


@pytest.mark.parametrize(
    ("source", "sides", "first"),
    [
        ("timm/test_vit.r160_in1k", [96, 112, 160, 192], 96),
        ("timm/test_resnet.r160_in1k", [96, 128, 160, 192], 128),
    ],
)
def test_a_transformer_takes_whole_patches_and_starts_smaller(digits, hub, source, sides, first):
    students = Students(at_size(digits, 224), source, open_data("digits").split("val"))
    assert students.sizes == [(side, side) for side in sides]
    student = students.at(students.sizes[students.first])
    assert student.description == f"{source} at {first} px"
    assert student.module.eval()(torch.zeros(2, 3, 224, 224)).shape == (2, 10)


def test_a_default_student_that_cannot_be_downloaded_leaves_the_next_one(digits, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "default_students", lambda *_, **__: [RESNET, "timm/test_resnet.r160_in1k"])
    monkeypatch.setattr(Baseline, "speedup_of", lambda *_: 1.0)
    how = {"engine": "ort", "precision": "fp32", "device": "cpu", "keep_accuracy": 0.95}
    with events.collecting_notes() as notes:
        found = pc.compress_model(digits.path, method="distill", out=tmp_path / "small", **how)
    assert any(note.startswith("Left out the student") and RESNET in note for note in notes)
    assert found["candidates"][1]["description"].startswith("timm/test_resnet.r160_in1k at ")


def test_the_patches_of_a_captured_transformer_are_found():
    vit = timm.create_model("test_vit", num_classes=0).eval()
    shape = 3, 160, 160
    assert patch_size_of_module(ProgramClassifier(tracing.capture(vit, shape), shape, classes=2)) == 16
