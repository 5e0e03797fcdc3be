"""One rank's part in a run, from the data to the last epoch."""

import shlex
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline import events, roles, workspace
from pipeline.bundle import Manifest
from pipeline.data import Data
from pipeline.errors import BadInput, CheckFailed, Stopped
from pipeline.labels import Labels
from pipeline.models import blocks, catalogue, transfer
from pipeline.roles import TrainingRoles
from pipeline.training import interrupts, probe, runtime
from pipeline.training.loop import Diverged, Labelled, Trainer
from pipeline.training.settings import ALL, Settings
from pipeline.training.team import Team
from stages.train import defaults, feeding, start, words
from stages.train.keeper import Keeper
from stages.train.options import TrainOptions, slurm_name

_SECONDS_BETWEEN_SAVES = 600  # within an epoch: the most that a kill can cost


def run(options: TrainOptions, data: Data, team: Team) -> Path:
    images, labels = _images(data, options.limit)
    given = options.chosen | {
        "arch": options.arch,
        "pretrained": options.pretrained,
        "request": options.request,
    }
    if not options.resume_from:
        options = defaults.with_model(options, images.training)
    torch.manual_seed(options.chosen.get("seed", 0))
    begun = start.choose(options, images.training, labels, team)
    model, manifest = begun.model, replace(begun.manifest, data=data.source)
    catalogue.require_fit(model, manifest.architecture, manifest.preprocess)
    task = defaults.Task(
        model,
        manifest.architecture,
        manifest.preprocess.size,
        images.training,
        data.mirror,
        options.pretrained is not None,
    )
    settings = defaults.settings(options, task, team, begun.settings | options.chosen)
    if settings.freeze:
        head = transfer.head_of(model, manifest.architecture)
        blocks.freeze(model, head, None if settings.freeze == ALL else int(settings.freeze))
    feed = feeding.choose(options.feed, images, manifest, settings, team)
    threads = options.threads or defaults.threads(
        manifest.architecture, manifest.preprocess, settings.batch_size, team.seat.local_ranks
    )
    used = _used(options, manifest, team) | asdict(settings) | {"feed": feed, "threads": threads}

    with ExitStack() as stack:
        path = team.lead(lambda: _claim(options, manifest, stack))
        keeper = stack.enter_context(closing(Keeper(path, manifest, images, used, given, team, begun.seen)))
        team.lead(lambda: _warn_of_overlap(images))
        words.introduce(path, manifest, settings, images, feed, team, begun.checkpoint)
        stack.enter_context(runtime.prepared(threads, deterministic=settings.deterministic))
        training, judging = feeding.open_both(feed, images, manifest, settings, team, options.workers)
        team.gather(None)  # ranks may finish decoding far apart, and NCCL waits only ten minutes
        trainer = Trainer(model, training, settings, team, compiled=bool(options.compile))
        if begun.new_head:
            probe.fit_head(model, begun.new_head, training, settings, team)
        if begun.checkpoint:
            trainer.restore(begun.checkpoint)
        if options.resumed_bundle:
            keeper.save(trainer.checkpoint())
        try:
            is_whole = _train(trainer, judging, settings, team, keeper, options.log_every)
        except Diverged:
            saved_in = path if keeper.has_saved else None
            raise CheckFailed(words.divergence(trainer.position, settings, saved_in)) from None
        if not is_whole:
            raise Stopped(
                f"Stopped and saved {words.place(trainer.position)}. Continue with "
                f"`pipe train {shlex.quote(str(path))} --resume`."
            )
    words.conclude(trainer.position, settings)
    return path


def _train(
    trainer: Trainer,
    judging: Labelled,
    settings: Settings,
    team: Team,
    keeper: Keeper,
    log_every: int | None,
) -> bool:
    """Train to the end, or until a signal. Either way the run is saved."""
    with interrupts.deferred() as stop:
        while not trainer.position.is_finished(settings):
            tally = trainer.position.tally
            saved_at = tally.seconds
            for must_stop in trainer.rest_of_epoch(stop, log_every):
                words.report_step(trainer, settings, log_every)
                if must_stop or tally.seconds - saved_at > _SECONDS_BETWEEN_SAVES:
                    keeper.save(trainer.checkpoint())
                    saved_at = tally.seconds
                if must_stop:
                    return False
            accuracy = trainer.validate(judging, stop)
            if accuracy:
                trainer.close_epoch(accuracy)
            keeper.save(trainer.checkpoint())
            if accuracy is None:
                return False
            words.report_epoch(trainer.position, settings)
        return not any(team.gather(stop.is_set()))


def _images(data: Data, limit: int | None) -> tuple[TrainingRoles, Labels]:
    training, judging, carved = roles.for_training(data)
    assert training.targets is not None
    assert judging.targets is not None
    if len(untrained := np.setdiff1d(judging.targets, training.targets)):
        raise BadInput(
            f"The class '{judging.classes[untrained[0]]}' has no images to train on in {training.source}. "
            "Add some, or remove the class."
        )
    present = np.unique(training.targets)
    if len(present) < 2:
        raise BadInput(f"{training.describe()} has one class. Put its images in a folder for each class.")
    labels = data.labels(tuple(training.classes[index] for index in present))
    return TrainingRoles(training.sample(limit), judging.sample(limit), carved), labels


def _warn_of_overlap(images: TrainingRoles) -> None:
    trained_on = set(images.training.digests)
    if shared := sum(digest in trained_on for digest in images.judging.digests):
        events.warn(
            f"{shared:,} of the {len(images.judging):,} validation images are among the training ones too, "
            "which flatters the scores."
        )


def _used(options: TrainOptions, manifest: Manifest, team: Team) -> dict[str, Any]:
    return {
        "data": manifest.data,
        "arch": options.arch if options.pretrained else manifest.architecture.name,
        "pretrained": options.pretrained and manifest.source,
        "model_arg": options.model_args,
        "limit": options.limit,
        "skip_bad": options.skip_bad or None,
        "device": options.device,
        "nproc": team.seat.ranks if team.seat.meeting_file else None,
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
