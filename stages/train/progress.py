"""What a run prints: its settings, its progress with the time left, and why it ended."""

import time
from pathlib import Path

from pipeline import events, formatting
from pipeline.data.labels import Labels
from pipeline.errors import flag_of
from pipeline.images import augmentation
from pipeline.models.graph_classifier import GraphClassifier
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training import overfitting
from pipeline.training.history import Epoch, TrainState
from pipeline.training.loop import Trainer
from pipeline.training.settings import ALL, STRENGTHS, TrainSettings
from stages.train.training_setup import TrainingSetup

_MAX_LABELS_SHOWN = 12


def report_start(path: Path, setup: TrainingSetup, group: ProcessGroup) -> None:
    settings = setup.settings
    manifest = setup.manifest
    resumed = setup.init.checkpoint
    if resumed and resumed.state.is_finished(settings):
        flag = "--patience 0" if resumed.state.epochs_done < settings.epochs else "a higher --epochs"
        events.note(f"The run in {path} has finished. To train further, add {flag}.")
        return
    events.note(_describe_run(path, setup, group))
    if manifest.labels:
        events.note(_describe_classes(manifest.labels))
    events.note(f"Preprocessing: {' '.join(manifest.preprocess.flags().values())}.")
    if not settings.epochs:
        further = (
            "" if manifest.architecture.is_onnx else " To fine-tune every layer, use --freeze 0 --epochs 10."
        )
        events.note(
            f"The backbone is frozen, so its features are computed once, in {settings.precision}.{further}"
        )
        _warn_of_gradient_settings(setup)
        return
    events.note(_describe_settings(settings, setup.feed))
    _warn_of_schedule(settings)
    if settings.balance:
        events.note(_describe_balance(is_multi_label=setup.splits.training.is_multi_label))
    if setup.options.given_settings.get("freeze_bn") is False and _is_new_graph_run(setup):
        events.warn("A graph trains as it runs in inference, so --no-freeze-bn has no effect.")
    _report_freezing(settings, is_pretrained=bool(manifest.source))
    # Only its owner knows whether a live module has been trained.
    _report_regularization(settings, is_pretrained=bool(manifest.source) or setup.options.module is not None)


class EpochReporter:
    """Reports steps and epochs, with the time left in the whole run."""

    def __init__(self, trainer: Trainer, settings: TrainSettings, log_every: int | None) -> None:
        self._trainer = trainer
        self._settings = settings
        self._log_every = log_every
        self._first_report: tuple[float, float] | None = None
        """When the first report came, and the epochs done by then. The slow first step is thus not timed."""

    def report_step(self) -> None:
        """Report the means over the epoch so far."""
        state = self._trainer.state
        running = state.running
        figures = [f"loss {running.loss / running.images:.3f}"]
        if self._trainer.task.reports_top1 and self._trainer.counts_hits:
            figures.append(f"top-1 {running.top1 / running.images:.1%}")
        if self._trainer.task.reports_top5 and self._trainer.counts_hits:
            figures.append(f"top-5 {running.top5 / running.images:.1%}")
        figures.append(f"{running.images / running.seconds:,.0f} images/s")
        figures.append(f"data {running.data_ms:,.1f} ms  step {running.step_ms:,.1f} ms")
        is_logged = None  # without --log-every, the listener logs on a timer
        if self._log_every:
            is_logged = running.steps % self._log_every == 0
        event = events.Progress(
            f"Epoch {state.current_epoch} of {self._settings.epochs}",
            done=running.steps,
            total=self._trainer.steps_per_epoch,
            figures="  ".join(figures),
            logged=is_logged,
            seconds_left=self._seconds_left(),
        )
        events.emit(event)

    def report_epoch(self) -> None:
        state = self._trainer.state
        epoch = state.history[-1]
        width = len(str(self._settings.epochs))
        columns = [
            f"Epoch {epoch.epoch:>{width}}",
            f"loss {epoch.train_loss:.3f}",
            f"val loss {epoch.val_loss:.3f}",
        ]
        if epoch.val_top1 is not None:
            columns.append(f"top-1 {epoch.val_top1:6.2%}")
        if epoch.val_map is not None:
            columns.append(f"mAP {epoch.val_map:6.2%}  F1 {epoch.val_f1:6.2%}")
        if epoch.val_top5 is not None:
            columns.append(f"top-5 {epoch.val_top5:6.2%}")
        if any(map(_balanced_top1_differs, state.history)):
            columns.append(f"balanced {epoch.val_balanced_top1:6.2%}")
        columns.append(f"{epoch.images_per_s:,.0f} images/s")
        columns.append(f"(data {epoch.data_ms / epoch.step_ms:.0%})")
        seconds_left = self._seconds_left()
        if seconds_left is not None and not state.is_finished(self._settings):
            qualifier = "up to " if self._settings.patience else ""  # early stopping may end it sooner
            columns.append(f"{qualifier}{formatting.duration(seconds_left)} left")
        events.note("  ".join(columns))

    def _seconds_left(self) -> float | None:
        """Extrapolate from the wall clock, which includes validation and saving once an epoch has ended."""
        state = self._trainer.state
        now = time.monotonic()
        epochs_done = state.epochs_done + state.running.steps / self._trainer.steps_per_epoch
        if self._first_report is None:
            self._first_report = (now, epochs_done)
        started_at, epochs_at_start = self._first_report
        if epochs_done == epochs_at_start:
            return None
        seconds_per_epoch = (now - started_at) / (epochs_done - epochs_at_start)
        return seconds_per_epoch * (self._settings.epochs - epochs_done)


