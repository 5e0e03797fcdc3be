"""The images that a result is scored on: which are left out, what flatters them, and their record."""

import math
from typing import Any

import numpy as np

from pipeline import events
from pipeline.bundle import splits
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset, Indices
from pipeline.data.sources import FAKE
from pipeline.errors import BadInput
from pipeline.results.records import Result, Row

_MOST_CHANGED = 24  # for each row


def without_calibration(images: Dataset, calibrated_on: set[str]) -> Dataset:
    rest = images.without(calibrated_on)
    if not rest:
        raise BadInput(
            f"int8 was calibrated or judged on all of {images.describe()}, which leaves nothing to score. "
            "Name other images with --data or --calibration."
        )
    if len(rest) < len(images):
        events.note(
            f"Every row leaves out the {len(images) - len(rest):,} image(s) that calibrated or judged int8."
        )
    return rest


def remark_on(bundle: Bundle, images: Dataset) -> None:
    if images.targets is None:
        cause = "These are generated images" if images.source == FAKE else "These images have no labels"
        events.note(f"{cause}, so no accuracy was measured. For accuracy, add --data with class folders.")
        return
    trained_on = splits.recorded(bundle, splits.TRAINING, splits.INHERITED)
    judged_on = splits.recorded(bundle, splits.VALIDATION)
    if seen := sum(digest in trained_on for digest in images.digests):
        events.warn(
            f"The model was trained on {seen:,} of the {len(images):,} scored images: it is flattered."
        )
    if seen := sum(digest in judged_on for digest in images.digests):
        events.note(
            f"{seen:,} of the scored images picked the best epoch, which flatters the score a little."
        )


def warn_of_chance(result: Result, classes: int) -> None:
    best, chance = max((row.top1 for row in result.ran if row.top1 is not None), default=None), 1 / classes
    margin = max(3 * math.sqrt(chance * (1 - chance) / result.data["images"]), chance * (1 - chance) / 4)
    if best is not None and best < min(chance + margin, (1 + chance) / 2):
        events.warn(
            f"Top-1 is near chance ({chance:.1%}). Check the order of the labels, and run `pipe explain`, "
            "which tries other preprocessing."
        )


def describe(
    bundle: Bundle, images: Dataset, targets: Indices | None, rows: list[Row], reference: Row | None
) -> dict[str, Any]:
    """All that a report or a comparison needs of the data, away from the bundle."""
    changed: set[int] = set()
    for row in (row for row in rows if reference and row.top_labels):
        assert reference
        found = np.flatnonzero(np.not_equal(row.top_labels or [], reference.top_labels or []))
        changed.update(found[:: math.ceil(len(found) / _MOST_CHANGED) or 1].tolist())
    labels, paths = bundle.manifest.labels, images.images if isinstance(images.images, list) else None
    own = images.classes_for(outputs := bundle.manifest.architecture.classes)
    names = labels.names if labels else own if len(own) == outputs else None
    return {
        "source": images.source,
        "split": images.split,
        "images": len(images),
        "unreadable": images.skipped,
        "labelled": targets is not None,
        "fingerprint": images.fingerprint,
        "labels": list(names) if names else None,
        "targets": None if targets is None else targets.tolist(),
        "changed": [
            {"index": index, "digest": images.digests[index], "path": paths[index] if paths else None}
            for index in sorted(changed)
        ],
    }
