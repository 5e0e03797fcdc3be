"""Times a few candidates at a time against the best so far, in interleaved rounds, and keeps the winner."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from pipeline import events
from pipeline.engines.registry import unsupported_reason
from pipeline.errors import attempt
from pipeline.measure.interleave import interleaved
from pipeline.runtime.session import EngineSession
from pipeline.system.worker import Worker
from stages.tune.space import Candidate, Neighbours

# After each round, a trial is dropped if its score is under this share of the best.
_PRUNING_THRESHOLDS = (0.6, 0.8, 0.9, 0.95, 1)
_INCUMBENT_BONUS = 1.02  # a smaller lead is noise
_MAX_ROUNDS_LOST = 1  # to the best so far. Without it, noise would move the search among equals
_MAX_GROUP_SIZE = 4


@dataclass
class Trial:
    candidate: Candidate
    worker: Worker[EngineSession] | None = None
    rates: list[float] = field(default_factory=list)
    """End-to-end images per second, one for each round."""
    latencies: list[float] = field(default_factory=list)
    """The seconds that single batches took."""
    rejection: str | None = None
    """Why it cannot be used, other than for being slower."""

    def latency_ms(self, percentile: int) -> float | None:
        return float(np.percentile(self.latencies, percentile)) * 1000 if self.latencies else None

    def close(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker = None


@dataclass
class Search:
    start: Callable[[Candidate], Worker[EngineSession]]
    check_accuracy: Callable[[Trial], str | None]
    """Returns why a trial may not become the best, or None if it may."""
    for_throughput: bool
    max_latency_ms: float | None
    round_seconds: float
    deadline: float
    best: Trial | None = None
    trials: dict[Candidate, Trial] = field(default_factory=dict)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for trial in self.trials.values():
            trial.close()

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self.deadline

    def is_too_slow(self, trial: Trial) -> bool:
        return self.max_latency_ms is not None and (trial.latency_ms(90) or 0) > self.max_latency_ms

    def climb(self, axes: list[Neighbours]) -> None:
        """Move from the best along one axis at a time, and repeat the lap while that changes anything."""
        while self.best:
            start = self.best.candidate
            for neighbours in axes:
                self._follow(neighbours)
            # The input type hardly affects the other choices, so a change of it alone needs no second lap.
            if self.best and self.best.candidate.with_config(input_type=start.config.input_type) == start:
                return

    def _follow(self, neighbours: Neighbours) -> None:
        has_moved = True
        while self.best and has_moved:
            has_moved = self.try_candidates(neighbours(self.best.candidate))

    def try_candidates(self, candidates: list[Candidate]) -> bool:
        """Time those that are new, and return whether one became the best.

        Past the deadline it goes on only until there is a usable one.
        """
        previous_best = self.best
        waiting = [
            candidate
            for candidate in dict.fromkeys(candidates)
            if candidate not in self.trials and not unsupported_reason(candidate.config)
        ]
        while waiting and (self.has_time or not self.best):
            group = [self.best] if self.best else []
            while waiting and len(group) < _MAX_GROUP_SIZE and (self.has_time or not group):
                trial = self._start_trial(waiting.pop(0))
                if trial.worker:
                    group.append(trial)
            self._select_best(self._rank(group))
            for trial in group:
                if trial is not self.best:
                    trial.close()
        return self.best is not previous_best

    def _start_trial(self, candidate: Candidate) -> Trial:
        seconds_left = max(self.deadline - time.monotonic(), 0)
        events.begin(f"Tuning: {candidate}", minor=True, seconds_left=seconds_left)
        trial = Trial(candidate)
        self.trials[candidate] = trial
        with attempt() as outcome:
            trial.worker = self.start(candidate)
        if outcome.error:
            trial.rejection = str(outcome.error)
        return trial

    def _rank(self, group: list[Trial]) -> list[Trial]:
        """Time the group, dropping the slow ones early, and return those that work, the best first."""
        relative_scores: dict[Candidate, list[float]] = {trial.candidate: [] for trial in group}

        def merit(trial: Trial) -> tuple[bool, float]:
            """Whether it is within the latency limit, and then how good it is."""
            if self.is_too_slow(trial):
                return False, -(trial.latency_ms(90) or 0)
            score = statistics.median(relative_scores[trial.candidate])
            return True, score * _INCUMBENT_BONUS if trial is group[0] else score

        def is_beaten(trial: Trial) -> bool:
            best = self.best
            if best is None or trial is best or best not in remaining or self.is_too_slow(best):
                return False
            rounds = zip(relative_scores[trial.candidate], relative_scores[best.candidate], strict=True)
            return sum(score < _INCUMBENT_BONUS * of_best for score, of_best in rounds) > _MAX_ROUNDS_LOST

        remaining = list(group)
        for round_number, threshold in enumerate(_PRUNING_THRESHOLDS):
            scores = {
                trial.candidate: self._time_round(trial, warms_up=round_number == 0)
                for _, trial in interleaved(remaining, rounds=1)
            }
            remaining = [trial for trial in remaining if not trial.rejection]
            for trial in remaining:  # relative to the same round's best, which cancels the machine's drift
                relative_scores[trial.candidate].append(scores[trial.candidate] / max(scores.values()))
            remaining = [trial for trial in remaining if not is_beaten(trial)]
            any_within_limit, best_score = max(map(merit, remaining), default=(False, 0))
            if any_within_limit:
                remaining = [trial for trial in remaining if merit(trial) >= (True, threshold * best_score)]
            if len(remaining) < 2 or not self.has_time:
                break
        working = [trial for trial in group if not trial.rejection]
        return sorted(working, key=lambda trial: (trial in remaining, merit(trial)), reverse=True)

    def _time_round(self, trial: Trial, *, warms_up: bool) -> float:
        """Return the trial's score in one round. Higher is better, and a failure scores 0."""
        assert trial.worker
        with attempt() as outcome:
            if warms_up:  # only now, since a process that idled while the others started is slow at first
                trial.worker.call(EngineSession.warm_up)
            if self.max_latency_ms or not self.for_throughput:
                latencies = trial.worker.call(EngineSession.batch_latencies, self.round_seconds / 2)
                # The best one's latency is settled. Noise could otherwise push it over the limit after
                # the trials that it beat have been closed.
                if trial is not self.best:
                    trial.latencies += latencies
                if not self.for_throughput:
                    return 1 / statistics.median(latencies)
            trial.rates.append(trial.worker.call(EngineSession.end_to_end_rate, self.round_seconds))
            return trial.rates[-1]
        trial.rejection = str(outcome.error)
        return 0

    def _select_best(self, ranked: list[Trial]) -> None:
        for trial in ranked:
            trial.rejection = None if trial is self.best else self.check_accuracy(trial)
            if trial.rejection is None:
                self.best = trial
                return
        self.best = None
