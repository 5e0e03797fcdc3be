"""Finds the shards that a folder or a pattern names, and the split of each."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from pipeline import events
from pipeline.archives import parquet, tars, tree
from pipeline.data.dataset import ALL_SPLIT
from pipeline.data.readers import folders
from pipeline.data.tabular.image_list import split_of
from pipeline.errors import BadInput
from pipeline.images.reading import is_hidden, is_image_name, walk_images, walk_visible

_BRACES = re.compile(r"\{(?:(?P<first>[0-9]+)\.\.(?P<last>[0-9]+)|(?P<choices>[^{}]*,[^{}]*))\}")
_NUMBERED = re.compile(r"(?P<series>.*)-[0-9]+-of-(?P<count>[0-9]+)")
_SUFFIXES = (*tree.SUFFIXES, *tars.COMPRESSED_SUFFIXES)
_MAX_NAMES = 10**6
_MAX_ILLUSTRATIONS = 5  # a data set's card may have a picture or two


def is_pattern(source: str) -> bool:
    has_wildcards = bool(_BRACES.search(source)) or glob.escape(source) != source
    return has_wildcards and not os.path.exists(source)  # noqa: PTH110 (pathlib raises on a long name)


def matching(pattern: str, *, skip_bad: bool) -> list[Path]:
    """Return the shards that a pattern names. Each name that its braces give should match one."""
    shards = []
    missing = []
    names = list(islice(_expand_braces(pattern), _MAX_NAMES + 1))
    if len(names) > _MAX_NAMES:
        raise BadInput(f"{pattern} gives more than {_MAX_NAMES:,} names. Check its ranges.")
    for name in names:
        matches = [name] if Path(name).exists() else glob.glob(name, recursive=True)  # noqa: PTH207
        named = [Path(match) for match in sorted(matches) if is_shard_name(match) and Path(match).is_file()]
        if not named:
            missing.append(name)
        shards += named
    if not shards:
        raise BadInput(f"No tar, zip or Parquet file matches {pattern}. Check the pattern, or name a folder.")
    if missing:
        _report_missing(
            f"{len(missing):,} shard(s) of {pattern} are missing, such as {missing[0]}.", skip_bad=skip_bad
        )
    if "*" in pattern:  # other patterns say how many shards they mean
        for problem in _gaps_in_series(_rest_of_their_series(shards)):
            events.warn(f"{problem} Unless you mean to use a part, download the rest.")
    return list(dict.fromkeys(shards))


def _rest_of_their_series(shards: list[Path]) -> list[Path]:
    """Return every shard on the disk that is in a series with one of these. A pattern may name just some."""
    series = {(shard.parent, _series_of(shard), shard.suffix) for shard in shards}
    patterns = [(folder, f"{name}{suffix}") for folder, name, suffix in series if name]
    return sorted(path for folder, pattern in patterns for path in folder.glob(pattern))


def _series_of(shard: Path) -> str | None:
    """Return the pattern of a numbered shard's series, without the suffix."""
    match = _NUMBERED.match(shard.stem)
    return f"{glob.escape(match['series'])}-*-of-{match['count']}*" if match else None


def _report_missing(problem: str, *, skip_bad: bool) -> None:
    if not skip_bad:
        raise BadInput(f"{problem} Download the rest, or use those that are there with --skip-bad.")
    events.warn(problem)


def in_folder(root: Path) -> list[Path]:
    """Return the shards at any depth. There are none if the folder's data is its image files."""
    images = list(islice(walk_images(root), _MAX_ILLUSTRATIONS + 1))
    if len(images) > _MAX_ILLUSTRATIONS:
        return []
    shards = []
    for parent, names in walk_visible(root):
        shards += [Path(parent, name) for name in names if is_shard_name(name)]
    shards = [shard for shard in shards if shard.name != "metadata.parquet"]  # it only lists image files
    plain_tars = {shard for shard in shards if shard.suffix == tree.TAR}
    shards = [shard for shard in shards if shard.with_suffix("") not in plain_tars]  # gunzip -k leaves both
    if images and shards:
        is_in_place = all(shard.suffix.lower() in (tree.TAR, tree.PARQUET) for shard in shards)
        if not is_in_place or folders.has_classes(root) or not any(map(_holds_images, shards)):
            return []
        events.warn(f"Reading the shards in {root}, and not its {len(images)} image file(s).")
    return shards


