import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pipeline.data.dataset import Dataset
from pipeline.errors import BadInput, Unavailable
from pipeline.feeds import dali
from pipeline.feeds.buffers import BufferPool
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import Preprocess
from pipeline.images.reading import find_images
from pipeline.system import environment
from pipeline.system.devices import CUDA
from tests.helpers import FAST_FEEDS, FEEDS, needs_dali, needs_gpu, needs_simd, photo

GREY_LEVELS = Preprocess((48, 48), (0, 0, 0), (1, 1, 1), "crop", 0.875, "bicubic", pixel_range=255)


def files(paths):
    return Dataset("test", "all", list(map(str, paths)))


def read_all(feed, dataset, preprocess=GREY_LEVELS, batch_size=4):
    opened = open_feed(feed, dataset, preprocess, batch_size)
    images = np.concatenate([batch.checked_images() for batch in opened.batches()])
    assert not opened.decoder_failures
    return images


def difference(feed, dataset, preprocess):
    """For each image, the mean distance from Pillow's pixels."""
    return np.abs(read_all(feed, dataset, preprocess) - read_all("pillow", dataset, preprocess)).mean(
        (1, 2, 3)
    )


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed, (width, height) in enumerate(np.random.default_rng(0).integers(50, 300, (23, 2))):
        photo(width, height, seed).save(folder / f"{seed}.{'png' if seed % 3 else 'jpg'}")
    return files(find_images(folder))


@pytest.fixture(params=["files", "arrays"])
def numbered(request, tmp_path):
    """Eleven pictures, each filled with its own number."""
    pictures = np.arange(11, dtype=np.uint8)[:, None, None, None] * np.ones((20, 30, 3), np.uint8)
    if request.param == "arrays":
        return Dataset("test", "all", pictures)
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"{number:02}.png")
    return files(find_images(tmp_path))


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("batch_size", [1, 4, 11, 64])
def test_every_image_comes_once_and_in_the_order_asked(feed, batch_size, numbered):
    opened = open_feed(feed, numbered, GREY_LEVELS, batch_size)
    next(opened.batches())  # an abandoned pass must leave nothing behind
    for order in (np.arange(11), np.random.default_rng(0).permutation(11)):
        batches = list(opened.batches(order))  # held together: no buffer may be reused under them
        assert [index for batch in batches for index in batch.indices] == order.tolist()
        assert [round(image.mean()) for batch in batches for image in batch.images] == order.tolist()


@pytest.mark.parametrize("feed", FAST_FEEDS)
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"interpolation": "bilinear", "size": (33, 57)},
        {"interpolation": "lanczos", "channel_order": "bgr"},
        {"resize": "squash"},
        {"resize": "pad", "crop_fraction": 1.0, "mean": (10, 100, 200), "channel_order": "bgr"},
        {"crop_fraction": 1.15},
    ],
    ids=str,
)
def test_a_fast_feed_sees_what_pillow_sees(feed, photos, change):
    assert difference(feed, photos, replace(GREY_LEVELS, **change)).max() < 0.5


@pytest.mark.parametrize("feed", FAST_FEEDS)
@pytest.mark.parametrize("folder", ["imagenet/train", "images/exif"])
def test_a_fast_feed_sees_what_pillow_sees_in_real_photos(feed, real_data, folder):
    resnet = replace(GREY_LEVELS, size=(224, 224), crop_fraction=0.95)
    assert difference(feed, files(find_images(real_data / folder)), resnet).max() <= 0.5


@pytest.mark.gpu
@needs_gpu
@needs_dali
def test_dali_on_the_gpu_sees_what_pillow_sees(photos):
    feed = open_feed("dali", photos, GREY_LEVELS, 4, CUDA)
    images = np.concatenate([batch.images.to_host() for batch in feed.batches()])
    assert not feed.decoder_failures
    assert np.abs(images - read_all("pillow", photos)).mean((1, 2, 3)).max() <= 0.5


