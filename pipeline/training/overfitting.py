"""Finds the signs of overfitting in a run's history, and describes them."""

import math

from pipeline.training.history import Epoch, TrainState

_MIN_TOP1_GAP = 0.1
_MIN_LOSS_RATIO = 1.25
_MIN_LOSS_RISE = 0.1  # near zero, a single image can double the loss
_LAST_EPOCHS = 3


def describe(state: TrainState, validation_images: int) -> str | None:
    """Return a sentence on the clearest sign of overfitting, or None if there is none."""
    if state.best is None:
        return None
    return _top1_gap(state.best, validation_images) or _rising_loss(state)


def _top1_gap(epoch: Epoch, validation_images: int) -> str | None:
    if epoch.train_top1 is None or epoch.val_top1 is None:
        return None
    # As in Agresti and Coull's interval, so that a top-1 of 0 on a few images is not taken as exact.
    images = validation_images + 4
    top1 = (epoch.val_top1 * validation_images + 2) / images
    standard_error = math.sqrt(top1 * (1 - top1) / images)
    if epoch.train_top1 - epoch.val_top1 < max(_MIN_TOP1_GAP, 2 * standard_error):
        return None
    return (
        f"the model gets {epoch.train_top1:.1%} of the training images right, but only "
        f"{epoch.val_top1:.1%} of the validation images, so it has learned them by heart in part."
    )


def _rising_loss(state: TrainState) -> str | None:
    assert state.best is not None
    lowest = min(state.history, key=lambda epoch: epoch.val_loss)
    limit = max(lowest.val_loss * _MIN_LOSS_RATIO, lowest.val_loss + _MIN_LOSS_RISE)
    recent = state.history[-_LAST_EPOCHS:]
    if not all(epoch.val_loss > limit and epoch.train_loss < lowest.train_loss for epoch in recent):
        return None
    return (
        f"after epoch {lowest.epoch} the validation loss rose from {lowest.val_loss:.3f} to "
        f"{recent[-1].val_loss:.3f}, while the training loss fell. The bundle keeps epoch {state.best.epoch}."
    )
