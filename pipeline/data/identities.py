"""What recognizes an image file after it was saved again, and finds its near duplicates."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline import events
from pipeline.archives import tree
from pipeline.data import near_duplicates
from pipeline.data.dataset import Dataset, Indices, map_files, short_digest
from pipeline.data.near_duplicates import NO_MATCH, SIDE
from pipeline.images.preprocessing import Pixels
from pipeline.images.reading import UnreadableImage, read_stretched

Texts = NDArray[np.str_]

MAX_IMAGES = 250_000
_DECODED_SIDE = 4 * SIDE  # changing it changes the pixel hashes of JPEG files, which bundles store
_REMEMBERED_FILES = 10_000


class Matches(NamedTuple):
    """For each image, the index of a known image, or NO_MATCH."""

    same: Indices
    """The same image, perhaps saved again, resized or in another format."""
    near: Indices
    """A near duplicate, for the images that are not the same as any."""


@dataclass(frozen=True, eq=False)
class Identities:
    """One entry in each array for each image. Bundles store these field names."""

    digests: Texts
    pixel_digests: Texts
    """A hash of the decoded pixels, or "" for a file that cannot be read."""
    names: Texts
    """The path within the data's folder."""
    groups: Texts
    thumbnails: Pixels

    @classmethod
    def of(cls, images: Dataset) -> "Identities | None":
        """Decode the images. Returns None if they are too many, or are not files and so have one form."""
        paths = images.paths
        if not paths or len(paths) > MAX_IMAGES:
            return None
        digest_of = dict(zip(paths, images.digests, strict=True))
        decoded = map_files(lambda path: _decode(path, digest_of[path]), paths)
        pixel_digests, thumbnails = zip(
            *events.track(decoded, "Looking for duplicates", len(paths)), strict=True
        )
        return cls(
            digests=np.array(images.digests),
            pixel_digests=np.array(pixel_digests),
            names=_names_of(images),
            groups=np.full(len(paths), "") if images.groups is None else images.groups,
            thumbnails=np.stack(thumbnails),
        )

    @classmethod
    def join(cls, parts: Sequence["Identities | None"]) -> "Identities | None":
        present = [vars(part) for part in parts if part]
        if not present:
            return None
        return cls(**{name: np.concatenate([part[name] for part in present]) for name in present[0]})

    @classmethod
    def load(cls, path: Path) -> "Identities":
        with np.load(path) as arrays:
            return cls(**{field.name: arrays[field.name] for field in fields(cls)})

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez_compressed(file, **vars(self))

    def __len__(self) -> int:
        return len(self.digests)

    def match(self, images: "Identities", *, wants_near: bool = True) -> Matches:
        """Find `images` among these. Without `wants_near`, the slow search is made only where it must be."""
        same = _indices_in(self.digests, images.digests)
        same = np.where(same == NO_MATCH, _indices_in(self.pixel_digests, images.pixel_digests), same)

        known_stems = _stems(self.names)
        stems = _stems(images.names)
        is_searched = same == NO_MATCH
        if not wants_near:
            is_searched &= np.isin(stems, known_stems)
        near = np.full(len(images), NO_MATCH)
        near[is_searched] = near_duplicates.find(images.thumbnails[is_searched], self.thumbnails)

        # A near duplicate under the same name is that file, converted or recompressed.
        is_converted = (near != NO_MATCH) & (known_stems[near] == stems)
        return Matches(np.where(is_converted, near, same), np.where(is_converted, NO_MATCH, near))

    def shares_group_with(self, groups: Texts) -> NDArray[np.bool_]:
        """Return whether each of these groups is also the group of one of the images."""
        is_shared: NDArray[np.bool_] = np.isin(groups, self.groups) & (groups != "")
        return is_shared

    def count_namesakes(self, images: Dataset) -> int:
        """Count the other files among `images` that have the name of one of these, but for the suffix."""
        others = images.without(set(self.digests.tolist()))
        return int(np.isin(_stems(_names_of(others)), _stems(self.names)).sum())


def _stems(names: Texts) -> Texts:
    """Return each name with no suffix."""
    return np.array([str(PurePosixPath(name).with_suffix("")) for name in names], np.str_)


def _names_of(images: Dataset) -> Texts:
    source = Path(images.source)
    root = source.parent if tree.is_file(source) else source
    return np.array([_name_within(root, path) for path in images.paths or ()], np.str_)


def _indices_in(known: Texts, wanted: Texts) -> Indices:
    index_of = {text: index for index, text in enumerate(known.tolist()) if text}
    return np.array([index_of.get(text, NO_MATCH) for text in wanted.tolist()])


def _name_within(root: Path, path: str) -> str:
    """Return a name that reveals no folder outside the data, since a model card may quote it."""
    file = PurePath(path)
    name = file.relative_to(root).as_posix() if file.is_relative_to(root) else "/".join(file.parts[-2:])
    return name.encode(errors="replace").decode()  # a name that is not UTF-8 could not be written there


@lru_cache(maxsize=_REMEMBERED_FILES)  # test images are decoded to choose them, and again to check them
def _decode(path: str, digest: str) -> tuple[str, Pixels]:
    """Return the hash of the pixels and the thumbnail. `digest` makes the cache notice a changed file."""
    try:
        image = read_stretched(path, _DECODED_SIDE)
    except UnreadableImage:  # the feed reports it, if the image is used
        return "", np.zeros((SIDE, SIDE), np.uint8)
    return short_digest(image.tobytes()), near_duplicates.thumbnail(image)
