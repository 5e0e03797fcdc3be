"""The learning rate, as a function of the step alone, so that a resumed run needs no state for it."""

import math

from pipeline.training.settings import TrainSettings


def learning_rate(settings: TrainSettings, epochs_done: float) -> float:
    """Return the learning rate this many epochs into the run."""
    warmup = settings.warmup_epochs
    if settings.schedule == "step":
        warmup_factor = min(1, epochs_done / warmup) if warmup else 1
        return settings.lr * settings.step_factor ** _decays(settings, int(epochs_done)) * warmup_factor
    if epochs_done < warmup:
        return settings.lr * epochs_done / warmup
    fraction_left = (settings.epochs - epochs_done) / (settings.epochs - warmup)
    if settings.schedule == "cosine":
        return settings.lr * math.sin(fraction_left * math.pi / 2) ** 2
    return settings.lr * fraction_left  # one-cycle: linearly up to the peak, and linearly down to 0


def _decays(settings: TrainSettings, epochs_done: int) -> int:
    """Return how many times the step schedule has lowered the learning rate."""
    if settings.step_every:
        return epochs_done // settings.step_every
    return sum(milestone <= epochs_done for milestone in settings.step_at)
