"""What is learnt of a foreign model by running it: what its input and output mean, and if a copy is true."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import events
from pipeline.errors import BadInput
from pipeline.images.preprocessing import IMAGENET, Floats, Preprocess, PreprocessChanges
from pipeline.measure.accuracy import log_softmax

LUMA = np.array([0.299, 0.587, 0.114], np.float32).reshape(1, 3, 1, 1)
"""The weights with which Pillow makes a picture grey."""
SMALLEST_PROBABILITY = 1e-37
_IMAGENET = {"mean": IMAGENET.mean, "std": IMAGENET.std}
_SMALL_SIDE = 64
_IMAGES = 5


def preprocess_for(
    changes: PreprocessChanges,
    fixed: tuple[int | None, ...],
    *,
    channels: int,
    is_plain: bool = False,
    takes_bytes: bool = False,
) -> Preprocess:
    """The flags, over what is usual. `is_plain` is for Keras's layout, whose models mostly take 0..1."""
    height, width = (own or asked for own, asked in zip(fixed, changes.size or (224, 224), strict=True))
    if changes.size not in (None, (height, width)):
        raise BadInput(f"The model takes only {height}x{width} pixels. Leave out --size.")
    usual: dict[str, Any] = (
        {"mean": (0.0,) * 3, "std": (1.0,) * 3} if is_plain or takes_bytes or channels == 1 else _IMAGENET
    )
    fraction = 1.0 if max(height, width) <= _SMALL_SIDE or usual is not _IMAGENET else IMAGENET.crop_fraction
    pixel_range = 255 if takes_bytes else 1 if usual is _IMAGENET else changes.pixel_range or 1
    found = changes.apply(
        Preprocess((height, width), **usual, crop_fraction=fraction, pixel_range=pixel_range)
    )
    if channels == 1 and (len({*found.mean}) > 1 or len({*found.std}) > 1 or found.channel_order != "rgb"):
        raise BadInput(
            "The model takes one grey channel. Give --mean and --std one number each, and no --channel-order."
        )
    if takes_bytes and (found.pixel_range, {*found.mean}, {*found.std}) != (255, {0}, {1}):
        raise BadInput(
            "The model takes bytes, and normalises them itself. Leave out --mean, --std and --pixel-range."
        )
    return found


def images_for(preprocess: Preprocess) -> Floats:
    """Seeded patches of colour with some grain, as the model takes them."""
    random, (height, width) = np.random.default_rng(0), preprocess.size
    patches = random.integers(0, 224, (_IMAGES, 4, 4, 3))[:, np.arange(height) * 4 // height][
        :, :, np.arange(width) * 4 // width
    ]
    return preprocess.normalize((patches + random.integers(0, 32, patches.shape)).astype(np.uint8))


def in_fixed_batches(
    run: Callable[[NDArray[Any]], NDArray[Any]], images: NDArray[Any], size: int | None
) -> NDArray[Any]:
    if not size:
        return run(images)
    parts = (
        np.resize(images[at : at + size], (size, *images.shape[1:])) for at in range(0, len(images), size)
    )
    return np.concatenate([np.atleast_2d(run(part)) for part in parts])[: len(images)]


def is_scores(output: NDArray[Any], images: int = _IMAGES) -> bool:
    """One row of floats for each image."""
    is_row = output.ndim >= 2 and sum(side > 1 for side in output.shape[1:]) <= 1
    return output.dtype.kind == "f" and is_row and len(output) == images


def are_probabilities(scores: NDArray[Any]) -> bool:
    return scores.shape[1] > 1 and bool((scores >= 0).all() and np.allclose(scores.sum(axis=1), 1, atol=5e-3))


def require_classes(scores: NDArray[Any], *, ends_in_sigmoid: bool) -> None:
    if not np.isfinite(scores).all():
        raise BadInput("The model's outputs are not finite. Check its weights, and --mean and --std.")
    if scores.shape[1] == 1 and not ends_in_sigmoid:
        raise BadInput(
            "The model gives one number for each image, so it is no classifier, unless that is a logit. "
            "If it is, end the model in a sigmoid."
        )
    if ends_in_sigmoid and scores.shape[1] > 1:
        events.warn(
            "The model ends in a sigmoid for each class. pipe gives one label, by a softmax in its place."
        )


def gives_the_same(
    logits: NDArray[Any], scores: NDArray[Any], *, ends_in_sigmoid: bool, step: float = 0
) -> bool:
    """Whether a copy's logits mean what the original's scores do, which may be probabilities in `step`s."""
    if logits.shape != (len(scores), max(scores.shape[1], 2)) or not np.isfinite(logits).all():
        return False
    if ends_in_sigmoid:
        found = (1 + np.tanh(logits[:, -scores.shape[1] :] / 2)) / 2
    else:
        found = np.exp(log_softmax(logits)) if step or are_probabilities(scores) else logits
    if step:  # a quantiser also clips
        found = found.clip(max=scores.max())
    is_coarse = scores.dtype == np.float16
    allowed = (2e-2 if is_coarse else 1e-3) * np.abs(scores).max() + 1e-6 + step
    return bool(np.abs(found - scores).max() <= allowed)