def report_early_stop(state: TrainState, settings: TrainSettings) -> None:
    if state.epochs_done < settings.epochs:
        events.note(
            f"Stopped early after epoch {state.epochs_done}: validation did not improve in the last "
            f"{settings.patience} epoch(s). --patience 0 runs every epoch."
        )


def warn_of_overfitting(state: TrainState, setup: TrainingSetup) -> None:
    sign = overfitting.describe(state, len(setup.splits.validation))
    if sign is None:
        return
    settings = setup.settings
    remedies = []
    if setup.manifest.labels and not setup.manifest.source:
        remedies.append("--pretrained auto")
    if setup.manifest.labels and settings.epochs and not settings.batch_augment:
        stronger = (*settings.augment, augmentation.RANDAUGMENT, augmentation.MIXUP)
        remedies.append(f"--augment {','.join(stronger)}")
    if setup.manifest.source and settings.freeze != ALL:
        remedies.append("--freeze all")
    otherwise = f" Otherwise try {', or '.join(remedies)}." if remedies else ""
    events.warn(f"Overfitting: {sign} More training images help most.{otherwise}")


def describe_position(state: TrainState) -> str:
    if state.running.steps:
        return f"after step {state.running.steps:,} of epoch {state.current_epoch}"
    return f"after epoch {state.epochs_done}"


def describe_divergence(state: TrainState, settings: TrainSettings, saved_in: Path | None) -> str:
    safer_flags = f"--lr {settings.lr / 10:g}"
    if settings.precision == "fp16":
        safer_flags += " --precision fp32"
    if saved_in:
        command = f"pipe train {formatting.command(saved_in)} --resume {safer_flags}"
        advice = f"The last good checkpoint is kept: try `{command}`."
    else:
        advice = f"Nothing was saved. Try {safer_flags} or lower, and check --mean and --std."
    return f"Training diverged: the loss became NaN or infinite in epoch {state.current_epoch}. {advice}"


def _describe_run(path: Path, setup: TrainingSetup, group: ProcessGroup) -> str:
    manifest = setup.manifest
    if setup.init.checkpoint:
        action = f"Resuming {manifest.architecture.name} {describe_position(setup.init.checkpoint.state)},"
    elif not setup.settings.epochs:
        action = f"Fitting a head to {manifest.source}"
    elif manifest.source:
        action = f"Fine-tuning {manifest.source}"
    else:
        action = f"Training {manifest.architecture.name} from scratch"
    device = group.device.type
    if group.is_distributed:
        device += f" with {group.dist.world_size} ranks"
    classes = f"of {len(manifest.labels.names):,} classes" if manifest.labels else "with no labels"
    return (
        f"{action} on {device}, into {path}: {len(setup.splits.training):,} training images {classes}, and "
        f"{len(setup.splits.validation):,} validation images."
    )


def _describe_classes(labels: Labels) -> str:
    names = list(labels.names[:_MAX_LABELS_SHOWN])
    if labels.synsets:  # ImageNet's names are lists of synonyms
        names = [name.partition(",")[0] for name in names]
    ending = ", ..." if len(labels.names) > _MAX_LABELS_SHOWN else "."
    return f"Classes: {', '.join(names)}{ending}"


