"""`pipe audit`, on data whose faults were planted."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pipe_classifier import BadInput, audit_data
from pipeline.audit import duplicates, labels, neighbours
from pipeline.data.sources import open_data
from tests.helpers import opened, pipe

AWKWARD = "=1+1 <img src=x>"


def scene(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize((240, 180), Image.Resampling.BICUBIC)


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = tmp_path / "photos"
    for number in range(60):
        folder = root / ("train" if number < 48 else "val") / ("cat" if number % 2 else AWKWARD)
        folder.mkdir(parents=True, exist_ok=True)
        scene(number).save(folder / f"{number}.png")
    cats = root / "train/cat"
    shutil.copy(cats / "1.png", root / "val/cat/leak.png")
    scene(3).save(root / "train" / AWKWARD / "conflict.bmp")
    scene(5).resize((100, 75)).save(cats / "small.png")
    scene(7).save(cats / "recompressed.jpg", quality=30)
    scene(9).crop((20, 4, 236, 166)).save(cats / "cropped.jpg")
    for name, shade in (("black", 0), ("grey", 128)):
        Image.new("L", (50, 50), shade).save(cats / f"{name}.png")
    (cats / "broken.jpg").write_bytes(b"no image")
    return root


def test_every_kind_of_copy_is_found_and_nothing_is_changed(photos, tmp_path):
    def snapshot():
        return {path: path.read_bytes() for path in photos.rglob("*") if path.is_file()}

    before = snapshot()
    done = pipe("audit", "--data", photos, "--pretrained", "none", "--json", cwd=tmp_path)
    found = done.json
    groups = [
        (sorted(Path(image).stem for image in group["images"]), group["exact"])
        for group in found["duplicates"]
    ]
    assert groups[:2] == [(["1", "leak"], True), (["3", "conflict"], True)]
    assert sorted(groups[2:]) == [
        (["5", "small"], False),
        (["7", "recompressed"], False),
        (["9", "cropped"], False),
    ]
    assert (found["duplicates"][0]["splits"], found["duplicates"][1]["labels"]) == (
        ["train", "val"],
        [AWKWARD, "cat"],
    )
    assert [Path(file["image"]).name for file in found["unreadable"]] == ["broken.jpg"]
    assert "Data leakage: 1 of them cross splits" in done.stderr
    assert "The labels were not checked" in done.stderr
    assert snapshot() == before

    lines = list(csv.DictReader(io.StringIO((tmp_path / "artifacts/photos-audit.csv").read_text())))
    assert len(lines) == 11
    assert (lines[2]["label"], lines[2]["remark"]) == (f"'{AWKWARD}", "different labels")


@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_in_a_browser(browser, photos, width):
    page = opened(browser, audit_data(photos, pretrained="none")["page"], width)
    assert (page.locator("img").count(), page.locator("script").count()) == (10, 0)
    assert AWKWARD in page.inner_text("body")


def test_no_file_of_the_users_is_replaced(photos, tmp_path):
    (tmp_path / "labels.csv").write_text("image,label\n")
    (tmp_path / "mine.html").write_text("<!DOCTYPE html>")
    for save, message in (
        ("labels.csv", "list of labels"),
        ("mine.csv", "not an audit"),
        ("a.json", "in .csv"),
    ):
        with pytest.raises(BadInput, match=message):
            audit_data(photos, pretrained="none", save=save)
    for _ in range(2):  # its own may be
        assert Path(audit_data(photos, pretrained="none", save="new/a.csv")["page"]).is_file()


def test_wrong_labels_are_listed_first(digits, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    images = open_data("digits").split("test")
    names = [
        str((target + 3) % 10 if index % 40 == 0 else target) for index, target in enumerate(images.targets)
    ]
    names[1] = "rare"
    for index, (image, name) in enumerate(zip(images.images, names, strict=True)):
        (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "data" / name / f"{index}.png")
    planted = {index: str(images.targets[index]) for index in range(0, len(images), 40)}
    suspects = audit_data("data", pretrained=digits.path)["suspected_labels"]
    listed = {
        int(Path(suspect["image"]).stem): suspect["suggested"] for suspect in suspects[: len(planted) + 2]
    }
    assert len(planted.items() - listed.items()) <= 1
    assert [suspect["score"] for suspect in suspects] == sorted((s["score"] for s in suspects), reverse=True)
    assert "so they are not checked: rare" in caplog.text


def test_a_rare_class_is_not_all_suspect():
    random = np.random.default_rng(0)
    targets = np.repeat([0, 1], [1000, 15])
    features = torch.from_numpy(np.float32(random.normal(size=(1015, 8)) + 2 * targets[:, None]))
    assert len(labels.suspects(features, targets, np.arange(1015) % 5).indices) < 8


def test_copies_and_subjects_are_kept_in_one_fold():
    merged = duplicates.merged(np.array([0, 0, 1, 2, 3]), ["", "ann", "ann", "", ""])
    assert merged.tolist() == [0, 0, 0, 1, 2]


def test_a_large_set_is_searched_in_cells(monkeypatch):
    monkeypatch.setattr(neighbours, "_MAX_FOR_ALL_PAIRS", 100)
    generator = torch.Generator().manual_seed(0)
    originals = torch.randn(1500, 32, generator=generator)
    vectors = torch.cat([originals, originals + 0.2 * torch.randn(1500, 32, generator=generator)])
    nearest = neighbours.nearest(vectors, 3)[:, 0]
    assert (nearest == torch.arange(3000).roll(1500)).float().mean() > 0.99
    assert neighbours.nearest(vectors[:2], 3).tolist() == [[1, 0, 0], [0, 1, 1]]


def test_subjects_that_cross_splits_are_named_and_the_users_notes_are_kept(photos, tmp_path):
    paths = sorted(photos.glob("train/cat/?.png"))
    splits = ["train", "train", "train", "test", "test"]
    lines = [
        f"{path},{'ab'[index % 2]},{split},{subject}"
        for index, (path, split, subject) in enumerate(zip(paths, splits, "ppqqr", strict=True))
    ]
    Path("list.csv").write_text("\n".join(["image,label,split,patient", *lines]))
    how = {"group_column": "patient", "pretrained": "none", "save": "found.csv"}
    assert audit_data("list.csv", **how)["leaking_groups"] == ["q"]
    Path("found.csv").write_text(Path("found.csv").read_text().replace("remark", "remark,my decision"))
    with pytest.raises(BadInput, match="would replace"):
        audit_data("list.csv", **how)


def test_a_large_jpeg_and_its_png_are_exact_copies(photos):
    scene(70).resize((1200, 900)).save(photos / "train/cat/large.jpg")
    Image.open(photos / "train/cat/large.jpg").save(photos / "train/cat/large.png")
    groups = audit_data(photos, pretrained="none")["duplicates"]
    assert [group["exact"] for group in groups if Path(group["images"][0]).stem == "large"] == [True]
