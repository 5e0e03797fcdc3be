"""Writes a run into its bundle, in an order that leaves it resumable after a kill at any moment."""

import json
import shutil
import uuid
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline import events
from pipeline.bundle import workspace
from pipeline.bundle.manifest import BEST, LAST, TENSORBOARD, Provenance, now
from pipeline.bundle.store import Bundle
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import Preprocess
from pipeline.models.graph_classifier import GraphClassifier
from pipeline.system.distributed.dist_info import DistInfo
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training import checkpoints
from pipeline.training.checkpoints import Checkpoint
from pipeline.training.history import TrainState
from pipeline.training.tensorboard import TensorBoardLogger
from stages.train.options import TrainOptions
from stages.train.split_records import SplitRecords
from stages.train.training_setup import TrainingSetup

CONFIG = "train.toml"


class CheckpointWriter:
    """Every rank calls it, and only rank 0 writes.

    A new bundle is not created until the first save, and it replaces another only once it has weights.
    """

    def __init__(
        self, path: Path, setup: TrainingSetup, group: ProcessGroup, *, requested: TrainOptions
    ) -> None:
        """`requested` has the options as the user gave them, by which a repeated command is recognized."""
        self.path = path
        self.has_saved = False
        self._setup = setup
        self._group = group
        self._bundle: Bundle | None = None
        self._tensorboard: TensorBoardLogger | None = None

        new_run: dict[str, Any] = {
            "run": uuid.uuid4().hex,
            "given": requested.given_settings
            | {"arch": requested.arch, "pretrained": requested.pretrained}
            | requested.search_flags,
            "request": requested.request,
        }
        if setup.trials:
            new_run["backbones"] = [asdict(trial) for trial in setup.trials]
        resumed_run = setup.manifest.training or {}
        # A resumed run keeps its id and its first command's options. Only the settings in use are renewed.
        self._training_record: dict[str, Any] = new_run | resumed_run
        self._training_record["settings"] = _flags_used(setup, group.dist)
        self._split_records = SplitRecords(setup)
        group.run_on_rank0(self._split_records.check)
        self._replaces_model = not resumed_run and group.run_on_rank0(lambda: workspace.has_model(path))

    def save(self, checkpoint: Checkpoint) -> None:
        if self._replaces_model and checkpoint.state.best is None:
            return
        self._group.run_on_rank0(lambda: self._write(checkpoint))
        self.has_saved = True

    def save_visualizations(self) -> None:
        """Write the task's pictures of the current model, if it draws any. Call this after `save`."""
        task = self._setup.task
        count = task.images_to_visualize
        bundle = self._bundle
        if not count or bundle is None:  # only rank 0 has the bundle
            return
        feed = open_feed("pillow", self._setup.splits.validation.sample(count), bundle.preprocess, count)
        images = torch.from_numpy(np.asarray(next(feed.batches()).checked_images())).to(self._group.device)
        with torch.no_grad():
            pictures = task.visualize(self._setup.model.eval(), images, bundle.preprocess)
        for name, picture in pictures.items():
            with bundle.writing(f"results/{name}.png", Provenance()) as (temporary, _):
                picture.save(temporary)

    def close(self) -> None:
        if self._tensorboard is not None:
            self._tensorboard.close()

    def _write(self, checkpoint: Checkpoint) -> None:
        if self._bundle is None or self._tensorboard is None:
            self._bundle = self._write_first(checkpoint)
            self._tensorboard = TensorBoardLogger(self._bundle.path / TENSORBOARD)
            events.emit(events.Saving(str(self._bundle.path)))
        else:
            self._write_checkpoint(self._bundle, checkpoint)
        self._tensorboard.log(checkpoint.state.history)

    def _write_first(self, checkpoint: Checkpoint) -> Bundle:
        """Create the bundle, or open a resumed one, and write all of its files."""
        manifest = self._setup.manifest
        if manifest.training:
            bundle = Bundle(self.path)
            bundle.update(updated=now(), data=manifest.data, columns=manifest.columns)
            self._write_splits_and_config(bundle)
            self._write_checkpoint(bundle, checkpoint)
            return bundle
        manifest = replace(manifest, training=self._training_record_at(TrainState()), updated=now())
        with Bundle.creating(self.path, manifest) as new_bundle:
            self._write_splits_and_config(new_bundle)
            self._write_checkpoint(new_bundle, checkpoint)
        return Bundle(self.path)

    def _write_checkpoint(self, bundle: Bundle, checkpoint: Checkpoint) -> None:
        """Write the last checkpoint, and then the files that a resumed run can make again from it."""
        with bundle.writing(LAST, Provenance()) as (temporary, _):
            checkpoints.write(checkpoint, self._setup.settings, self._training_record["run"], temporary)
        if checkpoint.state.is_at_best:
            with bundle.writing(BEST, Provenance()) as (temporary, _):
                shutil.copyfile(bundle.path / LAST, temporary)
            bundle.write_model(self._setup.init.serialize(checkpoint.model))
        best = checkpoint.state.best
        thresholds = bundle.manifest.tag_thresholds  # `pipe threshold` may have chosen them for these weights
        if best and best.epoch != (bundle.manifest.training or {}).get("best_epoch"):
            thresholds = best.tag_thresholds
        bundle.update(training=self._training_record_at(checkpoint.state), tag_thresholds=thresholds)

    def _write_splits_and_config(self, bundle: Bundle) -> None:
        self._split_records.write(bundle)
        unused = self._setup.settings.unused
        if isinstance(self._setup.model, GraphClassifier):
            unused.add("freeze_bn")
        config = _as_toml(self._training_record["settings"], bundle.preprocess, unused)
        with bundle.writing(CONFIG, Provenance()) as (temporary, _):
            temporary.write_text(config, encoding="utf-8", errors="replace")

    def _training_record_at(self, state: TrainState) -> dict[str, Any]:
        """Return the manifest's `training` field for a run in this state."""
        return self._training_record | {
            "finished": state.is_finished(self._setup.settings),
            "best_epoch": state.best.epoch if state.best else None,
            "history": [epoch.to_json() for epoch in state.history],
        }


