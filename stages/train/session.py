"""One rank's part in a run, from the data to the last epoch."""

from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline import events, formatting
from pipeline.bundle import workspace
from pipeline.bundle.manifest import Manifest
from pipeline.bundle.splits import TrainingSplits
from pipeline.data.dataset import DatasetSplits
from pipeline.errors import CheckFailed, Stopped
from pipeline.models.zoo.patchvae import PatchVae
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training import interrupts, linear_probe, runtime
from pipeline.training.loop import Diverged, Labelled, StepOptions, Trainer
from pipeline.training.settings import TrainSettings
from stages.train import plan, progress
from stages.train.checkpoint_writer import CheckpointWriter
from stages.train.options import TrainOptions, slurm_name

_SECONDS_BETWEEN_SAVES = 600  # within an epoch: the most that a kill can cost


def run(options: TrainOptions, data: DatasetSplits, team: ProcessGroup) -> Path:
    given = options.chosen | {"arch": options.arch, "pretrained": options.pretrained}
    asked = {"given": given, "request": options.request}
    made = plan.make(options, data, team)
    options, begun, manifest, images, settings = (
        made.options,
        made.begun,
        made.manifest,
        made.images,
        made.settings,
    )
    used = _used(options, manifest, team) | asdict(settings) | {"feed": made.feed, "threads": made.threads}

    with ExitStack() as stack:
        path = team.run_on_rank0(lambda: _claim(options, manifest, stack))
        keeper = stack.enter_context(
            closing(CheckpointWriter(path, manifest, images, used, asked, team, begun))
        )
        team.run_on_rank0(lambda: _warn_of_overlap(images))
        progress.introduce(path, manifest, settings, images, made.feed, team, begun.checkpoint)
        stack.enter_context(runtime.prepared(made.threads, deterministic=settings.deterministic))
        training, validation = made.open_feeds(team)
        team.all_gather(None)  # ranks may finish decoding far apart, and NCCL waits only ten minutes
        trainer = Trainer(made.model, training, settings, team, StepOptions(compiled=bool(options.compile)))
        if begun.new_head:
            linear_probe.fit_head(made.model, begun.new_head, training, settings, team)
        if begun.checkpoint:
            trainer.restore(begun.checkpoint)
        if options.resumed_bundle:
            keeper.save(trainer.checkpoint())
        try:
            is_whole = _train(trainer, validation, settings, team, keeper, options.log_every)
        except Diverged:
            saved_in = path if keeper.has_saved else None
            raise CheckFailed(progress.divergence(trainer.position, settings, saved_in)) from None
        if not is_whole:
            raise Stopped(
                f"Stopped and saved {progress.place(trainer.position)}. Continue with "
                f"`pipe train {formatting.command(path)} --resume`."
            )
    progress.conclude(trainer.position, settings)
    return path


def _train(
    trainer: Trainer,
    validation: Labelled,
    settings: TrainSettings,
    team: ProcessGroup,
    keeper: CheckpointWriter,
    log_every: int | None,
) -> bool:
    """Train to the end, or until a signal. Either way the run is saved."""
    with interrupts.deferred() as stop:
        while not trainer.position.is_finished(settings):
            tally = trainer.position.tally
            saved_at = tally.seconds
            for must_stop in trainer.rest_of_epoch(stop, log_every):
                progress.report_step(trainer, settings, log_every)
                if must_stop or tally.seconds - saved_at > _SECONDS_BETWEEN_SAVES:
                    keeper.save(trainer.checkpoint())
                    saved_at = tally.seconds
                if must_stop:
                    return False
            accuracy = trainer.validate(validation, stop)
            if accuracy is not None:
                trainer.close_epoch(accuracy)
            keeper.save(trainer.checkpoint())
            if accuracy is None:
                return False
            if isinstance(trainer.model, PatchVae) and trainer.position.is_at_best:
                keeper.draw(trainer.model, team.device)
            progress.report_epoch(trainer.position, settings)
        return not any(team.all_gather(stop.is_set()))


def _warn_of_overlap(images: TrainingSplits) -> None:
    trained_on = set(images.training.digests)
    if shared := sum(digest in trained_on for digest in images.validation.digests):
        events.warn(
            f"{shared:,} of the {len(images.validation):,} validation images are also training images, "
            "which flatters the scores."
        )


def _used(options: TrainOptions, manifest: Manifest, team: ProcessGroup) -> dict[str, Any]:
    return {
        "data": manifest.data,
        "arch": options.arch
        if options.pretrained or options.module is not None
        else manifest.architecture.name,
        "pretrained": options.pretrained and manifest.source,
        "model_arg": options.model_args,
        "limit": options.limit,
        "skip_bad": options.skip_bad or None,
        "device": options.device,
        "nproc": team.dist.world_size if team.dist.rendezvous_file else None,
        "compile": bool(options.compile),
    }


def _claim(options: TrainOptions, manifest: Manifest, stack: ExitStack) -> Path:
    name = slurm_name() or f"{Path(str(manifest.data)).name}-{manifest.architecture.name.rpartition('/')[2]}"
    while True:
        path = workspace.place_for(name, options.destination.out, options.destination.overwrite)
        try:
            stack.enter_context(workspace.claimed(path))
        except workspace.Busy:  # another run took it in this very instant
            continue
        return path
