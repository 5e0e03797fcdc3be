"""Looks for an int8 recipe that keeps the budget: the best guess, then its variations, then float layers."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import onnx

from pipeline import events
from pipeline.images.preprocessing import Floats
from pipeline.int8.graph import Layer
from pipeline.int8.quantizer import Quantizer
from pipeline.int8.recipe import EQUALISATIONS, RANGES, ROUNDINGS, Int8Recipe
from pipeline.measure.budget import AccuracyEstimate, AccuracyEstimator

_MOST_IN_FLOAT = 0.5  # of the multiply-adds: past this, a file is int8 in name only
_VARIATIONS = {
    "equalise": EQUALISATIONS,
    "ranges": RANGES,
    "rounding": ROUNDINGS,
    "correct_bias": (True, False),
}
_PROBE_IMAGES = (4, 64)

Run = Callable[[onnx.ModelProto, int | None], Floats]
"""A model's logits for the first so many judging images, or for all."""


@dataclass(frozen=True)
class Trial:
    recipe: Int8Recipe
    judgement: AccuracyEstimate


class Search:
    def __init__(
        self, quantizer: Quantizer, target: str, run: Run, judge: AccuracyEstimator, budget: float
    ) -> None:
        self._quantizer, self._target, self._run = quantizer, target, run
        self._judge, self._budget = judge, budget
        self.trials: list[Trial] = []
        self.ran_out_of_time = False

    def find(self, first: Int8Recipe, seconds: float) -> Trial:
        """A recipe that meets the budget, or else the closest. `first` is tried however long it takes."""
        best = self._try(first)
        self._started, self._seconds = time.monotonic(), seconds
        if self._meets(best) or not seconds:
            return best
        events.note(
            f"The first int8 recipe for {self._target} keeps about {best.judgement.kept:.1%} of the top-1, "
            f"short of {self._budget:.1%}. Searching for up to {seconds:g} s."
        )
        for field, values in _VARIATIONS.items():
            for value in (value for value in values if value != getattr(first, field)):
                if not self._meets(best) and self._has_time(0.4):
                    best = _closest([best, self._try(replace(best.recipe, **{field: value}))])  # type: ignore[arg-type]
        return best if self._meets(best) else self._with_float_layers(best)

    def _with_float_layers(self, start: Trial) -> Trial:
        """Doubles the number of the most sensitive layers that stay in float, then halves the gap."""
        names = list(self._affordable(start.recipe, self._by_sensitivity(start.recipe)))
        too_few, enough, found = 0, len(names) + 1, None
        while enough - too_few > 1 and self._has_time():
            count = (too_few + enough) // 2 if found else min(max(2 * too_few, 1), len(names))
            trial = self._try(replace(start.recipe, keep_float=(*start.recipe.keep_float, *names[:count])))
            too_few, enough, found = (too_few, count, trial) if self._meets(trial) else (count, enough, found)
        return found or _closest(self.trials)

    def _by_sensitivity(self, recipe: Int8Recipe) -> list[Layer]:
        """By how far each moves the outputs when it alone is int8."""
        in_float = self._quantizer.named(recipe.keep_float)
        layers = [layer for layer in self._quantizer.graph.layers if layer not in in_float]
        fitting = int(0.2 * self._seconds / max(len(layers), 1) / self._seconds_per_image)
        count = min(max(fitting, _PROBE_IMAGES[0]), _PROBE_IMAGES[1])
        harm = {}
        for layer in events.track(layers, "Finding the sensitive layers", len(layers)):
            if self._has_time(0.8):
                model = self._quantizer.quantize(recipe, self._target, only=layer)
                harm[layer] = self._judge.divergence(self._run(model, count))
        return sorted(harm, key=harm.__getitem__, reverse=True)

    def _affordable(self, recipe: Int8Recipe, layers: list[Layer]) -> Iterator[str]:
        for layer in layers:
            longer = replace(recipe, keep_float=(*recipe.keep_float, layer.name))
            if self._quantizer.share_in_float(longer) <= _MOST_IN_FLOAT:
                recipe = longer
                yield layer.name

    def _try(self, recipe: Int8Recipe) -> Trial:
        if self.trials:
            events.begin(f"Trying int8 recipe {len(self.trials) + 1}: {recipe}")
        model, started = self._quantizer.quantize(recipe, self._target), time.monotonic()
        self.trials.append(trial := Trial(recipe, self._judge(self._run(model, None))))
        self._seconds_per_image = max(time.monotonic() - started, 1e-3) / trial.judgement.images
        return trial

    def _meets(self, trial: Trial) -> bool:
        return trial.judgement.status(self._budget) == "met"

    def _has_time(self, share: float = 1) -> bool:
        """Each kind of step ends at its share of the limit, so that the next kinds get a turn."""
        has_time = time.monotonic() - self._started < share * self._seconds
        self.ran_out_of_time |= not has_time
        return has_time


def _closest(trials: list[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.judgement.divergence)