def _describe_settings(settings: TrainSettings, feed: str) -> str:
    epochs = f"Up to {settings.epochs}" if settings.patience else str(settings.epochs)
    noun = "epoch" if settings.epochs == 1 else "epochs"
    batch = str(settings.batch_size)
    if settings.accumulate > 1:
        batch += f" x {settings.accumulate}"
    return (
        f"{epochs} {noun} of {settings.optimizer} in {settings.precision}, batch {batch}, "
        f"{settings.schedule} schedule with a peak learning rate of {settings.lr:g}. "
        f"Augmentation: {_describe_augmentation(settings)}. Feed: {feed}."
    )


def _describe_balance(*, is_multi_label: bool) -> str:
    if is_multi_label:
        return "Rare tags weigh more in the loss. --no-balance weighs every tag alike instead."
    return "Every class is sampled equally often. --no-balance keeps their proportions instead."


def _is_new_graph_run(setup: TrainingSetup) -> bool:
    return isinstance(setup.model, GraphClassifier) and not setup.options.resume


def _warn_of_gradient_settings(setup: TrainingSetup) -> None:
    """These are not refused, since older config files have them all, and a resumed run may use them."""
    if setup.options.resume:
        return
    unused = [flag_of(name) for name in setup.options.given_settings if name in setup.settings.unused]
    if unused:
        events.warn(
            f"With --epochs 0 these have no effect: {', '.join(unused)}. They need --epochs 1 or more."
        )
    hiding = [kind for kind in setup.settings.augment if kind != augmentation.MIRROR]
    if hiding:
        events.warn(f"With --epochs 0, {hiding[0]} is drawn once, so it only hides a part of each image.")


def _describe_augmentation(settings: TrainSettings) -> str:
    strengths = {
        kind: f" ({name.partition('_')[2]} {getattr(settings, name):g})" for name, kind in STRENGTHS.items()
    }
    description = ", ".join(kind + strengths.get(kind, "") for kind in settings.augment) or "none"
    if settings.settle_epochs:
        paused = ", ".join((*settings.batch_augment, augmentation.PAD_CROP))
        description += f" (no {paused} or cutout in the last {settings.settle_epochs} of the epochs)"
    return description


def _report_regularization(settings: TrainSettings, *, is_pretrained: bool) -> None:
    if settings.mixes:
        events.note(
            "Mixed images have mixed labels, so their loss is higher and they have no training top-1."
        )
    if settings.ema:
        events.note(
            "Validation and the bundle use a moving average of the weights, with a decay that grows to at "
            f"most {settings.ema_decay:g}."
        )
    if settings.layer_decay == 1:
        return
    rates = f"Each block learns at {settings.layer_decay:g} times the rate of the next"
    if is_pretrained:
        events.note(f"{rates}, and the head at the full rate.")
    else:
        events.warn(f"{rates}, which suits pretrained weights, and these are random. Add --pretrained.")


def _warn_of_schedule(settings: TrainSettings) -> None:
    first_decay = min(settings.step_at or [settings.step_every or 0])
    if settings.warmup_epochs >= settings.epochs:
        events.warn(
            f"The warm-up of {settings.warmup_epochs:g} epochs takes the whole run. Lower --warmup-epochs."
        )
    elif settings.schedule == "step" and 1 < settings.epochs <= first_decay:
        events.warn("The run ends before the learning rate first decays. See --step-at and --step-every.")


def _report_freezing(settings: TrainSettings, *, is_pretrained: bool) -> None:
    if settings.freeze_bn and settings.freeze != ALL:
        events.note("Batch-norm statistics are frozen. --no-freeze-bn updates them from the data instead.")
    if not settings.freeze:
        return
    layers = "All layers but the head" if settings.freeze == ALL else f"Blocks 1 to {settings.freeze}"
    if is_pretrained:
        events.note(f"{layers} are frozen.")
    else:
        events.warn(f"{layers} are frozen, with random weights. Add --pretrained.")


def _balanced_top1_differs(epoch: Epoch) -> bool:
    return abs((epoch.val_balanced_top1 or 0) - (epoch.val_top1 or 0)) >= 1e-9
