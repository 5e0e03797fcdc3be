from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from timm.data import create_transform

from pipeline.errors import BadInput
from pipeline.feeds.pillow import fit
from pipeline.images.preprocessing import Preprocess, PreprocessChanges
from tests.helpers import photo

BASE = Preprocess((32, 32), mean=(0.1, 0.4, 0.8), std=(0.2, 0.25, 0.5))
sides = st.integers(20, 200)


@given(
    sides,
    sides,
    st.sampled_from([31, 32, 45]),
    st.sampled_from([0.875, 0.9, 0.95, 1.0]),
    st.sampled_from(["bilinear", "bicubic"]),
    st.sampled_from([("crop", "center"), ("squash", "squash")]),
)
def test_gives_the_pixels_of_timms_transform(width, height, size, fraction, interpolation, modes):
    ours = replace(
        BASE, size=(size, size), crop_fraction=fraction, interpolation=interpolation, resize=modes[0]
    )
    theirs = create_transform(
        size, interpolation=interpolation, mean=BASE.mean, std=BASE.std, crop_pct=fraction, crop_mode=modes[1]
    )
    picture = photo(width, height)
    np.testing.assert_allclose(ours.normalize(fit(picture, ours)[None])[0], theirs(picture), atol=1e-5)


def test_pad_keeps_the_whole_frame_between_bands_of_the_mean():
    picture = photo(32, 16)
    fitted = fit(picture, replace(BASE, resize="pad"))
    np.testing.assert_array_equal(fitted[8:24], picture)
    assert (fitted[:8] == (26, 102, 204)).all()
    assert (fitted[24:] == (26, 102, 204)).all()


def test_a_sliver_is_cropped_from_its_middle():
    column = np.zeros((60_000, 1, 3), np.uint8)
    column[29_000:31_000] = 200
    assert (fit(Image.fromarray(column), replace(BASE, size=(1024, 1024))) == 200).all()


def test_bgr_and_grey_levels():
    caffe = Preprocess((1, 1), mean=(1, 2, 3), std=(1, 1, 2), channel_order="bgr", pixel_range=255)
    assert caffe.normalize(np.array([[[[13, 22, 31]]]], np.uint8)).ravel().tolist() == [30, 20, 5]


def test_a_mean_that_is_not_given_keeps_its_meaning():
    changed = PreprocessChanges(pixel_range=255, channel_order="bgr").apply(BASE)
    pictures = np.asarray(photo(32, 32))[None]
    np.testing.assert_allclose(changed.normalize(pictures)[:, ::-1], BASE.normalize(pictures), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mean": (123, 116, 103)}, "--pixel-range 255"),
        ({"std": (0, 1, 1)}, "above zero"),
        ({"mean": (0.5, 0.5)}, "three numbers"),
        ({"std": (float("nan"), 1, 1)}, "three numbers"),
        ({"size": (0, 0)}, "--size"),
        ({"crop_fraction": 87.5}, "0.875"),
        ({"resize": "stretch"}, "crop, squash, pad"),
    ],
)
def test_refuses_invalid_values(change, message):
    with pytest.raises(BadInput, match=message):
        PreprocessChanges(**change).apply(BASE)


def test_a_printed_crop_fraction_gives_the_same_frame():
    preprocess = Preprocess((224, 224), (0,) * 3, (1,) * 3, crop_fraction=Preprocess.fraction_for(224, 236))
    assert int(224 / float(preprocess.flags()["crop_fraction"].split()[1])) == 236
