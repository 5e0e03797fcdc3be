"""Opens shards as a data set. A split's shards are indexed when the split is first used."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pipeline import events
from pipeline.archives import tree
from pipeline.data.column_choice import AUTOMATIC, ColumnChoice
from pipeline.data.dataset import ALL_SPLIT, Dataset, DatasetSplits
from pipeline.data.readers import folders
from pipeline.data.shards import discovery, labelling, parquet_rows, webdataset
from pipeline.data.shards.samples import Samples


def read(source: Path, shards: list[Path], choice: ColumnChoice, *, skip_bad: bool) -> DatasetSplits:
    """`source` is the folder, the pattern or the one file that names the shards."""
    is_folder = source.is_dir()
    root = source if is_folder else Path(os.path.commonpath([shard.parent for shard in shards]))
    by_split = discovery.by_split(shards, root)
    if is_folder:
        discovery.require_whole_series(shards, skip_bad=skip_bad)
    elif len(by_split) == 1:  # like the folder of one split
        by_split = {ALL_SPLIT: next(iter(by_split.values()))}

    def datasets(split: str, paths: list[Path]) -> dict[str, Dataset]:
        samples = _samples(paths, choice, skip_bad=skip_bad)
        return labelling.datasets(samples, str(source), root, split, choice, may_divide=len(by_split) == 1)

    def read_split(split: str) -> Dataset:
        return datasets(split, by_split[split])[split]

    def has_labels(split: str) -> bool:
        with events.silenced():
            first = datasets(split, by_split[split][:1])[split]
        return first.targets is not None or not len(first)  # a shard that was left out shows nothing

    if len(by_split) == 1:
        ((split, paths),) = by_split.items()
        parts = datasets(split, paths)
        kind = folders.Unlabelled if any(part.targets is None for part in parts.values()) else DatasetSplits
        return kind(str(source), {name: partial(parts.__getitem__, name) for name in parts}, is_table=True)
    splits = list(by_split)
    if "test" in splits and not has_labels("test") and has_labels("val" if "val" in splits else "train"):
        events.note(f"Left out the test split of {source}, which has no labels.")
        splits.remove("test")
    return DatasetSplits(str(source), {split: partial(read_split, split) for split in splits}, is_table=True)


def stored_images(shards: list[Path], choice: ColumnChoice = AUTOMATIC) -> Iterator[str]:
    """Yield every image in stored order, a shard at a time."""
    discovery.require_one_kind(shards)
    for shard in shards:
        yield from (row.image for row in _samples([shard], choice, skip_bad=False).rows)


def _samples(shards: list[Path], choice: ColumnChoice, *, skip_bad: bool) -> Samples:
    read_samples = parquet_rows.read if shards[0].suffix.lower() == tree.PARQUET else webdataset.read
    return read_samples(shards, choice, skip_bad=skip_bad)
