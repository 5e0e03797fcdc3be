"""Every feed applies the same augmentation parameters alike, and as torchvision's functions would."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.v2 import functional

from pipeline.data.dataset import Dataset
from pipeline.feeds import resize_cache
from pipeline.feeds.device_cache import DeviceCachedLoader
from pipeline.feeds.registry import open_feed
from pipeline.feeds.tensors import StreamingLoader
from pipeline.images import augmentation
from pipeline.images.preprocessing import Preprocess
from pipeline.system.devices import Device
from tests.helpers import FEEDS, needs_gpu, photo

PREPROCESS = Preprocess((24, 32), (10, 20, 30), (1, 2, 4), "squash", channel_order="bgr", pixel_range=255)
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]


def mean_std_255(feed, dataset, kinds, order, device="cpu"):
    params = augmentation.draw(kinds, len(order), PREPROCESS.size, np.random.default_rng(0))
    if feed == "memory":
        opened = DeviceCachedLoader(dataset, PREPROCESS, 7, torch.device(device), 2, kinds)
    else:
        opened = StreamingLoader(
            open_feed(feed, dataset, PREPROCESS, 7, Device(device)), torch.device(device)
        )
    batches = list(opened.tensors(order, params))
    assert all(batch.is_contiguous(memory_format=torch.channels_last) for batch in batches)
    mean, std = (torch.from_numpy(values)[:, None, None] for values in PREPROCESS.mean_std_255())
    return (torch.cat(batches).cpu() * std + mean).flip(1), params


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize(
    "kinds", [(), ("pad-crop",), ("cutout",), ("mirror",), ("pad-crop", "cutout", "mirror")]
)
def test_shifts_holes_and_mirrors_are_exact(feed, kinds, device):
    pictures = np.stack([photo(32, 24, seed) for seed in range(5)])
    order = np.random.default_rng(0).integers(0, 5, 40)
    images, params = mean_std_255(feed, Dataset("test", "all", pictures), kinds, order, device)
    color = torch.tensor(PREPROCESS.pad_color)[:, None, None]
    for position, image in enumerate(images):
        expected = torch.from_numpy(pictures[order[position]]).permute(2, 0, 1) - color
        if "pad-crop" in kinds:
            expected = functional.crop(expected, *params["pad-crop"][position].tolist(), 24, 32)
        if "cutout" in kinds:
            expected = functional.erase(expected, *params["cutout"][position].tolist(), torch.tensor(0))
        if "mirror" in kinds and params["mirror"][position]:
            expected = functional.horizontal_flip(expected)
        torch.testing.assert_close(image, (expected + color).float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("feed", FEEDS)
def test_a_resized_crop_shows_the_drawn_box(feed, tmp_path, device):
    rows, columns = np.mgrid[:150, :250].astype(np.uint8)  # each pixel says where it is
    Image.fromarray(np.dstack([rows, columns, rows])).save(tmp_path / "grid.png")
    dataset = Dataset("test", "all", [str(tmp_path / "grid.png")])
    images, params = mean_std_255(feed, dataset, ("resized-crop",), np.zeros(30, np.int64), device)
    for image, crop_params in zip(images, params["resized-crop"], strict=True):
        top, left, crop_height, crop_width = augmentation.crop_box(150, 250, crop_params)
        for row, column in ((3, 4), (20, 27)):
            expected = (
                top + crop_height * (row + 0.5) / 24 - 0.5,
                left + crop_width * (column + 0.5) / 32 - 0.5,
            )
            assert image[:2, row, column].tolist() == pytest.approx(expected, abs=1.1)


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(0, 1000))
def test_a_crop_box_lies_inside_the_image_and_keeps_its_area(height, width, seed):
    params = augmentation.draw(("resized-crop",), 1, (224, 224), np.random.default_rng(seed))
    (row,) = params["resized-crop"]
    top, left, crop_height, crop_width = augmentation.crop_box(height, width, row.tolist())
    assert min(top, left, height - top - crop_height, width - left - crop_width) > -1e-6
    assert crop_height * crop_width == pytest.approx(row[0] * height * width, rel=1e-5)


def test_cifars_shifts_are_four_pixels_each_way():
    params = augmentation.draw(("pad-crop", "mirror"), 2000, (32, 32), np.random.default_rng(0))
    assert {tuple(row) for row in params["pad-crop"]} == {(y, x) for y in range(-4, 5) for x in range(-4, 5)}
    assert params["mirror"].mean() == pytest.approx(0.5, abs=0.05)


def test_large_photos_are_reduced_once_and_stay_upright(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPE_CACHE", str(tmp_path / "cache"))
    exif = Image.Exif()
    exif[0x0112] = 6
    photo(30, 20).resize((1200, 800)).save(tmp_path / "large.jpg", exif=exif)
    photo(60, 40).save(tmp_path / "small.jpg")
    photos = Dataset("test", "all", [str(tmp_path / name) for name in ("large.jpg", "small.jpg")])
    reduced = resize_cache.shrink(photos, PREPROCESS, 2)
    assert (Image.open(reduced.images[0]).size, reduced.images[1]) == ((64, 96), photos.images[1])
    before, after = (mean_std_255("pillow", dataset, (), np.arange(2))[0] for dataset in (photos, reduced))
    assert (before - after).abs().mean() < 1
    monkeypatch.setattr(resize_cache, "read_image", None)
    assert resize_cache.shrink(photos, PREPROCESS, 2).images == reduced.images
    assert resize_cache.shrink(photos, replace(PREPROCESS, size=(512, 512)), 2) is photos
