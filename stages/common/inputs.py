"""The data that a command works on: what the user named, or else what the bundle remembers."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pipeline import events
from pipeline.bundle import splits
from pipeline.bundle.manifest import Manifest
from pipeline.bundle.store import Bundle
from pipeline.data.column_choice import AUTOMATIC, ColumnChoice, ColumnError
from pipeline.data.dataset import Dataset, DatasetSplits
from pipeline.data.sources import FAKE, NAMES, is_table_file, open_data
from pipeline.errors import BadInput
from stages.common.options import BuildOptions, DataOptions


class Inputs:
    """The user's options, with the data that they name already open, so that a typo fails early."""

    def __init__(self, data: DataOptions | None = None, build: BuildOptions | None = None) -> None:
        self.data_options = data or DataOptions()
        self.build_options = build or BuildOptions()
        self._opened: dict[tuple[str, ColumnChoice], DatasetSplits] = {}
        self._bundle_source: str | None = None
        self._bundle_columns = AUTOMATIC
        with suppress(ColumnError):  # the bundle may remember the columns
            self._open_named()

    def use_columns_of(self, manifest: Manifest) -> None:
        """Read the bundle's own data from the columns that it remembers, even where --data names it."""
        self._bundle_source = manifest.data
        self._bundle_columns = manifest.columns
        if not (self.data_options.data or manifest.data):
            self.data_options.columns.refuse("there is no --data")
        self._open_named()
        if manifest.columns.label_column and self.data and self.data.is_table and not self.data.columns:
            events.note(
                f"The bundle's own data is read with {manifest.columns.as_flags()}, and {self.data.source} "
                "is not. If it has the same columns, add that."
            )

    def open(self, source: str) -> DatasetSplits:
        key = source, self._columns_for(source)
        if key not in self._opened:
            self._opened[key] = open_data(*key, skip_bad=self.data_options.skip_bad)
        return self._opened[key]

    def _columns_for(self, source: str) -> ColumnChoice:
        """The column flags apply to the data, and to --calibration if that is a table too."""
        is_the_data = source == (self.data_options.data or self._bundle_source)
        columns = self.data_options.columns if is_the_data or is_table_file(source) else AUTOMATIC
        is_the_bundles = os.path.realpath(os.path.expanduser(source)) == self._bundle_source  # noqa: PTH111
        return self._bundle_columns | columns if is_the_bundles else columns

    def _open_named(self) -> None:
        self.data = self._open_if_named(self.data_options.data)
        self.calibration = self._open_if_named(self.build_options.calibration)
        if self.data and self.data_options.split:
            self.data.split(self.data_options.split)  # raises if there is no such split

    def _open_if_named(self, source: str | None) -> DatasetSplits | None:
        return None if source is None else self.open(source)


class BundleData:
    """A bundle's data. The data set that the bundle remembers is opened only if it is needed."""

    def __init__(self, bundle: Bundle, inputs: Inputs) -> None:
        self._bundle = bundle
        self._inputs = inputs
        inputs.use_columns_of(bundle.manifest)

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
            if self._inputs.data_options.columns and self._inputs.data is None:
                raise  # the user named columns of this data, so it is not optional
            is_missing = source not in NAMES and not Path(source).exists()
            problem = "is not on this machine." if is_missing else f"cannot be opened. {error}"
            events.warn(f"The bundle names the data {source}, which {problem}")
            return None

    def remember(self) -> None:
        """Make this the bundle's default data, if the bundle has none and this data has labels."""
        if self._bundle.manifest.data is None and self.test_set and self.test_set.targets is not None:
            assert self.splits is not None
            self._bundle.update(data=self.test_set.source, columns=self.splits.columns)