def _holds_images(shard: Path) -> bool:
    """A checkpoint such as best.pth.tar, or a table of results, only has a shard's suffix."""
    with suppress(BadInput):  # a compressed tar
        if shard.suffix.lower() == tree.TAR:
            return any(is_image_name(name.rpartition("/")[2]) for name in tree.index(shard).members)
        with suppress(*parquet.errors()), parquet.open_file(shard) as table:
            return bool(parquet.image_columns(table.schema_arrow))
    return False


def by_split(shards: list[Path], root: Path) -> dict[str, list[Path]]:
    """Group the shards by the split that a folder under `root` names, or else their own names."""
    require_one_kind(shards)
    grouped = defaultdict(list)
    subsets = defaultdict(set)
    for shard in shards:
        split, subset = split_and_subset(shard, root)
        grouped[split].append(shard)
        subsets[split].add(subset)
    for split, names in subsets.items():
        if split != ALL_SPLIT and len(names) > 1:
            raise BadInput(
                f"{root} has {split} shards of several data sets, in {', '.join(sorted(names))}. Name the "
                "folder of one."
            )
    if len(grouped) > 1 and ALL_SPLIT in grouped:
        others = grouped.pop(ALL_SPLIT)
        events.warn(
            f"Left out {len(others):,} shard(s) such as {others[0]}, whose names give no split. The splits "
            "must be called train, val and test."
        )
    return dict(grouped)


def require_one_kind(shards: list[Path]) -> None:
    for shard in shards:
        if shard.name.lower().endswith(tars.COMPRESSED_SUFFIXES):
            raise tars.compressed(shard)
        if shard.suffix.lower() != shards[0].suffix.lower():
            raise BadInput(
                f"{shards[0]} and {shard} are of different kinds. Name one file, or a pattern such as "
                f"'{shard.parent / '*'}{shard.suffix}'."
            )


def require_whole_series(shards: list[Path], *, skip_bad: bool) -> None:
    """Check that a folder has every shard that names such as train-00000-of-00003 promise."""
    for problem in _gaps_in_series(shards):
        _report_missing(problem, skip_bad=skip_bad)


def _gaps_in_series(shards: list[Path]) -> Iterator[str]:
    series = defaultdict(list)
    for shard in shards:
        match = _NUMBERED.match(shard.stem)
        if match:
            series[shard.parent / match["series"], int(match["count"])].append(shard)
    for (name, count), present in series.items():
        if len(present) < count:
            yield f"Only {len(present):,} of the {count:,} shards {name}-* are there."


def require_one_series(shards: list[Path]) -> None:
    """Check that a split is not test-* and test_ood-* together, or an old download and a new one."""
    problem = _several_series(shards)
    if problem:
        raise BadInput(f"{problem} Name the shards to use with a pattern, or move the others away.")


def warn_of_several_series(shards: list[Path]) -> None:
    problem = _several_series(shards)
    if problem:
        events.warn(f"{problem} They are read as one. To use only one of them, narrow the pattern.")


def _several_series(shards: list[Path]) -> str | None:
    series = sorted(set(filter(None, map(_series_of, shards))))
    if len(series) < 2:
        return None
    return f"{shards[0].parent} has several series of shards for one split: {', '.join(series)}."


def is_shard_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not is_hidden(Path(name).name)


def split_and_subset(shard: Path, root: Path) -> tuple[str, str]:
    """The subset is the folder that holds the splits, such as that of one of Hugging Face's configs."""
    parts = shard.parent.relative_to(root).parts
    for depth, part in enumerate(parts):
        split = folders.split_like(part)
        if split:
            return split, "/".join(parts[:depth]) or "."
    return split_of(shard), "/".join(parts) or "."


def _expand_braces(pattern: str) -> Iterator[str]:
    """Expand {000..009} and {train,val} as a shell does."""
    match = _BRACES.search(pattern)
    if match is None:
        yield pattern
        return
    if match["choices"]:
        words = iter(match["choices"].split(","))
    else:
        first, last = sorted((int(match["first"]), int(match["last"])))
        words = (str(number).zfill(len(match["first"])) for number in range(first, last + 1))
    for word in words:
        yield from _expand_braces(pattern[: match.start()] + word + pattern[match.end() :])
