"""Finds the class names that a training script or an exporter stored in a model's file."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pipeline.data.labels import Labels, is_number

_KEYS = (
    *("labels", "names", "classes", "class_names", "classnames", "class_labels", "label_names", "categories"),
    *("id2label", "idx_to_class", "class_to_idx", "label2id"),
)
_IMAGENET_CLASSES = 1000


def labels_in(entries: Mapping[Any, Any]) -> Labels | None:
    """Return the names under the first usual key that holds some."""
    by_key = {str(key).lower(): value for key, value in entries.items()}
    for key in _KEYS:
        names = _names_in(parse(by_key.get(key)))
        if len(names) > 1:
            return Labels(names, _imagenet_synsets(names))
    return None


def parse(value: Any) -> Any:
    """Return what a text stands for as JSON or as a Python literal, or else the value itself."""
    if isinstance(value, str):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return read(value)
    return value


def _names_in(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        separator = next((mark for mark in "\n;" if mark in value.strip()), ",")
        value = [name.strip() for name in value.strip().split(separator)]
    if isinstance(value, dict):
        value = _in_order(value)
    if not isinstance(value, list | tuple) or not all(isinstance(name, str | int) for name in value):
        return ()
    return tuple(map(str, value))


def _in_order(mapping: dict[Any, Any]) -> list[Any]:
    """Return the names of a mapping from index to name, or from name to index, if no index is missing."""
    if all(isinstance(index, int) for index in mapping.values()) and all(
        isinstance(name, str) for name in mapping
    ):
        mapping = {index: name for name, index in mapping.items()}
    by_index = {int(index): name for index, name in mapping.items() if is_number(str(index))}
    return [by_index.get(index) for index in range(len(mapping))]


def _imagenet_synsets(names: tuple[str, ...]) -> tuple[str, ...] | None:
    """Return ImageNet's synsets if these are its classes, so that folders named by synset still match."""
    if len(names) != _IMAGENET_CLASSES or not re.match(r"tench.*\ngoldfish", "\n".join(names[:2]), re.I):
        return None
    from timm.data import ImageNetInfo

    return tuple(ImageNetInfo("imagenet-1k").label_names())
