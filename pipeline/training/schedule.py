"""The learning rate, as a function of the step alone, so that a resumed run needs no state for it."""

import math

from pipeline.training.settings import TrainSettings


def rate(settings: TrainSettings, epochs_done: float) -> float:
    """The rate for the step whose middle lies this many epochs into the run."""
    warmup = settings.warmup_epochs
    if settings.schedule == "step":
        whole = int(epochs_done)
        falls = (
            whole // settings.step_every if settings.step_every else sum(e <= whole for e in settings.step_at)
        )
        return settings.lr * settings.step_factor**falls * (min(1, epochs_done / warmup) if warmup else 1)
    if epochs_done < warmup:
        return settings.lr * epochs_done / warmup
    left = (settings.epochs - epochs_done) / (settings.epochs - warmup)
    return settings.lr * (math.sin(left * math.pi / 2) ** 2 if settings.schedule == "cosine" else left)
