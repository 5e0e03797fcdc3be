"""The backbones and input sizes that `--pretrained auto` chooses from."""

import tomllib
from pathlib import Path
from typing import NamedTuple

from pipeline import files
from pipeline.errors import BadInput
from pipeline.images.preprocessing import MAX_SIDE
from stages.load.sources import is_code

_BUILT_IN = Path(__file__).with_name("backbones.toml")
_EXAMPLE = '"hf/facebook/dinov2-small" = [112, 224]'


class Candidate(NamedTuple):
    backbone: str
    size: tuple[int, int] | None
    """None stands for the size that the backbone was made for."""


def read(backbones: str | None, size: tuple[int, int] | None) -> list[Candidate]:
    """Parse --backbones: a TOML file, or NAME[@SIZE] between commas. A --size replaces the list's sizes."""
    if backbones is None:
        candidates = _from_file(_BUILT_IN)
    elif backbones.lower().endswith(".toml"):
        candidates = _from_file(Path(backbones).expanduser())
    else:
        candidates = [_from_word(word.strip()) for word in backbones.split(",") if word.strip()]
    if not candidates:
        raise BadInput("--backbones names no backbone. Give some, as in hf/facebook/dinov2-small@112.")
    for candidate in candidates:
        _check(candidate)
    return list(dict.fromkeys(Candidate(backbone, size or listed) for backbone, listed in candidates))


def _check(candidate: Candidate) -> None:
    backbone, size = candidate
    if size and not 1 <= size[0] <= MAX_SIDE:
        raise BadInput(f"--backbones gives {backbone} {size[0]} pixels. Use a size from 1 to {MAX_SIDE}.")
    if is_code(backbone):
        raise BadInput(
            f"--backbones cannot give {backbone} its weights. Make a bundle of it with `pipe load`, and "
            "list that."
        )


def _from_word(word: str) -> Candidate:
    backbone, separator, side = word.partition("@")
    if not separator:
        return Candidate(backbone, None)
    if not side.isdecimal():
        raise BadInput(f"--backbones has '{word}'. After the @ comes a size in pixels, as in {backbone}@224.")
    return Candidate(backbone, (int(side), int(side)))


def _from_file(path: Path) -> list[Candidate]:
    if not path.is_file():
        raise BadInput(f"{path} does not exist. Check --backbones.")
    try:
        sides_by_backbone = tomllib.loads(files.read_text(path, most_mb=1))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{path} is not TOML ({error}). Write each line as {_EXAMPLE}.") from error
    candidates = []
    for backbone, value in sides_by_backbone.items():
        sides = value if isinstance(value, list) else [value]
        if not all(type(side) is int for side in sides):
            raise BadInput(f"{path} has no list of sizes for '{backbone}'. Write each line as {_EXAMPLE}.")
        candidates += [Candidate(backbone, (side, side)) for side in sides] or [Candidate(backbone, None)]
    return candidates
