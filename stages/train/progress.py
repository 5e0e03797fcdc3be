"""What a run says of itself."""

from pathlib import Path

from pipeline import events, formatting
from pipeline.bundle.manifest import Manifest
from pipeline.bundle.splits import TrainingSplits
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training.checkpoints import Checkpoint
from pipeline.training.history import TrainState
from pipeline.training.loop import Trainer
from pipeline.training.settings import ALL, TrainSettings

_SHOWN_LABELS = 12


def introduce(
    path: Path,
    manifest: Manifest,
    settings: TrainSettings,
    images: TrainingSplits,
    feed: str,
    team: ProcessGroup,
    resumed: Checkpoint | None,
) -> None:
    if resumed and resumed.position.is_finished(settings):
        more = "--patience 0" if resumed.position.epochs_done < settings.epochs else "a higher --epochs"
        events.note(f"The run in {path} has finished. To go on, add {more}.")
        return
    labels, model = manifest.labels, manifest.architecture.name
    if resumed:
        what = f"Resuming {model} {place(resumed.position)},"
    else:
        what = f"Fine-tuning {manifest.source}" if manifest.source else f"Training {model} from scratch"
    where = team.device.type + (f" with {team.dist.world_size} ranks" if not team.is_alone else "")
    classes = f"of {len(labels.names):,} classes" if labels else "with no labels"
    events.note(
        f"{what} on {where}, into {path}: {len(images.training):,} images {classes}, and "
        f"{len(images.validation):,} more to pick the best epoch."
    )
    if labels:
        short = [name.partition(",")[0] if labels.synsets else name for name in labels.names[:_SHOWN_LABELS]]
        events.note(f"Classes: {', '.join(short)}{', ...' if len(labels.names) > _SHOWN_LABELS else '.'}")
    events.note(f"Images are prepared with {' '.join(manifest.preprocess.flags().values())}.")
    settling = f" (settling for the last {settings.settle_epochs})" if settings.settle_epochs else ""
    accumulated = f" x {settings.accumulate}" if settings.accumulate > 1 else ""
    events.note(
        f"{'Up to ' if settings.patience else ''}{settings.epochs} epochs of {settings.optimizer} in "
        f"{settings.precision}, batch {settings.batch_size}{accumulated}, {settings.schedule} schedule up to "
        f"{settings.lr:g}. Augmentation: {', '.join(settings.augment) or 'none'}{settling}. Feed: {feed}."
    )
    if settings.warmup_epochs >= settings.epochs:
        events.warn(f"The warm-up of {settings.warmup_epochs:g} epochs fills the run. Lower --warmup-epochs.")
    elif (
        settings.schedule == "step"
        and min(settings.step_at or [settings.step_every or 0]) >= settings.epochs > 1
    ):
        events.warn("The run ends before the rate first falls. See --step-at and --step-every.")
    if settings.balance:
        events.note("Every class is drawn equally often. --no-balance keeps their proportions instead.")
    if settings.freeze_bn and settings.freeze != ALL:
        events.note("Batch norms keep their statistics. --no-freeze-bn lets them follow the data instead.")
    if settings.freeze:
        frozen = "All but the head is" if settings.freeze == ALL else f"Blocks 1 to {settings.freeze} are"
        say = events.note if manifest.source else events.warn
        say(f"{frozen} frozen{'' if manifest.source else ', with random weights. Add --pretrained'}.")


def place(position: TrainState) -> str:
    if position.tally.steps:
        return f"after step {position.tally.steps:,} of epoch {position.epochs_done + 1}"
    return f"after epoch {position.epochs_done}"


def report_step(trainer: Trainer, settings: TrainSettings, log_every: int | None) -> None:
    """Means over the epoch so far."""
    tally = trainer.position.tally
    classes = trainer.objective.classes
    top1 = f"top-1 {tally.top1 / tally.images:.1%}  " if classes else ""
    top5 = f"top-5 {tally.top5 / tally.images:.1%}  " if classes > 5 else ""
    figures = (
        f"loss {tally.loss / tally.images:.3f}  {top1}{top5}"
        f"{tally.images / tally.seconds:,.0f} images/s  "
        f"data {tally.data_ms:,.1f} ms  step {tally.step_ms:,.1f} ms"
    )
    activity = f"Epoch {trainer.position.epochs_done + 1} of {settings.epochs}"
    logged = tally.steps % log_every == 0 if log_every else None
    events.emit(
        events.Progress(activity, tally.steps, trainer.steps_per_epoch, figures=figures, logged=logged)
    )


def report_epoch(position: TrainState, settings: TrainSettings) -> None:
    epoch = position.history[-1]
    is_even = all(
        abs((each.val_balanced_top1 or 0) - (each.val_top1 or 0)) < 1e-9 for each in position.history
    )
    columns = (
        f"Epoch {epoch.epoch:>{len(str(settings.epochs))}}",
        f"loss {epoch.train_loss:.3f}",
        f"val loss {epoch.val_loss:.3f}",
        "" if epoch.val_top1 is None else f"top-1 {epoch.val_top1:6.2%}",
        "" if epoch.val_top5 is None else f"top-5 {epoch.val_top5:6.2%}",
        "" if is_even else f"balanced {epoch.val_balanced_top1:6.2%}",
        f"{epoch.images_per_s:,.0f} images/s",
        f"(data {epoch.data_ms / epoch.step_ms:.0%})",
    )
    events.note("  ".join(filter(None, columns)))


def conclude(position: TrainState, settings: TrainSettings) -> None:
    if position.epochs_done < settings.epochs:
        events.note(
            f"Stopped early after epoch {position.epochs_done}: the last {settings.patience} gained nothing. "
            "--patience 0 runs every epoch."
        )


def divergence(position: TrainState, settings: TrainSettings, saved_in: Path | None) -> str:
    lower = f"--lr {settings.lr / 10:g}" + (" --precision fp32" if settings.precision == "fp16" else "")
    if saved_in:
        command = f"pipe train {formatting.command(saved_in)} --resume {lower}"
        advice = f"The last good checkpoint is kept: try `{command}`."
    else:
        advice = f"Nothing was saved. Try {lower} or lower, and check --mean and --std."
    return f"The loss stopped being finite in epoch {position.epochs_done + 1}. {advice}"
