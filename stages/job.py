"""What one command works on: a bundle, and data that is opened only if it turns out to be needed."""

from dataclasses import dataclass, field
from functools import cached_property

from pipeline import events, roles
from pipeline.bundle import Bundle
from pipeline.data import Data, Dataset, open_data
from pipeline.errors import BadInput
from stages.options import DataOptions, MakeOptions


@dataclass
class Job:
    bundle: Bundle
    data_options: DataOptions = field(default_factory=DataOptions)
    make_options: MakeOptions = field(default_factory=MakeOptions)

    def __post_init__(self) -> None:
        # What the user named is opened at once, so that a slip is answered before any long work.
        given = self.data_options.data, self.make_options.calibration
        self.given_data, self.given_calibration = (
            None if name is None else open_data(name) for name in given
        )

    @cached_property
    def data(self) -> Data | None:
        """The data that was named, or else the bundle's."""
        return self.given_data or self.reopen(self.bundle.manifest.data)

    @cached_property
    def held_out(self) -> Dataset | None:
        """The images that accuracy is scored on, before any --limit."""
        return self.data and roles.for_scoring(self.bundle, self.data, self.data_options.split)

    def reopen(self, source: str | None) -> Data | None:
        """Data that the bundle names. It may be gone, since bundles travel."""
        try:
            return open_data(source) if source else None
        except BadInput:
            events.warn(f"The bundle names the data {source}, which is not on this machine.")
            return None

    def remember_data(self) -> None:
        """Make the data that was named the bundle's own, unless it has some."""
        if self.given_data and self.bundle.manifest.data is None:
            self.bundle.update(data=self.given_data.source)
