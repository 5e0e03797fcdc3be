"""The kinds of value that options take, and how each is parsed.

A flag or a config key gives text. A Python keyword gives the same text, or a value of the natural type.
"""

import ast
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline import events
from pipeline.errors import BadInput, flag_of
from pipeline.images import augmentation
from pipeline.int8.recipe import Int8Recipe
from pipeline.training.settings import ALL


class Kind:
    """Free text, and the base class of the other kinds. `name` is always the option's name."""

    annotation = "str"
    """The Python keyword's type, as stages/api/keywords.py spells it."""
    metavar = "NAME"
    is_list = False
    """Whether the flag takes a comma-separated list."""
    is_repeated = False
    """Whether each of several values is a word of its own on the command line."""
    is_path = False

    def from_text(self, name: str, text: str) -> Any:
        return text

    def from_python(self, name: str, value: Any) -> Any:
        if not isinstance(value, str | os.PathLike):
            raise TypeError(f"{name} must be a string or a path, not {type(value).__name__}.")
        return self.from_text(name, os.fspath(value))


class Location(Kind):
    """A path, or the name of something built in. It is kept as a string."""

    annotation = "StrPath"
    metavar = "PATH"
    is_path = True


class FilePath(Location):
    metavar = "FILE"

    def from_text(self, name: str, text: str) -> Path:
        return Path(text)


class FilePaths(FilePath):
    is_repeated = True

    def from_python(self, name: str, value: Any) -> list[Path]:
        return [Path(path) for path in _items(value)]


class RecipeFile(Location):
    metavar = "FILE"

    def from_text(self, name: str, text: str) -> Int8Recipe:
        return Int8Recipe.read(Path(text))


class LabelSource(Location):
    """Where to read class names from or, in Python, the names themselves."""

    annotation = "StrPath | Sequence[str]"

    def from_python(self, name: str, value: Any) -> Any:
        if isinstance(value, str | os.PathLike) or not _is_collection(value):
            return super().from_python(name, value)
        return tuple(str(label) for label in _ordered_items(name, value))


class Switch(Kind):
    annotation = "bool"
    metavar = ""

    def __init__(self, *, has_negative: bool = False) -> None:
        """With `has_negative`, there is a --no-NAME flag too."""
        self.has_negative = has_negative

    def from_python(self, name: str, value: Any) -> bool:
        if value not in (True, False):
            raise TypeError(f"{name} must be True or False, not {value!r}.")
        return bool(value)


class Integer(Kind):
    annotation = "int"
    metavar = "N"

    def from_text(self, name: str, text: str) -> int:
        with suppress(ValueError):
            return int(text)
        with suppress(ValueError):
            if float(text).is_integer():  # generated configs often hold 2.0 or 1e3
                return int(float(text))
        raise BadInput(f"{flag_of(name)} takes whole numbers, not '{text}'.")

    def from_python(self, name: str, value: Any) -> int:
        if isinstance(value, str):
            return self.from_text(name, value)
        if hasattr(value, "is_integer") and not value.is_integer():
            return self.from_text(name, str(value))
        return int(_require_number(name, value))


class Real(Kind):
    annotation = "float"
    metavar = "X"

    def from_text(self, name: str, text: str) -> float:
        try:
            return float(text)
        except ValueError:
            raise BadInput(f"{flag_of(name)} takes a number, not '{text}'.") from None

    def from_python(self, name: str, value: Any) -> float:
        if isinstance(value, str):
            return self.from_text(name, value)
        if type(value) is int:  # a stored run is found again by a hash, in which 0 and 0.0 differ
            return value
        return float(_require_number(name, value))


class Fraction(Real):
    """A fraction such as 0.005, or a percentage such as 0.5%."""

    annotation = "float | str"

    def __init__(self, *, warn_from: float) -> None:
        """A bare number of `warn_from` or more was probably meant as a percentage."""
        self._warn_from = warn_from

    def from_text(self, name: str, text: str) -> float:
        text = text.strip()
        try:
            number = float(text.removesuffix("%"))
        except ValueError:
            raise BadInput(f"{flag_of(name)} takes a fraction or a percentage, not '{text}'.") from None
        if text.endswith("%"):
            return number / 100
        if self._warn_from <= number < math.inf:
            events.warn(
                f"{flag_of(name)} {text} means {number:.0%}. For {number:g}%, write the percent sign."
            )
        return number

    def from_python(self, name: str, value: Any) -> float:
        text = value if isinstance(value, str) else str(super().from_python(name, value))
        return self.from_text(name, text)


