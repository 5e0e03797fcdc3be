"""Trains a whole student on the original's outputs, in the training stage's loop. It resumes exactly."""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline import events, files
from pipeline.compress.smaller_input import patch_size_of_module
from pipeline.data.dataset import short_digest
from pipeline.errors import BadInput, PipeError, Unavailable
from pipeline.runtime.session import EngineSession
from pipeline.tasks.base import ValidationMetrics
from pipeline.tasks.distillation import DistillationTask
from pipeline.training import checkpoints, interrupts, runtime
from pipeline.training.loop import Trainer
from pipeline.training.settings import TrainSettings
from stages.compress.baseline import Baseline
from stages.compress.cheap_models import CheapModel
from stages.compress.fitting import Fitter
from stages.compress.options import DISTILL
from stages.train import TrainOptions, defaults

_STEP_OVER_FORWARD = 3.5
_GRACE = 0.1  # of the time, for a run that is a little slower than planned to finish its schedule
_FINE_TUNING_LR = 2e-4
_TRANSFORMER_LR = 1e-5  # the usual rate for fine-tuning one, whose features a larger step destroys
_MIN_IMAGES = 500
_MIN_EPOCHS = 3  # with less time than this takes, each epoch has fewer images
_MAX_EPOCHS = 30


class _Plan(NamedTuple):
    images: int
    epochs: int


def distill(
    student: CheapModel,
    baseline: Baseline,
    fitter: Fitter,
    seconds: float,
    folder: Path,
    *,
    is_untrained: bool,
) -> CheapModel:
    """Train the student in place, for about this long. `folder` keeps the run for a repeated command.

    Raises Unavailable if it cannot be trained, and KeyboardInterrupt once it has saved after a signal.
    """
    deadline = time.monotonic() + seconds
    module = student.module
    if module is None or student.architecture.is_onnx:
        raise Unavailable("It is a fixed graph, which cannot be trained.")
    original = baseline.context.bundle
    identity = [original.hashes(original.manifest.model_file), student.description, fitter.images.fingerprint]
    run_id = short_digest(json.dumps(identity).encode())
    checkpoint_path = folder / f"distillation-{run_id}.pt"
    plan_path = checkpoint_path.with_suffix(".json")
    module.to(fitter.group.device)
    if not checkpoint_path.is_file():
        per_image = _STEP_OVER_FORWARD * fitter.seconds_per_image(module) + 1 / baseline.images_per_s
        files.write_json(plan_path, _plan(int(seconds / per_image), len(fitter.images))._asdict())
    plan = _Plan(**json.loads(plan_path.read_bytes()))

    images = fitter.images.take(np.arange(plan.images))
    has_labels = images.targets is not None
    task = fitter.task_for(images)
    if not has_labels:
        images = replace(images, targets=np.zeros(len(images), np.int64))  # placeholders for the loop
    data = baseline.context.data.splits
    assert data is not None
    facts = defaults.RunFacts(
        module, student.architecture, fitter.preprocess.size, images, data.mirror, fine_tunes=not is_untrained
    )
    overrides: dict[str, Any] = {"epochs": plan.epochs}
    if not is_untrained:  # its head fits these images already, so only new crops have more to teach
        overrides |= {
            "augment": defaults.default_augmentation(images, mirror=data.mirror),
            "lr": _TRANSFORMER_LR if patch_size_of_module(module) else _FINE_TUNING_LR,
        }
    settings = defaults.settings(TrainOptions(), facts, fitter.group, overrides)

    with baseline.start_teacher() as worker, runtime.prepared(fitter.threads):

        def teacher(batch: Tensor) -> Tensor:
            logits = worker.call(EngineSession.logits_of_inputs, batch.contiguous().cpu().numpy())
            return torch.from_numpy(logits).to(batch.device)

        feed = fitter.feed(images, settings.augment, settings.batch_size)
        trainer = Trainer(
            module, feed, settings, fitter.group, task=DistillationTask(task, teacher, has_labels=has_labels)
        )
        if checkpoint_path.is_file():
            _resume(trainer, checkpoint_path, run_id)
        _train(trainer, settings, checkpoint_path, run_id, deadline + _GRACE * seconds)
    epochs = trainer.state.epochs_done + trainer.state.running.steps / trainer.steps_per_epoch
    description = f"{student.description}, distilled for {epochs:.3g} {'epoch' if epochs == 1 else 'epochs'}"
    return replace(student, method=DISTILL, description=description, head_to_fit=())


def _plan(affordable: int, available: int) -> _Plan:
    images = min(available, max(affordable // _MIN_EPOCHS, _MIN_IMAGES))
    if not images:
        raise Unavailable("There are too few images to train it on.")
    if affordable < images:
        raise Unavailable("Too little time is left to train it. Raise --time-limit.")
    return _Plan(images, min(affordable // images, _MAX_EPOCHS))


def _resume(trainer: Trainer, path: Path, run_id: str) -> None:
    try:
        trainer.restore(checkpoints.read(path, run_id))
    except BadInput as error:
        events.warn(f"{error} The distillation starts again.")
    else:
        state = trainer.state
        events.note(
            f"Resuming the distillation after {state.epochs_done} epoch(s) and {state.running.steps} step(s)."
        )


def _train(trainer: Trainer, settings: TrainSettings, path: Path, run_id: str, deadline: float) -> None:
    def save() -> None:
        with files.temporary_beside(path) as temporary:
            checkpoints.write(trainer.checkpoint(), settings, run_id, temporary)
            files.atomic_rename(temporary, path)

    total = settings.epochs * trainer.steps_per_epoch
    with interrupts.deferred() as stop:
        try:
            while trainer.state.epochs_done < settings.epochs:
                running = trainer.state.running
                for must_stop in trainer.rest_of_epoch(stop):
                    done = trainer.state.epochs_done * trainer.steps_per_epoch + running.steps
                    figures = f"agrees with the original on {running.top1 / running.images:.1%}"
                    events.emit(events.Progress("Distilling", done, total, figures=figures))
                    if must_stop:
                        save()
                        raise KeyboardInterrupt
                    if time.monotonic() > deadline:
                        events.note("The distillation stopped early, at the time limit.")
                        return
                # The search validates the last weights, so no epoch needs a validation of its own.
                trainer.finish_epoch(ValidationMetrics(running.loss / running.images))
                save()
        except PipeError:
            if not stop.is_set():
                raise
            raise KeyboardInterrupt from None  # a terminal's Ctrl-C also ends the teacher's process
