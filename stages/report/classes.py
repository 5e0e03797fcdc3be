"""One row's results class by class, and the images whose label it changed."""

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
from pipeline.images.reading import read_image
from pipeline.results.records import Result, Row

_MOST_CLASSES = 20
_MOST_IN_A_MATRIX = 12
_MOST_THUMBNAILS = 24
_SIDE = 112


def subject(result: Result) -> Row | None:
    """A lost row, or else the one to ship if it changes labels, or the furthest off."""
    shipped = ((result.ship or {}).get("throughput") or {}).get("row")
    scored = [row for row in result.ran if row.top_labels]
    return min(
        scored,
        key=lambda r: (
            r.verdict != "lost",
            r.id != shipped or r.agreement == 1,
            r.agreement or 0,
            r.id != shipped,
        ),
        default=None,
    )


def recalls(result: Result, row: Row) -> dict[str, Any] | None:
    """With many classes, those that lost the most, and then the weakest."""
    reference, after = result.row(result.reference) or row, result.marks(row)
    if after is None or (before := result.marks(reference)) is None:
        return None
    targets = np.array(result.data["targets"])
    counts = np.bincount(targets)
    old, new = (np.bincount(targets, weights=marks) for marks in (before, after))
    present = np.flatnonzero(counts).tolist()
    ruined = {each["index"] for each in (row.comparison or {}).get("ruined_classes") or ()}
    worst = sorted(
        present, key=lambda at: (at not in ruined, new[at] - old[at], new[at] / counts[at], -counts[at])
    )
    classes = [
        {"label": result.label(at), "images": int(counts[at]), "ruined": at in ruined}
        | {"recall": new[at] / counts[at], "reference": old[at] / counts[at]}
        for at in (present if len(present) <= _MOST_CLASSES else worst[:_MOST_CLASSES])
    ]
    return {"classes": classes, "of": len(present)}


def confusions(result: Result, row: Row) -> dict[str, Any] | None:
    if not (targets := result.data.get("targets")) or not row.top_labels:
        return None
    counts, totals = Counter(zip(targets, row.top_labels, strict=True)), Counter(targets)
    seen = sorted({*targets, *row.top_labels})
    if len(seen) > _MOST_IN_A_MATRIX:
        wrong = [(pair, count) for pair, count in counts.most_common() if pair[0] != pair[1]][:_MOST_CLASSES]
        return {
            "worst": [
                (result.label(truth), result.label(said), count, totals[truth])
                for (truth, said), count in wrong
            ]
        }
    lines = [
        (
            truth,
            result.label(truth),
            [(counts[truth, said], counts[truth, said] / totals[truth]) for said in seen],
        )
        for truth in sorted(totals)
    ]
    return {"columns": seen, "matrix": lines}


def changed_images(result: Result, row: Row) -> list[dict[str, Any]]:
    reference, targets = result.row(result.reference), result.data.get("targets")
    if not (reference and reference.top_labels and row.top_labels):
        return []
    before, after = reference.top_labels, row.top_labels
    listed = [
        each for each in result.data.get("changed") or () if before[each["index"]] != after[each["index"]]
    ]
    listed = listed[:_MOST_THUMBNAILS]
    pictures = _pictures(result, listed)
    return [
        {
            "name": str(each["path"] or f"image {each['index']}").replace("\\", "/").rpartition("/")[2],
            "picture": _inline(pictures[each["digest"]]) if each["digest"] in pictures else None,
            "before": result.label(before[each["index"]]),
            "after": result.label(after[each["index"]]),
            "truth": result.label(targets[each["index"]]) if targets else None,
        }
        for each in listed
    ]


def _pictures(result: Result, listed: list[dict[str, Any]]) -> dict[str, Image.Image]:
    """By their hashes, so that a file that has changed since is not shown in the place of the scored one."""
    found = {}
    for each in (each for each in listed if each["path"]):
        with suppress(OSError, PipeError):
            if content_digest(each["path"]) == each["digest"]:
                found[each["digest"]] = read_image(each["path"], enough=_SIDE)
    is_at_hand = result.data["source"] not in downloads.SETS or downloads.is_cached(result.data["source"])
    if is_at_hand and (wanted := {each["digest"] for each in listed if not each["path"]}):
        with suppress(OSError, PipeError), events.silenced():
            images = open_data(result.data["source"]).split(result.data["split"])
            places = {digest: at for at, digest in enumerate(images.digests) if digest in wanted}
            found |= {digest: Image.fromarray(np.asarray(images.images[at])) for digest, at in places.items()}
    return found


def _inline(picture: Image.Image) -> dict[str, Any]:
    picture.thumbnail((_SIDE, _SIDE))
    is_tiny, buffer = max(picture.size) < _SIDE, io.BytesIO()
    picture.save(buffer, kind := "png" if is_tiny else "jpeg", quality=80)
    return {
        "url": f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}",
        "is_tiny": is_tiny,
    }