class Word(Kind):
    """A name from a fixed set, in any case."""

    def __init__(self, aliases: Mapping[str, str] | None = None) -> None:
        """Where there are aliases, an underscore also stands for a hyphen."""
        self._aliases = aliases

    def from_text(self, name: str, text: str) -> str:
        word = text.lower()
        if self._aliases is None:
            return word
        word = word.replace("_", "-")
        return self._aliases.get(word, word)

    def from_python(self, name: str, value: Any) -> str:
        return self.from_text(name, str(value))  # str(), so that a torch.device is a device name


class OnOff(Kind):
    """`on` or `off` as text, and a bool in Python."""

    annotation = "bool"

    def from_text(self, name: str, text: str) -> bool:
        if text.lower() not in ("on", "off"):
            raise BadInput(f"Unknown {flag_of(name)} '{text}'. Choose from on, off.")
        return text.lower() == "on"

    def from_python(self, name: str, value: Any) -> Any:
        return SWITCH.from_python(name, value)


class ListOf(Kind):
    """One value or several, as a tuple without repeats."""

    is_list = True

    def __init__(self, item: Kind) -> None:
        self._item = item
        self.annotation = f"{item.annotation} | Sequence[{item.annotation}]"
        self.metavar = item.metavar

    def from_text(self, name: str, text: str) -> tuple[Any, ...]:
        return _unique(self._item.from_text(name, part) for part in _split(text))

    def from_python(self, name: str, value: Any) -> tuple[Any, ...]:
        items = _split(value) if isinstance(value, str) else _items(value)
        return _unique(self._item.from_python(name, item) for item in items)


class OneOf(Kind):
    """A single value of an option that is, or reads like, a list elsewhere."""

    def __init__(self, item: Kind) -> None:
        self._list = ListOf(item)
        self.annotation = item.annotation
        self.metavar = item.metavar

    def from_text(self, name: str, text: str) -> Any:
        return self.from_python(name, text)

    def from_python(self, name: str, value: Any) -> Any:
        values = self._list.from_python(name, value)
        if len(values) != 1:
            raise BadInput(f"{flag_of(name)} takes one value in this command, not a list.")
        return values[0]


class LayerList(Kind):
    """Names that keep their case. An empty string is an empty list."""

    annotation = "str | Sequence[str]"
    is_list = True

    def from_text(self, name: str, text: str) -> tuple[str, ...]:
        return tuple(layer for layer in _split(text) if layer)

    def from_python(self, name: str, value: Any) -> tuple[str, ...]:
        return self.from_text(name, value) if isinstance(value, str) else _items(value)


class Augmentations(ListOf):
    """Augmentations, in the order in which they apply."""

    def __init__(self) -> None:
        aliases = {
            "crop": augmentation.PAD_CROP,
            "random-resized-crop": augmentation.RESIZED_CROP,
            "flip": augmentation.MIRROR,
            "rand-augment": augmentation.RANDAUGMENT,
            "mix-up": augmentation.MIXUP,
            "cut-mix": augmentation.CUTMIX,
        }
        super().__init__(Word(aliases))

    def from_text(self, name: str, text: str) -> tuple[str, ...]:
        return self.from_python(name, text)

    def from_python(self, name: str, value: Any) -> tuple[str, ...]:
        return augmentation.in_order(super().from_python(name, value))


class Milestones(ListOf):
    """Epoch numbers, sorted. In a Python list a repeated epoch counts twice, as in torch's MultiStepLR."""

    def __init__(self) -> None:
        super().__init__(Integer())

    def from_text(self, name: str, text: str) -> tuple[int, ...]:
        return tuple(sorted(super().from_text(name, text)))

    def from_python(self, name: str, value: Any) -> tuple[int, ...]:
        if isinstance(value, str):
            return self.from_text(name, value)
        return tuple(sorted(INTEGER.from_python(name, epoch) for epoch in _items(value)))


