"""One row's results for each class, and the images whose label it changed."""

import base64
import io
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from pipeline import events
from pipeline.data import downloads
from pipeline.data.dataset import content_digest
from pipeline.data.sources import open_data
from pipeline.errors import PipeError
from pipeline.images.reading import read_stretched
from pipeline.results.fields import ChangedImage
from pipeline.results.records import Result, Row

_MAX_LISTED_CLASSES = 20
_MAX_MATRIX_CLASSES = 12
_MAX_THUMBNAILS = 24
_THUMBNAIL_SIZE = 112


def row_to_detail(result: Result) -> Row | None:
    """Return a lost row, or else the recommended one if it changes labels, or the one that changes most."""
    pick = result.ship["throughput"] if result.ship else None
    recommended_id = pick["row"] if pick else None

    def priority(row: Row) -> tuple[bool, bool, float, bool]:
        is_recommended = row.id == recommended_id
        agreement = row.agreement or 0
        return row.verdict == "lost", is_recommended and agreement != 1, -agreement, is_recommended

    return max((row for row in result.ran if row.top_labels), key=priority, default=None)


def recalls(result: Result, row: Row) -> dict[str, Any] | None:
    """Return each class's recall. Of many classes, only those that lost the most, and then the weakest."""
    correct = result.marks(row)
    reference_correct = result.marks(result.row(result.reference) or row)
    if correct is None or reference_correct is None:
        return None
    targets = np.array(result.data["targets"])
    counts = np.bincount(targets)
    hits = np.bincount(targets, weights=correct)
    reference_hits = np.bincount(targets, weights=reference_correct)
    regressed_classes = row.comparison.get("ruined_classes") if row.comparison else None
    regressed = {regressed_class["index"] for regressed_class in regressed_classes or ()}

    def worst_first(index: int) -> tuple[bool, float, float, int]:
        change = hits[index] - reference_hits[index]
        return index not in regressed, change, hits[index] / counts[index], -counts[index]

    present = np.flatnonzero(counts).tolist()
    listed = present
    if len(present) > _MAX_LISTED_CLASSES:
        listed = sorted(present, key=worst_first)[:_MAX_LISTED_CLASSES]
    classes = [
        {
            "label": result.label(index),
            "images": int(counts[index]),
            "is_regressed": index in regressed,
            "recall": hits[index] / counts[index],
            "reference": reference_hits[index] / counts[index],
        }
        for index in listed
    ]
    return {"classes": classes, "total": len(present)}


def confusions(result: Result, row: Row) -> dict[str, Any] | None:
    """Return the confusion matrix, or for many classes the most frequent confusions."""
    targets = result.data.get("targets")
    if not targets or not row.top_labels:
        return None
    counts = Counter(zip(targets, row.top_labels, strict=True))
    totals = Counter(targets)
    indices = sorted({*targets, *row.top_labels})
    if len(indices) > _MAX_MATRIX_CLASSES:
        mistakes = [
            (result.label(target), result.label(predicted), count, totals[target])
            for (target, predicted), count in counts.most_common()
            if target != predicted
        ]
        return {"worst": mistakes[:_MAX_LISTED_CLASSES]}
    matrix = []
    for target in sorted(totals):
        line = [counts[target, predicted] for predicted in indices]
        matrix.append((target, result.label(target), [(count, count / totals[target]) for count in line]))
    return {"columns": indices, "matrix": matrix}


def changed_images(result: Result, row: Row) -> list[dict[str, Any]]:
    """Return a thumbnail and the labels of some images on which the row disagrees with the reference."""
    reference = result.row(result.reference)
    if not reference or not reference.top_labels or not row.top_labels:
        return []
    before = reference.top_labels
    after = row.top_labels
    targets = result.data.get("targets")
    changed = [
        image for image in result.data.get("changed") or () if before[image["index"]] != after[image["index"]]
    ]
    changed = changed[:_MAX_THUMBNAILS]
    pictures = _pictures_from_files(changed) | _pictures_from_arrays(result, changed)

    thumbnails = []
    for image in changed:
        index = image["index"]
        path = str(image["path"] or f"image {index}").replace("\\", "/")
        picture = pictures.get(image["digest"])
        thumbnails.append(
            {
                "name": path.rpartition("/")[2],
                "picture": _as_data_url(picture) if picture else None,
                "before": result.label(before[index]),
                "after": result.label(after[index]),
                "truth": result.label(targets[index]) if targets else None,
            }
        )
    return thumbnails


def _pictures_from_files(changed: list[ChangedImage]) -> dict[str, Image.Image]:
    """Return the pictures by their hashes. A file that has changed since it was evaluated is left out."""
    pictures = {}
    for image in changed:
        with suppress(OSError, PipeError):
            if image["path"] and content_digest(image["path"]) == image["digest"]:
                pictures[image["digest"]] = read_stretched(image["path"], min_side=_THUMBNAIL_SIZE)
    return pictures


def _pictures_from_arrays(result: Result, changed: list[ChangedImage]) -> dict[str, Image.Image]:
    """Return the pictures of a data set such as CIFAR by their hashes, unless it would need a download."""
    source = result.data["source"]
    digests = {image["digest"] for image in changed if not image["path"]}
    if not digests or (source in downloads.SETS and not downloads.is_cached(source)):
        return {}
    pictures = {}
    with suppress(OSError, PipeError), events.silenced():
        dataset = open_data(source).split(result.data["split"])
        for index, digest in enumerate(dataset.digests):
            if digest in digests:
                pictures[digest] = Image.fromarray(np.asarray(dataset.images[index]))
    return pictures


def _as_data_url(picture: Image.Image) -> dict[str, Any]:
    picture.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    is_tiny = max(picture.size) < _THUMBNAIL_SIZE
    image_format = "png" if is_tiny else "jpeg"
    buffer = io.BytesIO()
    picture.save(buffer, image_format, quality=80)
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return {"url": f"data:image/{image_format};base64,{encoded}", "is_tiny": is_tiny}
