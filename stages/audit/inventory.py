"""Every readable image of every split, in one sequence."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from pipeline import events
from pipeline.audit.alignment import SIDE
from pipeline.data.dataset import Dataset, DatasetSplits, map_files, short_digest
from pipeline.errors import BadInput
from pipeline.images.preprocessing import Pixels
from pipeline.images.reading import UnreadableImage, read_stretched
from stages.audit.records import Unreadable

_DECODED_SIDE = 4 * SIDE


@dataclass(frozen=True)
class Entry:
    name: str
    split: str
    label: str | None
    group: str
    """Its subject, or "" if it has none."""
    source: str | Pixels
    digest: str
    """A hash of its pixels, perhaps at a reduced scale."""

    def picture(self, min_side: int | None = None) -> Image.Image:
        return _picture(self.source, min_side)


@dataclass(frozen=True)
class Inventory:
    entries: list[Entry]
    thumbnails: Pixels
    parts: list[Dataset]
    """The readable images of each split, in the order of `entries`."""
    unreadable: list[Unreadable]

    @classmethod
    def of(cls, data: DatasetSplits, limit: int | None) -> "Inventory":
        entries = []
        thumbnails = []
        parts = []
        unreadable = []
        for split in data.readers:
            images = data.split(split).sample(limit)
            readable = []
            decoded = map_files(_decode, images.paths) if images.paths else map(_decode, images.images)
            for index, outcome in enumerate(events.track(decoded, f"Reading {split}", len(images))):
                if isinstance(outcome, UnreadableImage):
                    unreadable.append(Unreadable(outcome.name, outcome.single_image_message))
                    continue
                digest, thumbnail = outcome
                entries.append(_entry(images, index, digest))
                thumbnails.append(thumbnail)
                readable.append(index)
            if readable:
                parts.append(images.take(np.array(readable)))
        if not entries:
            raise BadInput(f"No image of {data.source} can be read. {unreadable[0].error}")
        return cls(entries, np.stack(thumbnails), parts, unreadable)


def _entry(images: Dataset, index: int, digest: str) -> Entry:
    source = images.images[index]
    return Entry(
        name=source if isinstance(source, str) else f"{images.split}/{index}",
        split=images.split,
        label=None if images.targets is None else images.classes[images.targets[index]],
        group="" if images.groups is None else str(images.groups[index]),
        source=source,
        digest=digest,
    )


def _picture(source: str | Pixels, min_side: int | None) -> Image.Image:
    return read_stretched(source, min_side) if isinstance(source, str) else Image.fromarray(source)


def _decode(source: str | Pixels) -> tuple[str, Pixels] | UnreadableImage:
    try:
        picture = _picture(source, _DECODED_SIDE)
    except UnreadableImage as error:
        return error
    thumbnail = picture.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=3)
    return short_digest(picture.tobytes()), np.asarray(thumbnail)
