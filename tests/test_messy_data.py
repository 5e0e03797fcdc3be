"""Folders and images as people have them."""

import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from pipeline.bundle import image_lists, splits, targets
from pipeline.bundle.architecture import Architecture
from pipeline.bundle.manifest import Manifest
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset
from pipeline.data.labels import Labels
from pipeline.data.sources import open_data
from pipeline.errors import BadInput
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import Preprocess
from pipeline.images.reading import allow_large_images, find_images, read_image
from stages.load import LoadOptions, load
from stages.train import train
from tests.helpers import COLOURS, FAST_FEEDS, choosing, colour_folders, photo, pipe
from tests.onnx_models import classifier
from tests.test_lists import touch

GREY_LEVELS = Preprocess((32, 32), (0, 0, 0), (1, 1, 1), crop_fraction=0.875, pixel_range=255)


def read_pixels(feed, paths):
    opened = open_feed(feed, Dataset("files", "all", list(map(str, paths))), GREY_LEVELS, 16)
    images = np.concatenate([batch.checked_images().copy() for batch in opened.batches()])
    assert not opened.decoder_failures
    return images


def bundle_of(tmp_path, classes, names=None):
    return Bundle.create(
        tmp_path / "b",
        Manifest(Architecture("cifar_resnet8", classes), Labels(names) if names else None, GREY_LEVELS),
    )


@pytest.mark.parametrize("feed", FAST_FEEDS)
def test_every_kind_of_real_file_is_the_same_picture(feed, real_data):
    paths = find_images(real_data / "images")
    assert len(paths) > 150
    differences = np.abs(read_pixels(feed, paths) - read_pixels("pillow", paths)).mean((1, 2, 3))
    assert [path for path, off in zip(paths, differences, strict=True) if off > 1] == []


@pytest.mark.parametrize("feed", FAST_FEEDS)
def test_odd_sizes_and_names(feed, tmp_path):
    photo(1, 300).save(tmp_path / "thin.jpg")
    photo(1, 1).save(tmp_path / "dot.BMP")
    photo(40, 50).save(tmp_path / "really a png.JPEG", "PNG")
    photo(84, 60).resize((8400, 6000), Image.Resampling.NEAREST).save(tmp_path / "50 megapixels.jpg")
    turned = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    photo(60, 40).save(tmp_path / "turned by xmp.jpg", xmp=turned)
    paths = find_images(tmp_path)
    assert len(paths) == 5
    assert np.abs(read_pixels(feed, paths) - read_pixels("pillow", paths)).mean((1, 2, 3)).max() < 1


def test_a_float_tiff_is_not_black(tmp_path):
    Image.fromarray(np.full((4, 4), 0.5, np.float32)).save(tmp_path / "a.tif")
    assert read_image(str(tmp_path / "a.tif")).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("feed", ["pillow", *FAST_FEEDS])
