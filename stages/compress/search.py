"""The order in which cheap models are tried, and the best of them so far."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline import events
from pipeline.compress.selection import Choice, Validation
from pipeline.errors import PipeError, attempt
from stages.common.options import BuildOptions
from stages.compress import distillation, trial
from stages.compress.baseline import Baseline
from stages.compress.cheap_models import CheapModel, Family
from stages.compress.clock import Clock
from stages.compress.fitting import Fitter
from stages.compress.images import CompressionImages
from stages.compress.options import CASCADE, DISTILL, CompressOptions
from stages.compress.smaller_inputs import SmallerInputs
from stages.compress.students import STUDENT, Students, default_students
from stages.compress.trial import Trial

MIN_SPEEDUP = 1.1
"""Less is within the noise of a short timing."""
_WORTHWHILE_SPEEDUP = 1.25
_SHARE_FOR_EACH_HEAD = 0.05  # of the time limit
_SHARE_FOR_EACH_RECIPE = 0.03
_SHARE_FOR_DISTILLATION = 0.5


class Offer(NamedTuple):
    """A trial's model, alone or in a cascade."""

    trial: Trial
    choice: Choice

    @property
    def speedup(self) -> float:
        return self.trial.speedup_as(self.choice)

    @property
    def method(self) -> str:
        return self.trial.method if self.choice.min_margin is None else f"{self.trial.method}+{CASCADE}"

    @property
    def description(self) -> str:
        if self.choice.min_margin is None:
            return self.trial.description
        return f"{self.trial.description}, passing on {self.choice.passed_on:.0%}"


class _Rung(NamedTuple):
    family: Family
    number: int
    """The index of its size."""