def _flags_used(setup: TrainingSetup, dist: DistInfo) -> dict[str, Any]:
    """Return the value that the run uses for each flag, with the defaults filled in."""
    options = setup.options
    manifest = setup.manifest
    is_arch_implied = bool(options.pretrained) or options.module is not None
    return {
        "data": manifest.data,
        **manifest.columns.as_dict(),
        **({} if manifest.columns.multi_label is None else {"multi_label": manifest.columns.multi_label}),
        "arch": options.arch if is_arch_implied else manifest.architecture.name,
        "pretrained": manifest.source if options.pretrained else None,
        "weights": str(options.weights.resolve()) if options.weights else None,
        "model_arg": options.model_args,
        "limit": options.limit,
        "skip_bad": options.skip_bad or None,
        "device": options.device,
        "nproc": dist.world_size if dist.rendezvous_file else None,  # torchrun's ranks are not from --nproc
        "compile": bool(options.compile),
        **asdict(setup.settings),
        "feed": setup.feed,
        "threads": setup.threads,
    }


def _as_toml(flags_used: dict[str, Any], preprocess: Preprocess, unused: set[str]) -> str:
    """Return a config file with which `pipe train --config` repeats the run."""
    flags = flags_used | asdict(preprocess)
    flags["augment"] = flags_used["augment"] or "none"
    flags["model_arg"] = [f"{name}={value!r}" for name, value in flags_used["model_arg"].items()]
    lines = []
    for name, value in flags.items():
        if name not in unused and value not in (None, (), []):
            lines.append(f"{name.replace('_', '-')} = {json.dumps(value, ensure_ascii=False)}\n")
    return "".join(lines)
