"""The data that a command works on: what the user named, or else what the bundle remembers."""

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
    """The user's options, with the data that they name already open, so that a typo fails early."""

    def __init__(self, data: DataOptions | None = None, build: BuildOptions | None = None) -> None:
        self.data_options = data or DataOptions()
        self.build_options = build or BuildOptions()
        self._opened: dict[str, DatasetSplits] = {}
        self.data = self._open_if_named(self.data_options.data)
        self.calibration = self._open_if_named(self.build_options.calibration)
        if self.data and self.data_options.split:
            self.data.split(self.data_options.split)  # raises if there is no such split

    def open(self, source: str) -> DatasetSplits:
        if not self.data_options.skip_bad:
            return open_data(source)
        if source not in self._opened:  # --skip-bad reads every file, which is worth doing only once
            self._opened[source] = open_data(source, skip_bad=True)
        return self._opened[source]

    def _open_if_named(self, source: str | None) -> DatasetSplits | None:
        return None if source is None else self.open(source)


class BundleData:
    """A bundle's data. The data set that the bundle remembers is opened only if it is needed."""

    def __init__(self, bundle: Bundle, inputs: Inputs) -> None:
        self._bundle = bundle
        self._inputs = inputs

    @cached_property
    def splits(self) -> DatasetSplits | None:
        return self._inputs.data or self.reopen(self._bundle.manifest.data)

    @cached_property
    def test_set(self) -> Dataset | None:
        """The images on which accuracy is measured, before any --limit."""
        if self.splits is None:
            return None
        return splits.for_testing(self._bundle, self.splits, self._inputs.data_options.split)

    @property
    def test_set_or_fake(self) -> Dataset:
        """The images to time on. Without data, generated ones serve to measure speed."""
        return self.test_set or open_data(FAKE).first_of()

    def reopen(self, source: str | None) -> DatasetSplits | None:
        """Open data that the bundle names. It may be missing, as bundles are copied between machines."""
        if not source:
            return None
        try:
            return self._inputs.open(source)
        except BadInput as error:
            is_missing = source not in NAMES and not Path(source).exists()
            problem = "is not on this machine." if is_missing else f"cannot be opened. {error}"
            events.warn(f"The bundle names the data {source}, which {problem}")
            return None

    def remember(self) -> None:
        """Make this the bundle's default data, if the bundle has none and this data has labels."""
        if self._bundle.manifest.data is None and self.test_set and self.test_set.targets is not None:
            self._bundle.update(data=self.test_set.source)