class Search:
    def __init__(
        self,
        baseline: Baseline,
        images: CompressionImages,
        validation: Validation,
        options: CompressOptions,
        clock: Clock,
        scratch: Path,
    ) -> None:
        self.offers: list[Offer] = []
        self.ran_out_of_time = False
        self.validation = validation
        self.validation_set = images.validation.take(np.arange(len(validation.reference)))
        self._baseline = baseline
        self._budget = baseline.context.options.keep_accuracy
        self._options = options
        self._clock = clock
        self._scratch = scratch
        self._fitter = Fitter(baseline, images.fitting, _SHARE_FOR_EACH_HEAD * clock.limit)
        self._trials: list[Trial] = []
        self._rungs: dict[_Rung, Trial | None] = {}
        self._students: dict[_Rung, CheapModel] = {}
        self._seconds_for_trial = 0.0
        self._seconds_for_rung = 0.0

    @property
    def best(self) -> Offer | None:
        usable = [
            offer for offer in self.offers if offer.choice.is_within_budget and offer.speedup >= MIN_SPEEDUP
        ]
        return max(usable, key=lambda offer: offer.speedup, default=None)

    def images_needed(self) -> int | None:
        """Return the fewest validation images with which some model would be clearly faster, and safe."""
        counts = []
        for tried in self._trials:
            most_passed_on = 1 / _WORTHWHILE_SPEEDUP - 1 / tried.speedup
            if most_passed_on > 0:
                share = most_passed_on if CASCADE in self._options.methods else 0.0
                counts.append(tried.selector.images_to_confirm(share, self._budget, len(self._trials)))
        return min(filter(None, counts), default=None)

    def run(self, after_each: Callable[[], None], checkpoints: Path) -> None:
        """Try each family at one size, and then the sizes next to the best. Distillation gets the rest."""
        for family in self._families():
            if family.sizes:
                self._try_rung(_Rung(family, family.first))
                after_each()
        while (rung := self._next_rung()) and self._has_time(self._seconds_to_reserve()):
            self._try_rung(rung)
            after_each()
        self._distill(checkpoints)

    def _families(self) -> Iterator[Family]:
        """Load each only if there is time to try it. A student that the user named comes first."""
        bundle = self._baseline.context.bundle
        sample = self._fitter.images or self.validation_set
        loaders: dict[str, Callable[[], Family]] = {}
        if self._options.student:
            yield Students(bundle, self._options.student, sample)
        if self._options.tries_smaller_input:
            loaders["smaller inputs"] = partial(SmallerInputs, bundle, sample, len(self._fitter.images))
        if self._options.tries_student and not self._options.student:
            for source in default_students(bundle, can_fit_head=bool(self._fitter.images)):
                loaders[f"the student {source}"] = partial(Students, bundle, source, sample)
        for name, load in loaders.items():
            if self._trials and not self._has_time():
                return
            try:
                family = load()
            except PipeError as error:
                events.note(f"Left out {name}. {error}")
            else:
                yield family

    def _has_time(self, reserve: float = 0.0) -> bool:
        has_time = self._clock.seconds_left > self._seconds_for_rung + reserve
        self.ran_out_of_time |= not has_time
        return has_time

    def _try_rung(self, rung: _Rung) -> None:
        started = time.monotonic()
        self._rungs[rung] = None
        family = rung.family
        try:
            model = family.at(family.sizes[rung.number])
        except PipeError as error:
            if isinstance(family, Students) and self._options.student:
                raise
            events.note(
                f"Left out {'the student' if isinstance(family, Students) else 'a smaller input'}. {error}"
            )
            return
        if isinstance(family, Students) and family.is_untrained:
            self._students[rung] = model
            return

        def fitted() -> CheapModel:
            self._fitter.fit_head(model)
            if model.method == STUDENT:
                self._students[rung] = model
            return model

        self._rungs[rung] = self._try(model.description, fitted)
        self._seconds_for_rung = time.monotonic() - started

    def _try(self, description: str, prepare: Callable[[], CheapModel]) -> Trial | None:
        self._clock.begin(f"Trying {description}")
        with attempt() as outcome:
            model = prepare()
            self._clock.begin(f"Exporting and timing {model.description}")
            started = time.monotonic()
            build = BuildOptions(
                keep_accuracy=self._budget, search_time=_SHARE_FOR_EACH_RECIPE * self._clock.limit
            )
            folder = self._scratch / f"trial-{time.monotonic_ns()}"
            tried = trial.run(model, self._baseline, self.validation_set, self.validation, folder, build)
            self._seconds_for_trial = time.monotonic() - started
        if outcome.error:
            events.note(f"Left out {description}. {outcome.error}")
            return None
        self._trials.append(tried)
        # Each further try widens the margin of all.
        self.offers = [offer for earlier in self._trials for offer in self._offers_of(earlier)]
        events.note(self._describe(tried))
        return tried

    def _offers_of(self, tried: Trial) -> list[Offer]:
        methods = self._options.methods
        alone = tried.selector.alone(self._budget, len(self._trials))
        if CASCADE not in methods:
            return [Offer(tried, alone)]
        may_be_alone = set(methods) != {CASCADE}
        if alone.is_within_budget and may_be_alone:
            return [Offer(tried, alone)]
        cascade = tried.selector.cascade(self._budget, len(self._trials))
        choices = [cascade] if alone.is_within_budget and cascade else [alone, cascade]
        return [Offer(tried, choice) for choice in choices if choice]

    def _safe_offer_of(self, tried: Trial | None) -> Offer | None:
        return next(
            (offer for offer in self.offers if offer.trial is tried and offer.choice.is_within_budget), None
        )

    def _speedup_of(self, rung: _Rung) -> float:
        offer = self._safe_offer_of(self._rungs[rung])
        return offer.speedup if offer else 0.0

    def _describe(self, tried: Trial) -> str:
        offer = self._safe_offer_of(tried)
        if offer is None:
            return f"Not within the budget: {tried.description}."
        return f"Within the budget, at {offer.speedup:.2f}x the original's speed: {offer.description}."

    def _next_rung(self) -> _Rung | None:
        """Step from the best size: down if the cheap model takes most of the time, and otherwise up."""
        tried = [rung for rung, result in self._rungs.items() if result]
        if not tried:
            return None
        best = max(tried, key=lambda rung: (self._speedup_of(rung), rung.number))
        offer = self._safe_offer_of(self._rungs[best])
        if offer is None:
            steps: tuple[int, ...] = (1,)
        else:
            steps = (-1, 1) if 1 / offer.trial.speedup > offer.choice.passed_on else (1, -1)
        neighbours = [_Rung(best.family, best.number + step) for step in steps]
        return next(
            (
                rung
                for rung in neighbours
                if 0 <= rung.number < len(best.family.sizes) and rung not in self._rungs
            ),
            None,
        )

    def _seconds_to_reserve(self) -> float:
        """Keep time for distillation, and the more the nearer a student is to the best without it."""
        if DISTILL not in self._options.methods or not self._students:
            return 0.0
        best = self.best
        nearness = max(map(self._speedup_of, self._students)) / best.speedup if best else 1.0
        return _SHARE_FOR_DISTILLATION * self._clock.limit * min(nearness, 1) ** 2

    def _distill(self, checkpoints: Path) -> None:
        if DISTILL not in self._options.methods or not self._students:
            return
        contenders = [rung for rung in self._students if self._is_fast_enough_alone(rung)]
        if not contenders:
            events.note("Left out distillation, since no student is fast enough to win even alone.")
            return
        rung = max(contenders, key=self._promise)
        student = self._students[rung]
        seconds = 0.9 * self._clock.seconds_left - self._seconds_for_trial
        is_untrained = isinstance(rung.family, Students) and rung.family.is_untrained
        train = partial(
            distillation.distill,
            student,
            self._baseline,
            self._fitter,
            seconds,
            checkpoints,
            is_untrained=is_untrained,
        )
        self._try(f"the distillation of {student.description}", train)

    def _is_fast_enough_alone(self, rung: _Rung) -> bool:
        tried = self._rungs[rung]
        best = self.best
        return tried is None or tried.speedup >= (best.speedup if best else MIN_SPEEDUP)

    def _promise(self, rung: _Rung) -> tuple[float, float]:
        """Rank students by their safe speed-up, and those with none by the accuracy that they keep."""
        tried = self._rungs[rung]
        kept = tried.selector.alone(self._budget, len(self._trials)).kept if tried else 0.0
        return self._speedup_of(rung), kept