class BlockCount(Kind):
    """A number of blocks, or all."""

    annotation = "int | str"
    metavar = "N|all"

    def from_text(self, name: str, text: str) -> int | str:
        if text.isdecimal():
            return int(text)
        return ALL if text.lower() == ALL else text  # TrainSettings refuses any other text

    def from_python(self, name: str, value: Any) -> int | str:
        return self.from_text(name, value) if isinstance(value, str) else INTEGER.from_python(name, value)


class ImageSize(Kind):
    """One side of a square, or height and width."""

    annotation = "int | tuple[int, int] | str"
    metavar = "N|HxW"

    def from_text(self, name: str, text: str) -> tuple[int, int] | None:
        return self.from_python(name, text)

    def from_python(self, name: str, value: Any) -> tuple[int, int] | None:
        is_text = isinstance(value, str)
        items = _split(value.lower().replace("x", ",")) if is_text else _ordered_items(name, value)
        if not items:
            return None
        try:
            sides = [INTEGER.from_python(name, item) for item in items]
        except BadInput:
            sides = []
        if len(sides) not in (1, 2):
            raise BadInput(f"{flag_of(name)} takes N or HxW, not '{value}'.")
        return sides[0], sides[-1]


class PerChannel(Kind):
    """A number for each channel, or one for all three."""

    annotation = "float | Sequence[float] | str"
    metavar = "A,B,C"

    def from_text(self, name: str, text: str) -> tuple[float, ...] | None:
        return self.from_python(name, text)

    def from_python(self, name: str, value: Any) -> tuple[float, ...] | None:
        items = _split(value.strip("[]() ")) if isinstance(value, str) else _ordered_items(name, value)
        numbers = tuple(REAL.from_python(name, item) for item in items)
        return numbers * 3 if len(numbers) == 1 else numbers or None


class PixelRange(Integer):
    """The top of a range, which may be written 255, 0..255 or 0-255."""

    metavar = "1|255"

    def from_text(self, name: str, text: str) -> int:
        return super().from_text(name, text.removeprefix("0..").removeprefix("0-"))


class ModelArguments(Kind):
    """NAME=VALUE pairs, or a mapping. A later pair replaces an earlier one of the same name."""

    annotation = "Mapping[str, Any] | str | Sequence[str]"
    metavar = "NAME=VALUE"
    is_repeated = True

    def from_text(self, name: str, text: str) -> dict[str, Any]:
        key, _, value = (part.strip() for part in text.partition("="))
        if not (key.isidentifier() and value):
            raise BadInput(f"{flag_of(name)} takes NAME=VALUE, as in shortcut=projection, not '{text}'.")
        return {key: _literal(value)}

    def from_python(self, name: str, value: Any) -> dict[str, Any]:
        if hasattr(value, "keys"):
            return dict(value)
        arguments: dict[str, Any] = {}
        for pair in _items(value):
            arguments |= self.from_text(name, pair) if isinstance(pair, str) else dict([pair])
        return arguments


TEXT = Kind()
LOCATION = Location()
PATH = FilePath()
SWITCH = Switch()
SWITCH_WITH_NEGATIVE = Switch(has_negative=True)
INTEGER = Integer()
INTEGERS = ListOf(INTEGER)
REAL = Real()
WORD = OneOf(Word())
WORDS = ListOf(Word())


def _split(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(","))


def _unique(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(values))


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterator) or (hasattr(value, "__len__") and not isinstance(value, str))


def _items(value: Any) -> tuple[Any, ...]:
    """Return one value or several as a tuple. Arrays become Python numbers, which JSON can hold."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(value) if _is_collection(value) else (value,)


def _ordered_items(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, Mapping | Set):
        raise TypeError(f"{name} must be a list in the model's order, not a {type(value).__name__}.")
    return _items(value)


def _require_number(name: str, value: Any) -> Any:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
    return value


def _literal(text: str) -> Any:
    """Parse a number, list, true, false or none as the bundle will store it. Anything else is a string."""
    spelling = text.capitalize() if text.lower() in ("true", "false", "none") else text
    try:
        return json.loads(json.dumps(ast.literal_eval(spelling), allow_nan=False))
    except (ValueError, SyntaxError, TypeError):
        return text
