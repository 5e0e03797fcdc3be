"""Finds what the class numbers in shards stand for, in the files that lie beside the shards."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline import events
from pipeline.archives import tree
from pipeline.data.labels import is_number
from pipeline.data.readers import folders
from pipeline.data.tabular import label_files
from pipeline.errors import BadInput

_LABEL_FILE = re.compile(r"(classes|class_?names|labels|label_?names)\.(txt|json)", re.IGNORECASE)
_INFO_FILE = re.compile(r"(_|dataset_)?infos?\.json|readme\.md", re.IGNORECASE)
_NAME_KEYS = ("names", "classes", "class_names", "classnames", "labels", "id2label")
_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\n---", re.DOTALL)
_SHARD_FOLDERS = ("data", "shards")
_MAX_MB = 100


def beside(shard: Path, root: Path, column: str) -> tuple[str, ...] | None:
    """Return the names for a column of numbers from the nearest file that has any."""
    for folder in _folders(shard, root):
        names = sorted(entry.name for entry in tree.entries(folder) if not entry.is_folder)
        for name in (*filter(_LABEL_FILE.fullmatch, names), *filter(_INFO_FILE.fullmatch, names)):
            classes = _read(folder / name, shard, column)
            if classes:
                events.note(f"Taking the class names from {folder / name}.")
                return classes
    card = root.parent / "README.md"  # that of a data set, one of whose configs was named
    if shard.suffix.lower() == tree.PARQUET and card.is_file():
        configs = [info for info in _card_infos(card) if info.get("config_name") == root.name]
        return _names_in(configs, column)
    return None


def _folders(shard: Path, root: Path) -> Iterator[Path]:
    if shard.suffix.lower() != tree.PARQUET:
        yield shard
    for folder in shard.parents:
        yield folder
        is_part = folders.split_like(folder.name) or folder.name.lower() in _SHARD_FOLDERS
        if root.is_relative_to(folder) and not is_part:
            return


def _read(path: Path, shard: Path, column: str) -> tuple[str, ...] | None:
    if _LABEL_FILE.fullmatch(path.name):
        labels = label_files.read_labels(path)
        return labels.synsets or labels.names
    if path.suffix.lower() == ".md":
        infos = _card_infos(path)
        subfolders = shard.relative_to(path.parent).parts
        return _names_in([info for info in infos if info.get("config_name") in subfolders] or infos, column)
    try:
        return _names_in(json.loads(tree.read_text(path, _MAX_MB)), column)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON ({error}). Correct it, or remove it.") from error


def _card_infos(path: Path) -> list[dict[str, Any]]:
    """Return the `dataset_info` of each config in a data set's card."""
    import yaml

    match = _FRONT_MATTER.match(tree.read_text(path, _MAX_MB))
    try:
        card = yaml.load(match[1], yaml.BaseLoader) if match else None  # all text, so 'no' is a name
    except (yaml.YAMLError, RecursionError) as error:
        raise BadInput(f"The YAML at the top of {path} cannot be read. Correct it, or remove it.") from error
    infos = card.get("dataset_info") if isinstance(card, dict) else None
    return [info for info in (infos if isinstance(infos, list) else [infos]) if isinstance(info, dict)]


def _names_in(document: Any, column: str) -> tuple[str, ...] | None:
    """Return the list of names at any depth, provided that there is only one."""
    candidates = set(_name_lists(document, column))
    return candidates.pop() if len(candidates) == 1 else None


def _name_lists(node: Any, column: str) -> Iterator[tuple[str, ...]]:
    if isinstance(node, list):
        for child in node:
            yield from _name_lists(child, column)
    if not isinstance(node, dict) or ("dtype" in node and node.get("name", column) != column):
        return
    features = node.get("features")
    if isinstance(features, dict) and column in features:
        yield from _name_lists(features[column], column)
        return
    for key, child in node.items():
        names = _as_names(child) if key in _NAME_KEYS else None
        yield from [names] if names else _name_lists(child, column)


def _as_names(node: Any) -> tuple[str, ...] | None:
    if isinstance(node, dict) and all(map(is_number, node)):
        node = [node.get(str(number)) for number in range(len(node))]
    is_list = isinstance(node, list) and all(isinstance(name, str) for name in node)
    return tuple(node) if is_list else None
