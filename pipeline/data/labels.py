"""A model's class names, and how a data set's classes are matched to them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.errors import BadInput, near_matches

MAX_CLASSES = 10**6
_SYNSET = r"n\d{8}"


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    synsets: tuple[str, ...] | None = None
    """WordNet ids, by which ImageNet's folders are named."""

    @classmethod
    def from_json(cls, names: Any, synsets: Any) -> "Labels | None":
        if names is None:
            return None
        is_sound = isinstance(names, list) and all(
            isinstance(each, str) for each in (*names, *(synsets or ()))
        )
        if not is_sound or len(synsets or names) != len(names):
            raise ValueError("its labels are not a list of names")
        return cls(tuple(names), tuple(synsets) if synsets else None)

    def indices_of(self, classes: Sequence[str]) -> list[int]:
        """The model's index for each class, found by name, synset or class number, never by position."""
        spellings = [
            _positions((name, index) for index, name in enumerate(self.names)),
            _positions((fold(name), index) for index, name in enumerate(self.names)),
            _positions((fold(synset), index) for index, synset in enumerate(self.synsets or ())),
            _positions(
                (fold(synonym), index) for index, name in enumerate(self.names) for synonym in name.split(",")
            ),
        ]
        # Where the labels are numbers themselves, a folder "7" cannot also mean the eighth class.
        by_number = all(map(is_number, classes)) and not any(map(is_number, self.names))

        def index_of(name: str) -> int:
            for spelling, key in zip(spellings, (name, *[fold(name)] * 3), strict=True):
                if len(found := spelling.get(key, ())) > 1:
                    raise BadInput(
                        f"The class '{name}' fits several of the model's labels (numbers "
                        f"{', '.join(map(str, sorted(found)))}). Name the folders by synset or class number."
                    )
                if found:
                    return min(found)
            if by_number and int(name) < len(self.names):
                return int(name)
            raise BadInput(
                f"The data has a class '{name}', which is not among the model's {len(self.names):,} labels."
                f"{near_matches(name, self.names)} Rename the folder, or give the model its labels with "
                "`pipe load --labels`."
            )

        return [index_of(name) for name in classes]


def is_synset(name: str) -> bool:
    return re.fullmatch(_SYNSET, name) is not None


def imagenet_names() -> dict[str, str]:
    """The name of each of ImageNet's synsets, from the table that timm ships."""
    from timm.data import ImageNetInfo

    return dict(ImageNetInfo("imagenet-22k").label_descriptions(as_dict=True)) | dict(
        ImageNetInfo("imagenet-1k").label_descriptions(as_dict=True)
    )


def is_number(name: str) -> bool:
    return re.fullmatch(r"[0-9]{1,18}", name) is not None


def fold(name: str) -> str:
    """The same for any spelling of one name: in any letter case or Unicode form, and 007 as 7."""
    plain = " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
    return str(int(plain)) if is_number(plain) else plain


def _positions(pairs: Iterable[tuple[str, int]]) -> dict[str, set[int]]:
    positions = defaultdict(set)
    for key, index in pairs:
        positions[key].add(index)
    return positions
