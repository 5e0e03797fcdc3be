"""`pipe predict`: the top labels of image files. On ONNX Runtime it never imports torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pipeline import events, workspace
from pipeline.bundle import Bundle
from pipeline.data import DIGITS
from pipeline.data.dataset import WHOLE, Dataset
from pipeline.engines import ENGINES, Setting, objection
from pipeline.errors import BadInput
from pipeline.feeds import open_feed
from pipeline.images import find_images
from pipeline.measure.accuracy import log_softmax, require_finite
from pipeline.preprocess import Floats
from stages.build import artifact_for
from stages.export import Exporter
from stages.job import Job
from stages.load import LoadOptions, load

DEFAULT_MODEL = "timm/resnet50.a1_in1k"


@dataclass(frozen=True)
class Guess:
    index: int
    label: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    image: str
    top: list[Guess]
    error: str | None = None


def list_images(paths: Sequence[Path]) -> list[str]:
    """The files named, and the images in the folders named. Among others, a missing file fails alone."""
    if not any(path.exists() for path in paths):
        raise BadInput(f"{paths[0]} does not exist. Name image files, or folders of them.")
    images = []
    for path in paths:
        if not (found := find_images(path) if path.is_dir() else [str(path)]):
            raise BadInput(f"There are no images in {path}. Name image files, or folders of them.")
        images += found
    return images


def choose_bundle(path: Path | None) -> Bundle:
    if path is not None:
        return workspace.open_bundle(path)
    if bundle := workspace.newest_bundle(lambda bundle: bundle.manifest.data != DIGITS):
        return bundle
    events.note(f"There is no bundle for photos here, so using {DEFAULT_MODEL}. To choose, add --bundle.")
    return load(DEFAULT_MODEL, LoadOptions())


def predict(job: Job, images: list[str], setting: Setting, top: int = 5) -> Iterator[Prediction]:
    """One prediction for each image, in order, as each batch is done."""
    if reason := objection(setting):
        raise BadInput(reason)
    if ENGINES[setting.engine].reads != "plan":  # a plan for so few images would have to be built anew
        setting = replace(setting, batch_size=min(setting.batch_size, len(images)))
    bundle, options = job.bundle, job.inputs.options
    # Pillow unless told otherwise: it starts at once, and gives the pixels that the model's authors used.
    (feed_name,) = options.feeds or ("pillow",)
    dataset = Dataset("images", WHOLE, images)
    feed = open_feed(
        feed_name, dataset, bundle.preprocess, setting.batch_size, setting.device, options.workers
    )
    engine = ENGINES[setting.engine](setting, bundle, artifact_for(Exporter(job), setting).path)
    for batch in feed.batches():
        for index, logits in zip(batch.indices, engine.infer(batch.images), strict=True):
            error = batch.unreadable.get(index)
            yield Prediction(images[index], [] if error else _best(bundle, logits, top), error)


def _best(bundle: Bundle, logits: Floats, count: int) -> list[Guess]:
    require_finite(logits)
    probabilities = np.exp(log_softmax(logits[None])[0])
    ranked = np.argsort(-probabilities, kind="stable")[:count].tolist()
    return [Guess(index, bundle.label(index), float(probabilities[index])) for index in ranked]
