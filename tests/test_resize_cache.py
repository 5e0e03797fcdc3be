"""Training outlives the loss of its reduced photos."""

import shutil

import numpy as np
import pytest
import torch

from pipeline.data.dataset import Dataset
from pipeline.images import augmentation
from pipeline.images.preprocessing import Preprocess
from pipeline.images.reading import UnreadableImage
from stages.train.feeding import open_tensor_feed
from tests.helpers import FAST_FEEDS, photo

PREPROCESS = Preprocess((8, 8), (0, 0, 0), (1, 1, 1))
KINDS = (augmentation.RESIZED_CROP,)
COUNT = 21


def open_loader(feed, folder):
    paths = [str(folder / f"{seed}.jpg") for seed in range(COUNT)]
    for seed, path in enumerate(paths):
        photo(80, 60, seed).save(path)
    dataset = Dataset("test", "all", paths)
    cpu = torch.device("cpu")
    return open_tensor_feed(feed, dataset, PREPROCESS, batch_size=2, device=cpu, workers=1, augment=KINDS)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("feed", ["pillow", *FAST_FEEDS])
def test_a_pass_is_the_same_if_the_cache_is_deleted_or_damaged(tmp_path, cache, notes, feed):
    loader = open_loader(feed, tmp_path)
    random = np.random.default_rng(0)
    order = random.permutation(COUNT)
    params = augmentation.draw(KINDS, COUNT, PREPROCESS.size, random)
    expected = torch.cat(list(loader.tensors(order, params)))

    batches = loader.tensors(order, params)
    first = next(batches)
    shutil.rmtree(cache)
    assert torch.equal(torch.cat([first, *batches]), expected)
    assert any("made again" in note for note in notes)
    next(cache.rglob("*.jpg")).write_bytes(b"")
    assert torch.equal(torch.cat(list(loader.tensors(order, params))), expected)


def test_a_lost_original_is_still_an_error(tmp_path, cache):
    loader = open_loader("pillow", tmp_path)
    shutil.rmtree(cache)
    (tmp_path / "3.jpg").unlink()
    with pytest.raises(UnreadableImage, match=r"/3\.jpg"):
        list(loader.tensors(np.arange(COUNT)))
