"""Sets a few choices against the leader. They take turns, since a machine's speed drifts."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from pipeline import events
from pipeline.engines.registry import unsupported_reason
from pipeline.errors import BadInput, PipeError
from pipeline.system.worker import Worker
from stages.tune.space import Choice

_HOPELESS = (0.6, 0.8, 0.9, 0.95, 1)  # below this share of the best score after each round, a trial ends
_MARGIN = 1.02  # less is noise, and the leader came first for a reason
_MOST_AT_ONCE = 4
_PAUSE_SECONDS = 0.02  # for the last one's threads to stop spinning


@dataclass
class Trial:
    choice: Choice
    worker: Worker | None = None
    rates: list[float] = field(default_factory=list)
    durations: list[float] = field(default_factory=list)
    reason: str | None = None
    """Why it is out, other than for being slower."""

    def latency_ms(self, percentile: int) -> float | None:
        return float(np.percentile(self.durations, percentile)) * 1000 if self.durations else None

    def close(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker = None


@dataclass
class Race:
    start: Callable[[Choice], Worker]
    refuse: Callable[[Trial], str | None]
    """Asked of a trial before it may lead."""
    for_throughput: bool
    max_latency_ms: float | None
    turn_seconds: float
    deadline: float
    leader: Trial | None = None
    trials: dict[Choice, Trial] = field(default_factory=dict)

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

    def run(self, choices: list[Choice]) -> bool:
        """Try the new ones, and say whether the lead changed. Past the deadline, only until one leads."""
        before = self.leader
        waiting = [
            each
            for each in dict.fromkeys(choices)
            if each not in self.trials and not unsupported_reason(each.config)
        ]
        while waiting and (self.has_time or not self.leader):
            heat = [self.leader] if self.leader else []
            while waiting and len(heat) < _MOST_AT_ONCE and (self.has_time or not heat):
                heat += self._enter(waiting.pop(0))
            self._crown(self._rank(heat))
            for trial in (trial for trial in heat if trial is not self.leader):
                trial.close()
        return self.leader is not before

    def _enter(self, choice: Choice) -> list[Trial]:
        events.begin(f"Tuning: {choice}", minor=True)
        trial = self.trials[choice] = Trial(choice)
        try:
            trial.worker = self.start(choice)
        except BadInput:
            raise
        except PipeError as error:
            trial.reason = str(error)
        return [trial] if trial.worker else []

    def _rank(self, heat: list[Trial]) -> list[Trial]:
        scores: dict[Choice, list[float]] = {trial.choice: [] for trial in heat}
        running = list(heat)

        def standing(trial: Trial) -> tuple[bool, float]:
            if self.is_too_slow(trial):
                return False, -(trial.latency_ms(90) or 0)
            return True, statistics.median(scores[trial.choice]) * (_MARGIN if trial is heat[0] else 1)

        for bar in _HOPELESS:
            shown = {trial.choice: score for trial in running if (score := self._turn(trial))}
            running = [trial for trial in running if trial.choice in shown]
            for choice, score in shown.items():  # against the same round's best, which takes the drift out
                scores[choice].append(score / max(shown.values()))
            fits, best = max(map(standing, running), default=(False, 0))
            running = [trial for trial in running if not fits or standing(trial) >= (True, bar * best)]
            if len(running) < 2 or not self.has_time:
                break
        finished = [trial for trial in heat if not trial.reason]
        return sorted(finished, key=lambda trial: (trial in running, standing(trial)), reverse=True)

    def _turn(self, trial: Trial) -> float | None:
        assert trial.worker
        time.sleep(_PAUSE_SECONDS)
        try:
            if self.max_latency_ms or not self.for_throughput:
                durations = trial.worker.call("durations", self.turn_seconds / 2)
                if (
                    trial is not self.leader
                ):  # or it could slip over the limit once those that kept it are gone
                    trial.durations += durations
                if not self.for_throughput:
                    return 1 / float(statistics.median(durations))
            trial.rates.append(trial.worker.call("images_per_s", self.turn_seconds))
        except BadInput:
            raise
        except PipeError as error:
            trial.reason = str(error)
            return None
        return trial.rates[-1]

    def _crown(self, ranked: list[Trial]) -> None:
        for trial in ranked:
            trial.reason = None if trial is self.leader else self.refuse(trial)
            if trial.reason is None:
                self.leader = trial
                return
        self.leader = None
