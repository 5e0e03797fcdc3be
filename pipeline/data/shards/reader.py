"""Opens shards as a data set. A split's shards are indexed when the split is first used."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from pipeline import events
from pipeline.archives import tree
from pipeline.data.column_choice import AUTOMATIC, ColumnChoice
from pipeline.data.dataset import ALL_SPLIT, Dataset, DatasetSplits
from pipeline.data.readers import folders
from pipeline.data.shards import discovery, labelling, parquet_rows, webdataset
from pipeline.data.shards.labelling import Convention
from pipeline.data.shards.samples import Samples
from pipeline.data.tabular.list_sample import NoSuchColumn
from pipeline.errors import BadInput

_MAX_SAMPLED_SHARDS = 16


def read(source: Path, shards: list[Path], choice: ColumnChoice, *, skip_bad: bool) -> DatasetSplits:
    """`source` is the folder, the pattern or the one file that names the shards."""
    is_folder = source.is_dir()
    root = source if is_folder else Path(os.path.commonpath([shard.parent for shard in shards]))
    by_split = discovery.by_split(shards, root)
    if is_folder:
        discovery.require_whole_series(shards, skip_bad=skip_bad)
        for split in by_split.keys() - {ALL_SPLIT}:
            discovery.require_one_series(by_split[split])
    else:
        for split in by_split.keys() - {ALL_SPLIT}:
            discovery.warn_of_several_series(by_split[split])
        if len(by_split) == 1:  # like the folder of one split
            by_split = {ALL_SPLIT: next(iter(by_split.values()))}

    def labelled(split: str, paths: list[Path], *, skip_bad: bool) -> labelling.Labelled:
        samples = _samples(paths, choice, skip_bad=skip_bad)
        convention = Convention() if split == "train" else training_convention()
        may_divide = len(by_split) == 1
        return labelling.datasets(
            samples, str(source), root, split, choice, convention, may_divide=may_divide
        )

    @cache
    def training_convention() -> Convention:
        """Some shards stand for a large training split, so that testing need not index them all."""
        paths = by_split.get("train")
        if not paths:
            return Convention()
        stride = math.ceil(len(paths) / _MAX_SAMPLED_SHARDS)
        with events.silenced(), suppress(BadInput):  # faults are reported when the split is used
            return labelled("train", paths[::stride], skip_bad=True).convention
        return Convention()

    def datasets(split: str, paths: list[Path], *, skip_bad: bool = skip_bad) -> dict[str, Dataset]:
        return labelled(split, paths, skip_bad=skip_bad).by_split

    def read_split(split: str) -> Dataset:
        return datasets(split, by_split[split])[split]

    def has_labels(split: str) -> bool:
        """The first shard is enough to show labels, but not their lack: it may hold one class folder."""
        paths = by_split[split]
        is_empty = False
        for count in sorted({1, len(paths)}):
            with events.silenced(), suppress(NoSuchColumn):  # faults are reported when the split is used
                images = datasets(split, paths[:count], skip_bad=True)[split]
                if images.targets is not None:
                    return True
                is_empty = not len(images)
        return is_empty

    if len(by_split) == 1:
        ((split, paths),) = by_split.items()
        parts = datasets(split, paths)
        kind = folders.Unlabelled if any(part.targets is None for part in parts.values()) else DatasetSplits
        return kind(str(source), {name: partial(parts.__getitem__, name) for name in parts}, is_table=True)
    readers = {split: partial(read_split, split) for split in by_split}
    unlabelled = [split for split in ("val", "test") if split in by_split and not has_labels(split)]
    if unlabelled and not any(has_labels(split) for split in by_split if split not in unlabelled):
        return folders.Unlabelled(str(source), readers, is_table=True)
    for split in unlabelled:
        events.note(f"Left out the {split} split of {source}, which has no labels.")
        del readers[split]
    return DatasetSplits(str(source), readers, is_table=True)


def stored_images(shards: list[Path], choice: ColumnChoice = AUTOMATIC, *, skip_bad: bool) -> Iterator[str]:
    """Yield every image in stored order, a shard at a time."""
    discovery.require_one_kind(shards)
    for shard in shards:
        yield from (row.image for row in _samples([shard], choice, skip_bad=skip_bad).rows)


def _samples(shards: list[Path], choice: ColumnChoice, *, skip_bad: bool) -> Samples:
    read_samples = parquet_rows.read if shards[0].suffix.lower() == tree.PARQUET else webdataset.read
    return read_samples(shards, choice, skip_bad=skip_bad)