@pytest.mark.parametrize("feed", FEEDS)
def test_unusual_files_give_the_picture_that_a_viewer_shows(feed, tmp_path):
    upright = photo(48, 48)
    turned = Image.Exif()
    turned[0x0112] = 6
    on_its_side = upright.transpose(Image.Transpose.ROTATE_90)
    on_its_side.save(tmp_path / "0.jpg", exif=turned, quality=100, subsampling=0)
    on_its_side.save(tmp_path / "1.png", exif=turned)
    upright.convert("CMYK").save(tmp_path / "2.jpg", quality=100)
    upright.save(tmp_path / "3.JPEG", "PNG")
    upright.save(tmp_path / "4.webp", lossless=True)
    grey = np.asarray(upright)[..., 0]
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "5.png")
    *color, deep = read_all(feed, files(find_images(tmp_path)), replace(GREY_LEVELS, crop_fraction=1))
    assert np.abs(np.array(color) - np.asarray(upright).transpose(2, 0, 1)).mean((1, 2, 3)).max() < 1
    assert (deep == grey).all()


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("fault", ["empty", "text", "cut off", "broken body", "missing"])
def test_an_unreadable_file_is_named_and_spoils_no_other_image(feed, fault, photos, tmp_path):
    bad = tmp_path / "bad.png"
    photo(64, 64).save(bad, "JPEG" if fault == "cut off" else "PNG")
    whole = bad.read_bytes()
    damaged = {
        "text": b"hello",
        "cut off": whole[:-400],
        "broken body": whole[:60] + bytes(300) + whole[360:],
    }
    bad.write_bytes(damaged.get(fault, b""))
    if fault == "missing":
        bad.unlink()
    batches = list(
        open_feed(feed, files([*photos.images[:17], bad, *photos.images[17:]]), GREY_LEVELS, 4).batches()
    )
    assert [index for batch in batches for index in batch.unreadable] == [17]
    with pytest.raises(BadInput, match=r"bad\.png"):
        batches[4].checked_images()
    others = np.delete(np.concatenate([batch.images for batch in batches]), 17, axis=0)
    assert np.abs(others - read_all(feed, photos)).mean() < 0.1


@needs_dali
def test_a_warning_says_when_dali_falls_back_to_pillow(photos, monkeypatch, notes):
    monkeypatch.setattr(dali, "plain_content", lambda _: b"not an image")
    feed = open_feed("dali", photos, GREY_LEVELS, 4)
    images = np.concatenate([batch.checked_images() for batch in feed.batches()])
    assert np.abs(images - read_all("pillow", photos)).mean() < 0.5
    assert feed.decoder_failures == 2
    assert "Pillow decodes it instead" in notes[0]


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("fitted", [False, True])
def test_bytes_are_the_same_pixels_before_normalizing(feed, photos, fitted):
    preprocess = replace(GREY_LEVELS, mean=(10, 100, 200), channel_order="bgr", crop_fraction=1)
    dataset = (
        Dataset("test", "all", np.stack([photo(48, 48, seed) for seed in range(6)])) if fitted else photos
    )
    batches = open_feed(feed, dataset, preprocess, 4, input_type="uint8").batches()
    pictures = np.concatenate([batch.checked_images() for batch in batches])
    assert (pictures.dtype, pictures.shape) == (np.uint8, (len(dataset), 48, 48, 3))
    np.testing.assert_allclose(preprocess.normalize(pictures), read_all(feed, dataset, preprocess), atol=1e-3)


@needs_simd
@given(
    st.integers(1, 900), st.integers(1, 900), st.sampled_from(["crop", "squash"]), st.sampled_from([1, 0.95])
)
def test_the_simd_feed_takes_any_shape(width, height, resize, fraction):
    plain = Dataset("test", "all", np.full((1, height, width, 3), (9, 99, 199), np.uint8))
    images = read_all("simd", plain, replace(GREY_LEVELS, resize=resize, crop_fraction=fraction))
    assert (images == np.reshape((9, 99, 199), (3, 1, 1))).all()


def test_a_buffer_is_reused_only_once_it_is_released():
    buffers = BufferPool((4, 2), "uint8")
    view = buffers.take(3)[1:]
    address = view.ctypes.data - 2
    other = buffers.take(4)
    assert other.ctypes.data != address
    del view
    assert buffers.take(4).ctypes.data == address


@needs_dali
def test_dali_reads_several_batches_of_files_at_once_on_other_threads(photos, monkeypatch):
    all_reading = threading.Barrier(8, timeout=20)  # it breaks unless two batches are being read together
    real = dali.plain_content

    def read(path):
        assert threading.current_thread() is not threading.main_thread()
        all_reading.wait()
        return real(path)

    dataset = photos.take(np.arange(8))
    expected = read_all("dali", dataset)
    monkeypatch.setattr(dali, "plain_content", read)
    np.testing.assert_array_equal(read_all("dali", dataset), expected)


def test_a_dali_that_ignores_exif_is_refused(photos, monkeypatch):
    monkeypatch.setattr(environment, "version", lambda _: "2.1.1")
    with pytest.raises(Unavailable, match="EXIF"):
        open_feed("dali", photos, GREY_LEVELS, 4)
