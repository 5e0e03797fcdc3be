"""Finds the image files that a list names."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from pipeline.archives import tree
from pipeline.data.dataset import ALL_SPLIT
from pipeline.data.readers import folders
from pipeline.errors import BadInput
from pipeline.images.reading import is_image_name, walk_images

_Folder = tuple[str, ...]
"""The normalized parts of a folder's path, relative to the root."""
_NameIndex = dict[str, list[str]]
"""Image paths by normalized file name, both with and without the suffix, since contests list bare ids."""

_ROOT: _Folder = ()


class ImageFinder:
    """Matches a listed path's folder first and its file name second.

    So a missing image is never replaced by a file of the same name in another folder.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._archive = tree.archive_of(root)
        self._index_by_listed_folder: dict[tuple[str, str], _NameIndex] = {}
        self._index_by_folders: dict[tuple[_Folder, ...], _NameIndex] = {}

    def find(self, name: str, split: str) -> str | None:
        """Return the path of a listed image, or None if it is missing."""
        name = name.replace("\\", "/")
        direct = os.path.normpath(name if name.startswith("/") else f"{self._root}/{name}")
        could_be_image = is_image_name(direct.rpartition(os.sep)[2]) and "\0" not in name
        leaves_archive = self._archive and not direct.startswith(f"{self._archive}{os.sep}")
        if could_be_image and not leaves_archive and tree.is_file(direct):
            return direct
        folder, _, file_name = _normalize(name).rpartition("/")
        if (folder, split) not in self._index_by_listed_folder:
            self._index_by_listed_folder[folder, split] = self._index(self._folders_to_search(folder, split))
        paths = self._index_by_listed_folder[folder, split].get(file_name, [])
        if len(paths) > 1:
            raise BadInput(f"The listed '{name}' could be {paths[0]} or {paths[1]}. List it with its folder.")
        return paths[0] if paths else None

    def find_anywhere(self, name: str) -> str | None:
        """Return an image with this file name, in any folder."""
        paths = self._index_of_all.get(_normalize(name).rpartition("/")[2])
        return paths[0] if paths else None

    def path_of_missing(self, name: str) -> str:
        """Return a path for a missing image, so that it is reported or skipped like any unreadable file."""
        name = name.replace("\\", "/").replace("\0", "")
        return f"{self._root}{os.sep}{name}" if self._archive else str(self._root / name)

    def _folders_to_search(self, listed_folder: str, split: str) -> tuple[_Folder, ...]:
        listed = tuple(part for part in listed_folder.split("/") if part not in ("", ".", ".."))
        if listed and listed in self._images:
            return (listed,)
        deeper = self._folders_by_ending.get(listed)
        if deeper:
            return _within_split(deeper, len(listed), split)

        # The list was made in a parent folder, or on another machine.
        for start in range(1, len(listed)):
            if listed[start:] in self._images:
                return (listed[start:],)
        root_has_images = _ROOT in self._images
        if root_has_images and listed[-1:] == (_normalize(self._root.name),):
            return (_ROOT,)
        is_absolute = re.match("/|[a-z]:", listed_folder) is not None
        if len(self._images) == 1 and (root_has_images or is_absolute):
            (only_folder,) = self._images
            if not _split_of(only_folder):
                return (only_folder,)
        return ()

    def _index(self, searched: tuple[_Folder, ...]) -> _NameIndex:
        if searched not in self._index_by_folders:
            index: _NameIndex = {}
            for folder in searched:
                for path in self._images[folder]:
                    name = _normalize(path.rpartition(os.sep)[2])
                    index.setdefault(name, []).append(path)
                    index.setdefault(name.rpartition(".")[0], []).append(path)
            self._index_by_folders[searched] = index
        return self._index_by_folders[searched]

    @functools.cached_property
    def _index_of_all(self) -> _NameIndex:
        return self._index(tuple(self._images))

    @functools.cached_property
    def _images(self) -> dict[_Folder, list[str]]:
        """The image paths in each folder that has any."""
        by_parent = defaultdict(list)
        for path in walk_images(self._root):
            by_parent[path.rpartition(os.sep)[0]].append(path)
        images: dict[_Folder, list[str]] = {}
        for parent, paths in by_parent.items():
            folder = tuple(map(_normalize, Path(parent).relative_to(self._root).parts))
            images.setdefault(folder, []).extend(paths)
        return images

    @functools.cached_property
    def _folders_by_ending(self) -> dict[_Folder, list[_Folder]]:
        by_ending = defaultdict(list)
        for folder in self._images:
            for start in range(len(folder) + 1):
                by_ending[folder[start:]].append(folder)
        return by_ending


def _within_split(candidates: list[_Folder], listed_depth: int, split: str) -> tuple[_Folder, ...]:
    """Keep the folders under this split's folder, or else those under no split's.

    The last `listed_depth` parts of each were named by the list, so they do not count.
    """
    if split == ALL_SPLIT:
        return tuple(candidates)
    splits = {folder: _split_of(folder[: len(folder) - listed_depth]) for folder in candidates}
    in_split = tuple(folder for folder in candidates if splits[folder] == split)
    return in_split or tuple(folder for folder in candidates if splits[folder] is None)


def _split_of(folder: _Folder) -> str | None:
    """Return the outermost split that the path names, since a class may be called "train" too."""
    for part in folder:
        split = folders.split_like(part)
        if split:
            return split
    return None


def _normalize(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold().replace("\\", "/")
