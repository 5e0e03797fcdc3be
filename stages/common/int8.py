"""Makes a bundle's int8 graphs within the accuracy budget, and words it when that cannot be done."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline import events
from pipeline.bundle.store import Bundle
from pipeline.bundle.targets import targets_for
from pipeline.errors import BadInput
from pipeline.feeds.base import Feed
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import Floats
from pipeline.int8.recipe import Int8Recipe
from pipeline.measure.budget import DEFAULT_BUDGET, AccuracyEstimator
from pipeline.onnx_io.contract import FORMS, INPUT, OnnxVariant
from pipeline.onnx_io.ort_session import open_session
from stages.common.calibration import Calibration
from stages.common.options import BuildOptions

if TYPE_CHECKING:
    import onnx

    from pipeline.int8.quantizer import Quantizer

DEFAULT_SEARCH_SECONDS = 300.0
_JUDGING_BATCH = 8
_FEWEST_JUDGES = 100


@dataclass(frozen=True)
class Request:
    """What was asked of int8. With `replay`, the first recipe is the only one."""

    keep_accuracy: float = DEFAULT_BUDGET
    first: Int8Recipe = Int8Recipe()  # noqa: RUF009 (it is frozen)
    replay: bool = False
    search_time: float = DEFAULT_SEARCH_SECONDS

    @classmethod
    def stored_in(cls, bundle: Bundle, form: OnnxVariant | None = None) -> "Request":
        """What the bundle's int8 files were made for, so that later commands keep to it."""
        for each in (form, *FORMS):
            record = bundle.manifest.files.get(each.file) if each else None
            if record and (stored := record.made_from.settings.get("int8")):
                return cls(**stored | {"first": Int8Recipe.from_json(stored["first"])})
        return cls()

    def changed_by(self, make: BuildOptions) -> "Request":
        first = make.recipe or self.first
        if make.keep_float is not None:
            first = replace(
                first, keep_float=(*(make.recipe.keep_float if make.recipe else ()), *make.keep_float)
            )
        return Request(
            self.keep_accuracy if make.keep_accuracy is None else make.keep_accuracy,
            first,
            make.recipe is not None or (self.replay and make.search_time is None),
            self.search_time if make.search_time is None else make.search_time,
        )

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"first": self.first.to_json()}


class Int8Maker:
    """Both targets share one pass over the calibration images, and one of fp32 over the judging ones."""

    def __init__(self, bundle: Bundle, calibration: Calibration, fp32: Callable[[], Path]) -> None:
        self._bundle, self._calibration, self._fp32 = bundle, calibration, fp32

    def make(self, target: str, request: Request) -> tuple["onnx.ModelProto", dict[str, Any]]:
        """The graph, and the record of how it was found."""
        from pipeline.int8.search import Search

        def run(model: "onnx.ModelProto", count: int | None) -> Floats:
            return self._logits(open_session(model.SerializeToString(), simulate_int8=target != "cpu"), count)

        self._quantizer.named(request.first.keep_float)  # a slip is answered before the long work
        search = Search(self._quantizer, target, run, self.judge, request.keep_accuracy)
        found = search.find(request.first, 0 if request.replay else request.search_time)
        return self._quantizer.quantize(found.recipe, target), {
            "recipe": found.recipe.to_json(),
            "judgement": found.judgement.to_json(request.keep_accuracy),
            "share_in_float": self._quantizer.share_in_float(found.recipe),
            "recipes_tried": len(search.trials),
            "searched": "no" if len(search.trials) == 1 else "partly" if search.ran_out_of_time else "fully",
        }

    @cached_property
    def judge(self) -> AccuracyEstimator:
        images = self._calibration.judges
        if len(images) < _FEWEST_JUDGES:
            events.warn(
                f"Only {len(images)} image(s) judge the accuracy budget, too few to show a loss of 1%. "
                "Name a few hundred with --calibration."
            )
        try:
            with events.silenced():
                targets = targets_for(self._bundle, images)
        except BadInput:  # --calibration may have any folders
            targets = None
        events.begin("Running fp32 on the judging images", minor=True)
        return AccuracyEstimator(self._logits(open_session(self._fp32())), targets)

    @cached_property
    def _quantizer(self) -> "Quantizer":
        import onnx

        from pipeline.int8.observe import BATCH
        from pipeline.int8.quantizer import Quantizer

        def batches() -> Iterator[Floats]:
            feed = open_feed("pillow", self._calibration.images, self._bundle.preprocess, BATCH)
            for batch in events.track(feed.batches(), "Calibrating int8", len(feed)):
                yield np.asarray(batch.whole())

        return Quantizer(onnx.load(self._fp32()), batches)

    @cached_property
    def _judging_feed(self) -> Feed:
        return open_feed("memory", self._calibration.judges, self._bundle.preprocess, _JUDGING_BATCH)

    def _logits(self, session: Any, count: int | None = None) -> Floats:
        batches = self._judging_feed.batches(np.arange(len(self._judging_feed.dataset))[:count])
        return np.concatenate([session.run(None, {INPUT: batch.whole()})[0] for batch in batches])


def standing(details: dict[str, Any]) -> str:
    """Of any file, by its record's details. Only int8 is held to the budget here."""
    return str(details["int8"]["judgement"]["standing"]) if "int8" in details else "met"


def shortfall(name: str, details: dict[str, Any]) -> str:
    found, judgement = details["int8"], details["int8"]["judgement"]
    verb = "misses" if standing(details) == "missed" else "may miss"
    closest = f"It is the closest of {found['recipes_tried']} recipes."
    first_step = {
        "no": "Let it search, with a --search-time above 0 and no --recipe",
        "partly": f"{closest} Raise --search-time",
        "fully": f"{closest} Give --calibration more or other images",
    }[found["searched"]]
    return (
        f"{name} {verb} the accuracy budget of {judgement['keep_accuracy']:.1%}: on {judgement['images']:,} "
        f"judging images it keeps about {judgement['kept']:.1%} of fp32's top-1, and at most "
        f"{min(judgement['kept_at_most'], 1):.1%}. {first_step}, lower --keep-accuracy, or use fp16 or fp32."
    )
