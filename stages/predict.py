"""`pipe predict`: the top labels of image files. On ONNX Runtime it never imports torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from pipeline import events, files
from pipeline.bundle import workspace
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import ALL_SPLIT, Dataset
from pipeline.data.sources import DIGITS
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES, unsupported_reason
from pipeline.engines.streams import Streams
from pipeline.errors import BadInput
from pipeline.feeds.registry import FEEDS
from pipeline.images.preprocessing import Floats
from pipeline.images.reading import has_images, on_its_own, walk_images
from pipeline.measure.accuracy import log_softmax, require_finite
from pipeline.results import result_files, tuning
from pipeline.results.records import Row
from pipeline.results.tuning import THROUGHPUT, Tuning
from stages import tune
from stages.common.artifacts import artifact_for
from stages.common.exporter import Exporter
from stages.common.options import RunOptions, TuneOptions
from stages.load import LoadOptions, load

DEFAULT_MODEL = "timm/resnet50.a1_in1k"
_LISTED_AT_ONCE = 8192
_FEW = 8


@dataclass(frozen=True)
class Guess:
    index: int
    label: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    image: str
    top: list[Guess]
    """The likeliest first."""
    error: str | None = None

    @property
    def label(self) -> str:
        return self.top[0].label

    @property
    def probability(self) -> float:
        return self.top[0].probability


@dataclass(frozen=True)
class PredictConfig:
    """How the images are run."""

    config: RunConfig
    feed: str
    tuned: bool = False


class Listing:
    """The files named, and the images in the folders named, found as they are needed."""

    def __init__(self, paths: Sequence[Path]) -> None:
        paths = files.matching(paths)
        if not any(path.exists() for path in paths):  # among others, a missing file fails alone
            raise BadInput(f"{paths[0]} does not exist. Name image files, or folders of them.")
        for path in paths:
            if path.is_dir() and not has_images(path):
                raise BadInput(f"There are no images in {path}. Name image files, or folders of them.")
        self._rest = (
            name for path in paths for name in (walk_images(path) if path.is_dir() else [str(path)])
        )
        self._first = list(islice(self._rest, _LISTED_AT_ONCE))
        self.at_least = len(self._first)
        self.count = self.at_least if self.at_least < _LISTED_AT_ONCE else None

    def parts(self) -> Iterator[list[str]]:
        yield self._first
        while part := list(islice(self._rest, _LISTED_AT_ONCE)):
            yield part


def choose_bundle(path: Path | None) -> Bundle:
    if path is not None:
        return workspace.open_bundle(path)
    if bundle := workspace.newest_bundle(lambda bundle: bundle.manifest.data != DIGITS):
        return workspace.writable(bundle)
    events.note(f"There is no bundle for photos here, so using {DEFAULT_MODEL}. To choose, add --bundle.")
    return load(DEFAULT_MODEL, LoadOptions())


def choose_way(exporter: Exporter, named: RunConfig | None, images: Listing) -> PredictConfig:
    """What was named; or else the tuning, if there is enough work to pay for its start-up."""
    feeds = exporter.job.inputs.options.feeds
    if named is None and not feeds:

        def pays(found: Tuning) -> bool:
            return images.count is None or images.count >= found.startup_s * found.fed_images_per_s

        if found := next(usable_tunings(exporter, suits=pays), None):
            events.note(f"Using the tuned setting, {found.config}. For fp32, add --precision fp32.")
            return PredictConfig(found.config, found.feed, tuned=True)
    config = named or RunOptions().config()
    if reason := unsupported_reason(config):
        raise BadInput(reason)
    if ENGINES[config.engine].reads != "plan":  # a plan for so few images would have to be built anew
        config = replace(
            config, batch_size=min(config.batch_size, images.at_least), brief=images.at_least <= _FEW
        )
    # Pillow unless told otherwise: it starts at once, and gives the pixels that the model's authors used.
    return PredictConfig(config, feeds[0] if feeds else "pillow")


def usable_tunings(
    exporter: Exporter, objective: str | None = None, suits: Callable[[Tuning], bool] = lambda _: True
) -> Iterator[Tuning]:
    """That for throughput first."""
    asked = TuneOptions(objective).objective
    for found in sorted(tuning.stored(exporter.bundle), key=lambda each: each.objective != THROUGHPUT):
        is_wanted = asked in (None, found.objective) and suits(found)
        if is_wanted and not _was_lost(exporter.bundle, found) and tune.holds(exporter, found):
            yield found


def _was_lost(bundle: Bundle, found: Tuning) -> bool:
    """The scored images have the last word over the judging ones."""
    name = Row.of(found.config, found.feed).id
    rows = (each.result.row(name) for each in result_files.all_in(bundle))
    row = next((row for row in rows if row and row.verdict and result_files.is_current(bundle, row)), None)
    if row and row.verdict == "lost":
        events.warn(
            f"The tuned setting is not used, as it lost accuracy when it was scored. {row.verdict_reason}"
        )
        return True
    return False


def predict(exporter: Exporter, images: Listing, way: PredictConfig, top: int = 5) -> Iterator[Prediction]:
    """One prediction for each image, in order, as each batch is done."""
    bundle, config, workers = exporter.bundle, way.config, exporter.job.inputs.options.workers
    FEEDS[way.feed].require()
    streams = Streams(config, bundle, artifact_for(exporter, config).path)
    for part in images.parts():
        feed = streams.feed(way.feed, Dataset("images", ALL_SPLIT, part), workers)
        for batch, outputs in streams.infer(feed.batches()):
            for index, logits in zip(batch.indices, outputs, strict=True):
                error = batch.unreadable.get(index)
                yield Prediction(
                    part[index], [] if error else guesses(bundle, logits, top), error and on_its_own(error)
                )


def guesses(bundle: Bundle, logits: Floats, count: int) -> list[Guess]:
    require_finite(logits)
    probabilities = np.exp(log_softmax(logits[None])[0])
    ranked = np.argsort(-probabilities, kind="stable")[:count].tolist()
    return [Guess(index, bundle.label(index), float(probabilities[index])) for index in ranked]
