"""A model's class names, and how a data set's classes are matched to them."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline import files
from pipeline.errors import BadInput, near_matches

_SYNSET = r"n\d{8}"


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    synsets: tuple[str, ...] | None = None
    """WordNet ids, by which ImageNet's folders are named."""

    def indices_of(self, classes: Sequence[str]) -> list[int]:
        """The model's index for each class, found by name, synset or class number, never by position."""
        spellings = [
            _positions((name, index) for index, name in enumerate(self.names)),
            _positions((_fold(name), index) for index, name in enumerate(self.names)),
            _positions((_fold(synset), index) for index, synset in enumerate(self.synsets or ())),
            _positions(
                (_fold(synonym), index)
                for index, name in enumerate(self.names)
                for synonym in name.split(",")
            ),
        ]
        # Where the labels are numbers themselves, a folder "7" cannot also mean the eighth class.
        by_number = all(map(str.isdecimal, classes)) and not any(map(str.isdecimal, self.names))

        def index_of(name: str) -> int:
            for spelling, key in zip(spellings, (name, *[_fold(name)] * 3), strict=True):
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


def _fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def _positions(pairs: Iterable[tuple[str, int]]) -> dict[str, set[int]]:
    positions = defaultdict(set)
    for key, index in pairs:
        positions[key].add(index)
    return positions


def read_labels(path: Path) -> Labels:
    """A text file with a name on each line (after a synset, if any), or a JSON list or index-to-name map."""
    text = files.read_text(path)
    if path.suffix.lower() == ".json":
        return Labels(_json_names(path, text))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    pairs = [match for line in lines if (match := re.fullmatch(rf"({_SYNSET})\s+(.+)", line))]
    if lines and len(pairs) == len(lines):
        return Labels(tuple(pair[2] for pair in pairs), tuple(pair[1] for pair in pairs))
    return Labels(tuple(lines))


def _json_names(path: Path, text: str) -> tuple[str, ...]:
    def refuse(cause: str) -> BadInput:
        return BadInput(f'{path} {cause}. Give a list of names, or a map such as {{"0": "cat", "1": "dog"}}.')

    try:
        names = json.loads(text)
    except json.JSONDecodeError as error:
        raise refuse(f"is not valid JSON at line {error.lineno}, column {error.colno}") from error
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list):
        raise refuse("holds neither a list nor a map")
    for index, name in enumerate(names):
        if not isinstance(name, str) or not name.strip():
            raise refuse(f"has no name for class {index}")
    return tuple(name.strip() for name in names)
