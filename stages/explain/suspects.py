"""Tries the usual mistakes of preprocessing, to see whether undoing one fits the labels better."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline import events
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset, Indices
from pipeline.errors import PipeError
from pipeline.feeds.base import is_fitted
from pipeline.images.preprocessing import IMAGENET, INTERPOLATIONS, Floats, Preprocess, PreprocessChanges
from pipeline.measure.accuracy import log_softmax
from pipeline.measure.paired import ALPHA, PairedCounts
from pipeline.measure.rounds import student
from stages.explain.findings import Suspect
from stages.explain.steps import batches, logits_of

_VALUES = {
    "ImageNet's mean and std": (1, IMAGENET.mean, IMAGENET.std),
    "pixels of -1..1": (1, (0.5,) * 3, (0.5,) * 3),
    "no mean and std": (1, (0.0,) * 3, (1.0,) * 3),
    "pixels of 0..255": (255, (0.0,) * 3, (1.0,) * 3),
}
_CAFFE_MEAN = (103.939, 116.779, 123.68)
_FIRST_LOOK = 48  # images, after which what is plainly worse is dropped
_WORTHWHILE = 0.95  # of the loss: a smaller gain is more likely a quirk of these images than a mistake
_LEAST_GAIN = 0.005  # in top-1
_MOST_MISTAKES = 3
_SHARPNESSES = np.geomspace(1 / 64, 64, 49, dtype=np.float32)


class _Candidate(NamedTuple):
    preprocess: Preprocess
    name: str
    logits: Floats


def examine(bundle: Bundle, fp32: Path, images: Dataset, targets: Indices, baseline: Floats) -> list[Suspect]:
    """All that were tried, the likeliest first. Once one fits, the others are tried on top of it."""
    own, published = bundle.preprocess, _published(bundle)
    start = _Candidate(own, "", baseline)
    found: dict[Preprocess, Suspect] = {}
    for _ in range(_MOST_MISTAKES):
        options = {
            each: f"{start.name}, and " * bool(start.name) + name
            for name, each in _alternatives(start.preprocess, images)
        }
        options |= {published: "it is not the published one"} if published else {}
        options = {each: name for each, name in options.items() if each != own and each not in found}
        better = []
        for preprocess, name in events.track(options.items(), "Trying other preprocessing", len(options)):
            logits = logits_of(fp32, batches(preprocess, images, _FIRST_LOOK))
            if len(images) > _FIRST_LOOK and _gain(start.logits, logits, targets)[1] > -2:
                logits = logits_of(fp32, batches(preprocess, images))
            tried, is_published = _Candidate(preprocess, name, logits), preprocess == published
            fits = len(logits) == len(images) and _fits_better(
                start, tried, targets, len(options), is_published
            )
            top1 = float(np.mean(logits.argmax(axis=1) == targets[: len(logits)]))
            ratio, flags = _gain(baseline, logits, targets)[0], " ".join(_flags(own, preprocess))
            found[preprocess] = Suspect(name, flags, len(logits), top1, ratio, is_published, fits)
            better += [tried] if fits else []
        if not better:
            break
        # Of those that are about as good as the best, the one that asks least of chance.
        best = min(better, key=lambda each: found[each.preprocess].loss_ratio)
        start = min(
            (each for each in better if _pairs(best, each, targets).chance_of_such_a_loss() > ALPHA),
            key=lambda each: (
                each.preprocess != published,
                len(_flags(own, each.preprocess)),
                found[each.preprocess].loss_ratio,
            ),
        )
        if start.preprocess == published:
            break
    chosen = found.get(start.preprocess)
    return sorted(found.values(), key=lambda each: (each is not chosen, not each.likely, each.loss_ratio))


def _fits_better(
    start: _Candidate, tried: _Candidate, targets: Indices, tests: int, is_published: bool
) -> bool:
    """The loss shows a gain far sooner than top-1 does, but a gain in the loss alone is no mistake undone."""
    (ratio, score), undone = _gain(start.logits, tried.logits, targets), _pairs(tried, start, targets)
    if is_published:  # it needs no proof, only to be no worse
        return ratio <= 1 or score > -1
    is_clear = ratio < _WORTHWHILE and score > student(max(len(targets) - 1, 1), ALPHA / tests)
    if start.name:  # a second mistake is less likely than a first
        return is_clear and undone.chance_of_such_a_loss() <= ALPHA / tests
    return is_clear and -undone.difference >= _LEAST_GAIN


def _pairs(first: _Candidate, second: _Candidate, targets: Indices) -> PairedCounts:
    return PairedCounts.of(first.logits.argmax(axis=1) == targets, second.logits.argmax(axis=1) == targets)


def _flags(own: Preprocess, other: Preprocess) -> list[str]:
    return [flag for name, flag in other.flags().items() if flag != own.flags()[name]]


def _published(bundle: Bundle) -> Preprocess | None:
    """What the hub says, for weights that came from it as they are."""
    from pipeline.models.zoo import registry

    manifest = bundle.manifest
    if manifest.training or manifest.source != manifest.architecture.name:
        return None
    try:
        with events.silenced():
            _, preprocess = registry.describe(manifest.architecture.name, manifest.architecture.classes)
    except PipeError:
        return None
    return replace(preprocess, size=bundle.preprocess.size)


def _alternatives(start: Preprocess, images: Dataset) -> Iterator[tuple[str, Preprocess]]:
    other = "bgr" if start.channel_order == "rgb" else "rgb"
    yield "swapped channels", replace(start, channel_order=other)
    yield "swapped channels", PreprocessChanges(channel_order=other).apply(start)
    step = -1 if start.channel_order == "bgr" else 1
    for name, (pixel_range, mean, std) in _VALUES.items():
        yield f"it wants {name}", replace(start, pixel_range=pixel_range, mean=mean[::step], std=std[::step])
    if max(start.mean) <= 1:  # the same mean and std, on the other scale
        yield "the range of the pixels", replace(start, pixel_range=256 - start.pixel_range)
    caffe = replace(start, channel_order="bgr", pixel_range=255, mean=_CAFFE_MEAN, std=(1.0,) * 3)
    yield "it wants Caffe's BGR pixels", caffe
    framings = [("crop", 1.0)]
    if not is_fitted(images, start):
        framings += [("crop", 0.875), ("squash", 1.0), ("pad", 1.0)]
        for interpolation in INTERPOLATIONS:
            yield "the interpolation", replace(start, interpolation=interpolation)
    for resize, fraction in framings:
        yield "the resize", replace(start, resize=resize, crop_fraction=fraction)


def _gain(before: Floats, after: Floats, targets: Indices) -> tuple[float, float]:
    """The ratio of the losses on the images that `after` has, and the paired t statistic of the gain."""
    old, new = (_losses(each[: len(after)], targets[: len(after)]) for each in (before, after))
    error = float(np.std(old - new)) / math.sqrt(max(len(new) - 1, 1))
    return float(new.mean() / max(old.mean(), 1e-12)), float((old - new).mean()) / max(error, 1e-12)


def _losses(logits: Floats, targets: Indices) -> NDArray[np.float64]:
    """Each image's cross-entropy at the best temperature, so that merely being surer gains nothing."""
    safe = np.nan_to_num(logits, posinf=0, neginf=0)
    each = (-log_softmax(safe * sharpness)[np.arange(len(targets)), targets] for sharpness in _SHARPNESSES)
    return min(each, key=np.sum)
