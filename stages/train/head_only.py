"""A run of no epochs, which fits the head to features that are computed once."""

from threading import Event

from pipeline import events
from pipeline.errors import CheckFailed
from pipeline.models import heads
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training import linear_probe
from pipeline.training.history import Epoch, TrainState
from pipeline.training.logistic_regression import NOT_FINITE
from pipeline.training.loop import LabelledFeed, Trainer
from pipeline.training.validation import Diverged
from stages.train.training_setup import TrainingSetup


def fit(
    setup: TrainingSetup,
    trainer: Trainer,
    training: LabelledFeed,
    validation: LabelledFeed,
    group: ProcessGroup,
) -> None:
    """Fit the head, and enter it in the trainer's history as epoch 0."""
    head = heads.head_of(setup.model, setup.manifest.architecture)
    head_fit = linear_probe.fit_head(
        setup.model, head, setup.head_task(training), training, validation, setup.settings, group
    )
    assert head_fit is not None  # only a linear head gets no epochs
    try:
        metrics = trainer.validate(validation, Event())  # of the whole model, in fp32
    except Diverged:
        raise CheckFailed(NOT_FINITE) from None
    assert metrics is not None
    epoch = Epoch(
        epoch=0,
        lr=0.0,
        train_loss=head_fit.metrics.loss,
        train_top1=head_fit.metrics.top1,
        train_top5=head_fit.metrics.top5,
        val_loss=metrics.loss,
        val_top1=metrics.top1,
        val_top5=metrics.top5,
        val_balanced_top1=metrics.balanced_top1,
        images_per_s=head_fit.images_per_s,
        data_ms=0.0,
        step_ms=0.0,
        val_map=metrics.map,
        val_f1=metrics.f1,
        tag_thresholds=metrics.thresholds,
    )
    trainer.state = TrainState(history=[epoch])

    images = f"{head_fit.images:,} images"
    if head_fit.images < len(training.targets):
        images = f"a sample of {images}"
    reason = "the default, since the validation set is too small to choose one"
    if head_fit.is_penalty_chosen:
        reason = "chosen on the validation set"
    events.note(f"Fitted the head to {images}, with an L2 penalty of {head_fit.penalty:g}, {reason}.")
