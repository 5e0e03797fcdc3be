"""Where the images that a list names are."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from pipeline.data.dataset import ALL_SPLIT
from pipeline.data.readers import folders
from pipeline.errors import BadInput
from pipeline.images.reading import is_image_name, walk_images

_Folder = tuple[str, ...]
"""The parts of its path from the root, in their plain spelling."""
_SPLIT_FOLDER = re.compile(
    rf"((seg|images?|imgs?)[ _-]?)?(?P<split>{'|'.join(folders.SPLIT_NAMES)})"
    r"[ _-]?(images?|imgs?|set|data|jpe?g|png)?[ _-]?\d*"
)


class Finder:
    """A listed folder is matched first, and then the name in it, so that no namesake stands in for a file."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._matched: dict[tuple[str, str], dict[str, list[str]]] = {}
        self._indexes: dict[tuple[_Folder, ...], dict[str, list[str]]] = {}

    def find(self, name: str, split: str) -> str | None:
        name = name.replace("\\", "/")
        direct = os.path.normpath(f"{self._root}/{name}" if not name.startswith("/") else name)
        if is_image_name(direct.rpartition(os.sep)[2]) and "\0" not in name and os.path.isfile(direct):  # noqa: PTH113 (for a million files)
            return direct
        folder, _, last = _plain(name).rpartition("/")
        if (folder, split) not in self._matched:
            self._matched[folder, split] = self._index(self._folders_for(folder, split))
        found = self._matched[folder, split].get(last, [])
        if len(found) > 1:
            raise BadInput(f"The listed '{name}' could be {found[0]} or {found[1]}. List it with its folder.")
        return next(iter(found), None)

    def missing(self, name: str) -> str:
        """A path for it all the same, so that it is named or skipped as any unreadable file is."""
        return str(self._root / name.replace("\\", "/").replace("\0", ""))

    def namesake(self, name: str) -> str | None:
        """An image of that name, in whatever folder."""
        return next(iter(self._all_names.get(_plain(name).rpartition("/")[2], [])), None)

    def _folders_for(self, folder: str, split: str) -> tuple[_Folder, ...]:
        listed = tuple(part for part in folder.split("/") if part not in ("", ".", ".."))
        if listed and listed in self._images:
            return (listed,)
        if deeper := self._by_ending.get(listed):
            if split == ALL_SPLIT:
                return tuple(deeper)
            above = {each: _split_above(each[: len(each) - len(listed)]) for each in deeper}
            own = tuple(each for each in deeper if above[each] == split)
            return own or tuple(each for each in deeper if not above[each])
        # The list was made higher up, or on another machine.
        for ending in (listed[at:] for at in range(1, len(listed)) if listed[at:] in self._images):
            return (ending,)
        if listed[-1:] == (_plain(self._root.name),) and () in self._images:
            return ((),)
        is_foreign = () in self._images or re.match("/|[a-z]:", folder) is not None
        return (
            tuple(self._images)
            if is_foreign and len(self._images) == 1 and not _split_above(*self._images)
            else ()
        )

    def _index(self, among: tuple[_Folder, ...]) -> dict[str, list[str]]:
        """By name with and without the suffix, since contests list bare ids."""
        if among not in self._indexes:
            found: dict[str, list[str]] = {}
            for path in (path for folder in among for path in self._images[folder]):
                name = _plain(path.rpartition(os.sep)[2])
                found.setdefault(name, []).append(path)
                found.setdefault(name.rpartition(".")[0], []).append(path)
            self._indexes[among] = found
        return self._indexes[among]

    @functools.cached_property
    def _all_names(self) -> dict[str, list[str]]:
        return self._index(tuple(self._images))

    @functools.cached_property
    def _images(self) -> dict[_Folder, list[str]]:
        by_parent = defaultdict(list)
        for path in walk_images(self._root):
            by_parent[path.rpartition(os.sep)[0]].append(path)
        found: dict[_Folder, list[str]] = {}
        for parent, paths in by_parent.items():
            found.setdefault(tuple(map(_plain, Path(parent).relative_to(self._root).parts)), []).extend(paths)
        return found

    @functools.cached_property
    def _by_ending(self) -> dict[_Folder, list[_Folder]]:
        found = defaultdict(list)
        for folder in self._images:
            for at in range(len(folder) + 1):
                found[folder[at:]].append(folder)
        return found


def _split_above(folder: _Folder) -> str | None:
    """The outermost, since a class may be called "train"."""
    found = next(filter(None, map(_SPLIT_FOLDER.fullmatch, folder)), None)
    return folders.SPLIT_NAMES[found["split"]] if found else None


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold().replace("\\", "/")
