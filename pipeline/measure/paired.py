"""Two classifiers on the same images. Only those that one gets right and the other wrong tell them apart."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pipeline.data.dataset import Indices

ALPHA = 0.05
MOST_IMAGES = 10**6
"""Past this, no number of images is promised to decide."""

Verdict = Literal["kept", "lost", "undecided"]
CorrectMask = NDArray[np.bool_]


@dataclass(frozen=True)
class PairedCounts:
    images: int
    both: int
    """Right in both."""
    lost: int
    """Right in the reference alone."""
    gained: int

    @classmethod
    def of(cls, reference: CorrectMask, other: CorrectMask) -> "PairedCounts":
        counts = (reference & other, reference & ~other, ~reference & other)
        return cls(len(reference), *(int(each.sum()) for each in counts))

    @property
    def difference(self) -> float:
        return (self.gained - self.lost) / self.images

    def interval(self) -> tuple[float, float]:
        """Tango's (1998) 95% score interval of the difference. It has width even with no disagreement."""
        limit = NormalDist().inv_cdf(1 - ALPHA / 2)

        def edge(outside: float) -> float:
            inside = self.difference
            for _ in range(50):
                middle = (inside + outside) / 2
                inside, outside = (middle, outside) if self._distance(middle) <= limit else (inside, middle)
            return inside

        return edge(-1), edge(1)

    def mcnemar(self) -> float:
        """The exact two-sided p-value of there being no difference."""
        return min(1.0, 2 * _at_most(min(self.lost, self.gained), self.lost + self.gained, 0.5))

    def chance_of_such_a_loss(self) -> float:
        """McNemar's exact test, on one side."""
        return _at_most(self.gained, self.lost + self.gained, 0.5)

    def verdict(self, budget: float, alpha: float = ALPHA) -> Verdict:
        """Whether the top-1 is at least `budget` of the reference's, with a risk of `alpha` on each side.

        The score test of a paired ratio (Nam and Blackwelder, 2002) is too bold on few disagreements.
        So the exact test for the case in which no image can be gained must agree with it.
        """
        if budget <= 0:
            return "kept"
        was_right, net_loss = self.both + self.lost, self.lost - self.gained
        score, limit = self._score(budget), NormalDist().inv_cdf(1 - alpha)
        if score > limit and _at_most(net_loss, was_right, 1 - budget) <= alpha:
            return "kept"
        if score < -limit and 1 - _at_most(net_loss - 1, was_right, 1 - budget) <= alpha:
            return "lost"
        return "undecided"

    def images_to_decide(self, budget: float) -> int | None:
        """About how many in all would decide, if they came out in these proportions."""
        factor = 1.1
        while (images := self.images * factor) <= MOST_IMAGES:
            scaled = (round(count * factor) for count in (self.images, self.both, self.lost, self.gained))
            if PairedCounts(*scaled).verdict(budget) != "undecided":
                step = 10 ** max(int(math.log10(images)) - 1, 0)
                return int(math.ceil(images / step) * step)
            factor *= 1.1
        return None

    def _distance(self, difference: float) -> float:
        """Of the counts from a supposed difference, in standard errors under the likeliest such truth."""
        n, gained, lost = self.images, self.gained, self.lost
        linear = (2 * n - gained + lost) * difference - gained - lost
        root = math.sqrt(max(linear**2 + 8 * n * lost * difference * (1 - difference), 0))
        variance = n * (2 * (root - linear) / (4 * n) + difference * (1 - difference))
        return abs(gained - lost - n * difference) / math.sqrt(max(variance, 1e-300))

    def _score(self, ratio: float) -> float:
        now, before = self.both + self.gained, self.both + self.lost
        root = math.sqrt((now - ratio**2 * before) ** 2 + 4 * ratio**2 * self.gained * self.lost)
        gained = (root - now + ratio**2 * (before + 2 * self.gained)) / (2 * ratio * (ratio + 1))
        lost = ratio * gained + (1 - ratio) * (now + self.lost)
        return (now - ratio * before) / math.sqrt(max(ratio * (gained + lost), 1e-12))


def ruined_classes(
    reference: CorrectMask, other: CorrectMask, targets: Indices, budget: float
) -> dict[int, PairedCounts]:
    """Those whose recall is under the budget, with a risk of 5% over all the classes together."""
    kinds = (np.ones_like(reference), reference & other, reference & ~other, ~reference & other)
    counts = np.array([np.bincount(targets[each], minlength=targets.max() + 1) for each in kinds]).T
    # A class with too few disagreements ever to stand out does not count against the rest (Tarone, 1990).
    least = np.sort(0.5 ** counts[:, 2:].sum(axis=1))
    tests = next(k for k in range(1, len(least) + 1) if np.searchsorted(least, ALPHA / k, "right") <= k)
    worse = {
        int(index): PairedCounts(*counts[index].tolist())
        for index in np.flatnonzero(counts[:, 2] > counts[:, 3])
    }
    return {
        index: pairs
        for index, pairs in worse.items()
        if pairs.chance_of_such_a_loss() <= ALPHA / tests and pairs.verdict(budget, ALPHA / tests) == "lost"
    }


def _at_most(count: int, trials: int, chance: float) -> float:
    from scipy.special import bdtr

    return 0.0 if count < 0 else 1.0 if count >= trials else float(bdtr(count, trials, chance))