def test_too_many_pixels_are_refused_from_the_header(feed, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # to put it back afterwards
    allow_large_images()
    path = tmp_path / "huge.png"
    photo(8, 8).save(path)
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + path.read_bytes()[24:29]
    path.write_bytes(
        path.read_bytes()[:12] + header + struct.pack(">I", zlib.crc32(header)) + path.read_bytes()[33:]
    )
    with pytest.raises(BadInput, match=r"huge\.png: it has over 300 megapixels"):
        read_pixels(feed, [path])


def add_bad_files(data):
    cut = data / "red/cut.jpg"
    photo(64, 64).save(cut)
    cut.write_bytes(cut.read_bytes()[:-400])
    (data / "red/empty.png").touch()
    (data / "blue/gone.jpg").symlink_to("nowhere")


def test_bad_files_are_named_or_left_out_of_every_row_and_counted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = colour_folders(tmp_path / "data", 4, classes=dict(list(COLOURS.items())[::2]))
    load(classifier("m.onnx", layout="NHWC"), LoadOptions(labels=str(colour_folders(tmp_path / "all", 1))))
    add_bad_files(data)
    arguments = (
        "eval",
        "--data",
        data,
        "--engine",
        "ort",
        "--precision",
        "fp32",
        "--feed",
        "pillow,memory",
        "--json",
    )
    assert (
        "gone.jpg: No such file or directory. Replace it, or leave such files out with --skip-bad"
        in pipe(*arguments, cwd=tmp_path, status=2).stderr
    )
    done = pipe(*arguments, "--skip-bad", cwd=tmp_path)
    assert done.json["data"]["unreadable"] == 3
    assert [(row["images"], row["top1"]) for row in done.json["rows"]] == [(8, 1)] * 2
    assert all(
        name in done.stderr for name in ("cut.jpg", "empty.png", "gone.jpg", "3 unreadable left out", "n/a")
    )


def test_training_skips_bad_files_and_warns_of_images_in_both_splits(colours, tmp_path, notes):
    for split in ("train", "Validation"):
        colour_folders(tmp_path / "both" / split, 8)
    add_bad_files(tmp_path / "both/train")
    bundle = train(choosing(replace(colours, data="both", skip_bad=True), epochs=1))
    assert len(image_lists.recorded(bundle, image_lists.TRAINING)) == 24
    assert [note for note in notes if "Left out 3 of 27" in note]
    assert [note for note in notes if "24 of the 24 validation images are also in the training set" in note]


def test_calibration_images_that_are_test_images_too_get_a_warning(tmp_path, notes):
    test_set = open_data(str(colour_folders(tmp_path / "val", 4))).first_of()
    calibration = colour_folders(tmp_path / "calibration", 4, seed=1)
    (calibration / "red/copy.png").write_bytes((tmp_path / "val/red/0.png").read_bytes())
    int8_splits = splits.for_int8(bundle_of(tmp_path, 3), open_data(str(calibration)), test_set)
    assert "1 image(s) of" in notes[0]
    assert set(test_set.digests).isdisjoint(
        [*int8_splits.calibration.digests, *int8_splits.validation.digests]
    )


def test_hidden_files_links_nesting_and_spellings(tmp_path):
    root = tmp_path / "unzipped/pets"
    touch(root, "train/Café/1.jpg", "train/dog/2019/may/2.JPG", "valid/cafe\u0301/3.jpg", "elsewhere/.keep")
    touch(
        root,
        *(f"train/dog/{name}" for name in (".DS_Store", "._2.jpg", "Thumbs.db", ".ipynb_checkpoints/2.jpg")),
    )
    touch(tmp_path, "unzipped/__MACOSX/pets/._1.jpg", "store/4.jpg")
    (root / "valid/DOG").symlink_to(tmp_path / "store")
    for link, target in (("train/dog/up", ".."), ("train/here", "."), ("train/loop", "loop")):
        (root / link).symlink_to(target)
    data = open_data(str(tmp_path / "unzipped"))
    for split, names in (("train", ["1.jpg", "2.JPG"]), ("val", ["3.jpg", "4.jpg"])):
        images = data.split(split)
        assert (images.classes, images.targets.tolist()) == (("Café", "dog"), [0, 1])
        assert [path.rpartition("/")[2] for path in images.images] == names


def test_an_empty_class_keeps_the_others_in_their_places(tmp_path):
    touch(tmp_path / "data", "ant/1.jpg", "bee/.keep", "cat/2.jpg")
    images = open_data(str(tmp_path / "data")).first_of()
    assert targets.targets_for(bundle_of(tmp_path, 3), images).tolist() == [0, 2]
    assert targets.targets_for(bundle_of(tmp_path, 2), images).tolist() == [0, 1]
    assert targets.targets_for(bundle_of(tmp_path, 3, ("cat", "bee", "ant")), images).tolist() == [2, 0]


def test_folders_0_to_11(tmp_path, notes):
    touch(tmp_path / "data", *(f"{number}/{number}.jpg" for number in range(12)))
    images = open_data(str(tmp_path / "data")).first_of()
    numbers = [int(name) for name in images.classes]
    assert targets.targets_for(bundle_of(tmp_path, 12, tuple("abcdefghijkl")), images).tolist() == numbers
    assert targets.targets_for(bundle_of(tmp_path, 12), images).tolist() == list(range(12))
    assert "10 comes before 2" in notes[-1]
