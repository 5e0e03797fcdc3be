"""Writes a run into its bundle, in an order that a kill at any moment cannot spoil."""

import json
import shutil
import uuid
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline import events
from pipeline.bundle import splits
from pipeline.bundle.manifest import BEST, LAST, TENSORBOARD, Manifest, Provenance, now
from pipeline.bundle.splits import TrainingSplits
from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import Preprocess
from pipeline.models import weights
from pipeline.models.zoo.patchvae import PatchVae
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training import checkpoints, visualize
from pipeline.training.checkpoints import Checkpoint
from pipeline.training.history import TrainState
from pipeline.training.settings import TrainSettings
from pipeline.training.tensorboard import TensorBoardLogger
from stages.train.model_init import ModelInit

CONFIG = "train.toml"
_DRAWN = 12


class CheckpointWriter:
    """A new bundle is made at the first save, so that a false start replaces nothing. Rank 0 writes."""

    def __init__(
        self,
        path: Path,
        manifest: Manifest,
        images: TrainingSplits,
        used: dict[str, Any],
        asked: dict[str, Any],
        team: ProcessGroup,
        begun: ModelInit,
    ) -> None:
        self.path, self._manifest, self._images = path, manifest, images
        self._team, self._begun = team, begun
        self.has_saved = False
        self._settings = TrainSettings(**TrainSettings.among(used))
        self._training: dict[str, Any] = (
            {"run": uuid.uuid4().hex, **asked} | (manifest.training or {}) | {"settings": used}
        )
        self._opened: tuple[Bundle, TensorBoardLogger] | None = None
        team.run_on_rank0(self._require_same_images)

    def save(self, checkpoint: Checkpoint) -> None:
        self._team.run_on_rank0(lambda: self._write(checkpoint))
        self.has_saved = True

    def draw(self, model: PatchVae, device: torch.device) -> None:
        if not self._opened:  # on the other ranks
            return
        bundle, _ = self._opened
        shown = open_feed("pillow", self._images.validation.sample(_DRAWN), bundle.preprocess, _DRAWN)
        images = torch.from_numpy(np.asarray(next(shown.batches()).whole())).to(device)
        for name, picture in visualize.draw(model, images, bundle.preprocess).items():
            with bundle.writing(f"results/{name}.png", Provenance()) as (temporary, _):
                picture.save(temporary)

    def close(self) -> None:
        if self._opened:
            self._opened[1].close()

    def _require_same_images(self) -> None:
        for role, images in (
            (splits.TRAINING, self._images.training),
            (splits.VALIDATION, self._images.validation),
        ):
            fingerprint, record = images.fingerprint, self._manifest.files.get(role)
            if record and record.made_from.settings["fingerprint"] != fingerprint:
                raise BadInput(
                    f"The images in {self._manifest.data} are not those that this run began with. Name those "
                    f"with --data, or start a new run with --pretrained {self.path}."
                )

    def _write(self, checkpoint: Checkpoint) -> None:
        """The last checkpoint comes first. All else follows from it, and is made again on resuming."""
        bundle, board = self._opened = self._opened or self._open()
        with bundle.writing(LAST, Provenance()) as (temporary, _):
            checkpoints.write(checkpoint, self._training["run"], temporary)
        if checkpoint.position.is_at_best:
            with bundle.writing(BEST, Provenance()) as (temporary, _):
                shutil.copyfile(bundle.path / LAST, temporary)
            weights.store(bundle, self._begun.serialize(checkpoint.model))
        bundle.update(training=self._training | self._progress(checkpoint.position))
        board.show(checkpoint.position.history)

    def _open(self) -> tuple[Bundle, TensorBoardLogger]:
        if self._manifest.training:
            bundle = Bundle(self.path)
            bundle.update(updated=now(), data=self._manifest.data)
        else:
            training = self._training | self._progress(TrainState())
            bundle = Bundle.create(self.path, replace(self._manifest, training=training, updated=now()))
        events.emit(events.Saving(str(bundle.path)))
        splits.record(bundle, splits.TRAINING, self._images.training, carved=self._images.carved)
        splits.record(bundle, splits.VALIDATION, self._images.validation, carved=self._images.carved)
        if self._begun.seen:
            splits.write(bundle, splits.INHERITED, sorted(self._begun.seen), Provenance())
        with bundle.writing(CONFIG, Provenance()) as (temporary, _):
            temporary.write_text(_as_toml(self._training["settings"], bundle.preprocess), "utf-8", "replace")
        return bundle, TensorBoardLogger(bundle.path / TENSORBOARD)

    def _progress(self, position: TrainState) -> dict[str, Any]:
        return {
            "finished": position.is_finished(self._settings),
            "best_epoch": position.best and position.best.epoch,
            "history": list(map(asdict, position.history)),
        }


def _as_toml(used: dict[str, Any], preprocess: Preprocess) -> str:
    """A file with which `pipe train --config` repeats the run."""
    flags = used | asdict(preprocess) | {"augment": used["augment"] or "none"}
    flags["model_arg"] = [f"{name}={value!r}" for name, value in used["model_arg"].items()]
    if used["schedule"] != "step":
        flags = {name: value for name, value in flags.items() if not name.startswith("step_")}
    kept = {name: value for name, value in flags.items() if value not in (None, (), [])}
    return "".join(
        f"{name.replace('_', '-')} = {json.dumps(v, ensure_ascii=False)}\n" for name, v in kept.items()
    )
