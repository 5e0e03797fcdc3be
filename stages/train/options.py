"""What `pipe train` was asked for. None leaves a choice to the defaults."""

import hashlib
import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline import events
from pipeline.data.dataset import DatasetSplits
from pipeline.data.sources import DIGITS, open_data
from pipeline.errors import BadInput, flag_of, reject_flags, require_choice, require_range
from pipeline.feeds.registry import FEEDS
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.system.devices import Device
from pipeline.training.settings import TrainSettings
from stages.common.options import MAX_THREADS, Destination, device_for

if TYPE_CHECKING:
    from torch import nn

_STEP_SETTINGS = ("step_every", "step_at", "step_factor")
_MAX_RANKS = 64


@dataclass(frozen=True)
class TrainOptions:
    data: str | None = None
    arch: str | None = None
    pretrained: str | None = None
    module: "nn.Module | None" = None
    """A live model, a copy of which is trained in place of an architecture."""
    model_args: dict[str, Any] = field(default_factory=dict)
    chosen: dict[str, Any] = field(default_factory=dict)
    """The fields of TrainSettings that were given."""
    limit: int | None = None
    feed: str | None = None
    workers: int | None = None
    skip_bad: bool = False
    device: str | None = None
    threads: int | None = None
    nproc: int | None = None
    compile: bool | None = None
    log_every: int | None = None
    resume: bool = False
    resume_from: Path | None = None
    """A bundle, or a checkpoint of the PyTorch ImageNet example."""
    preprocess: PreprocessChanges = field(default_factory=PreprocessChanges)
    destination: Destination = field(default_factory=Destination)
    keeps_finished: bool = False
    """Whether a finished run of this very request in `destination` will do, since more work follows it."""

    def __post_init__(self) -> None:
        TrainSettings(**self.chosen)
        require_range("--limit", self.limit, 2)
        require_range("--workers", self.workers, 0, MAX_THREADS)
        require_range("--threads", self.threads, 1, MAX_THREADS)
        require_range("--nproc", self.nproc, 1, _MAX_RANKS)
        require_range("--log-every", self.log_every, 1)
        if self.feed is not None:
            require_choice("feed", self.feed, FEEDS)
        if self.module is not None and not self.resumed_bundle:
            reject_flags(
                "only to an architecture, and not to a live module",
                arch=self.arch,
                pretrained=self.pretrained,
                model_arg=self.model_args or None,
                freeze=self.chosen.get("freeze") or None,
                nproc=self.nproc,
            )
        if self.resume_from and not self.resume:
            raise BadInput(
                f"To continue {self.resume_from}, add --resume. For other uses, put --data, --arch or "
                "--pretrained before it."
            )
        if self.chosen.get("schedule", "step") != "step" and not self.resume and self.steps_given:
            raise BadInput(
                f"{flag_of(self.steps_given[0])} belongs to --schedule step. Leave one of them out."
            )

    @property
    def source(self) -> str:
        return DIGITS if self.data is None else self.data

    @property
    def request(self) -> str:
        """The same whenever the same run is asked for."""
        asked = (
            self.source,
            self.arch,
            self.pretrained,
            self.model_args,
            self.chosen,
            self.limit,
            self.preprocess.given(),
        )
        return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def steps_given(self) -> list[str]:
        return [name for name in _STEP_SETTINGS if name in self.chosen]

    @property
    def resumed_bundle(self) -> Path | None:
        return self.resume_from if self.resume_from and self.resume_from.is_dir() else None

    def open_data(self) -> DatasetSplits:
        events.begin(f"Reading {self.source}", minor=True)
        return open_data(self.source, skip_bad=self.skip_bad)

    def device_of(self, local_rank: int) -> Device:
        """Each rank of a machine takes the next GPU."""
        first = device_for("torch", self.device)
        return replace(first, index=first.index + local_rank) if first.kind == "cuda" else first


def slurm_name() -> str | None:
    job = os.environ.get("SLURM_JOB_ID", "")
    return f"slurm-{job}" if job.isdecimal() else None
