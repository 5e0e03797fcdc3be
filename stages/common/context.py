"""What one command works on: a bundle, and data that is opened only if it turns out to be needed."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pipeline import events
from pipeline.bundle import splits
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset, DatasetSplits
from pipeline.data.sources import FAKE, NAMES, open_data
from pipeline.errors import BadInput
from stages.common.options import BuildOptions, DataOptions


class Inputs:
    """The data that the user named. It is opened at once, so that a slip is answered before any long work."""

    def __init__(self, data: DataOptions | None = None, make: BuildOptions | None = None) -> None:
        self.options, self.make = data or DataOptions(), make or BuildOptions()
        self._opened: dict[str, DatasetSplits] = {}
        self.data = None if self.options.data is None else self.open(self.options.data)
        self.calibration = None if self.make.calibration is None else self.open(self.make.calibration)
        if self.data and self.options.split:
            self.data.split(self.options.split)

    def open(self, source: str) -> DatasetSplits:
        if source not in self._opened or not self.options.skip_bad:  # which reads every file
            self._opened[source] = open_data(source, skip_bad=self.options.skip_bad)
        return self._opened[source]


@dataclass
class Job:
    bundle: Bundle
    inputs: Inputs = field(default_factory=Inputs)

    def __post_init__(self) -> None:
        if self.bundle.manifest.architecture.is_autoencoder:
            raise BadInput(
                f"{self.bundle.path} is only pretrained, and gives no labels. Put a classifier on it with "
                f"`pipe train --pretrained {self.bundle.path} --data FOLDER`."
            )
        training = self.bundle.manifest.training
        if training and not training["history"]:
            raise BadInput(
                f"{self.bundle.path} has no weights yet, as no epoch has finished. Continue it with "
                "`pipe train --resume`."
            )
        if training and not training["finished"]:
            done = training["history"][-1]["epoch"]
            events.warn(
                f"This model's training has run only {done} of its {training['settings']['epochs']} epochs. "
                "`pipe train --resume` continues it."
            )

    @cached_property
    def data(self) -> DatasetSplits | None:
        """The data that was named, or else the bundle's."""
        return self.inputs.data or self.reopen(self.bundle.manifest.data)

    @cached_property
    def held_out(self) -> Dataset | None:
        """The images that accuracy is scored on, before any --limit."""
        return splits.for_scoring(self.bundle, self.data, self.inputs.options.split) if self.data else None

    @property
    def timed_on(self) -> Dataset:
        """With no data, generated images will do for speed."""
        return self.held_out or open_data(FAKE).first_of()

    def reopen(self, source: str | None) -> DatasetSplits | None:
        """Data that the bundle names. It may be gone, since bundles travel."""
        try:
            return self.inputs.open(source) if source else None
        except BadInput as error:
            is_gone = source not in NAMES and not Path(str(source)).exists()
            why = "is not on this machine." if is_gone else f"cannot be opened. {error}"
            events.warn(f"The bundle names the data {source}, which {why}")
            return None

    def remember_data(self) -> None:
        """Make the data that was named the bundle's own, if it has none and this has labels."""
        if self.bundle.manifest.data is None and self.held_out and self.held_out.targets is not None:
            self.bundle.update(data=self.held_out.source)
