"""The choices that make one int8 file. With the same model and images, a recipe gives the same file."""

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from pipeline import files
from pipeline.errors import BadInput, near_matches, require_choice, summarize

RANGES = ("minmax", "mse", "percentile")
EQUALIZATIONS = ("folded", "everywhere", "none")
ROUNDINGS = ("compensated", "nearest")


@dataclass(frozen=True)
class Int8Recipe:
    """The defaults are the recipe that is tried first. docs/precision.md explains each field."""

    ranges: str = RANGES[0]
    equalise: str = EQUALIZATIONS[0]
    rounding: str = ROUNDINGS[0]
    correct_bias: bool = True
    keep_float: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_choice("'ranges' in the recipe,", self.ranges, RANGES)
        require_choice("'equalise' in the recipe,", self.equalise, EQUALIZATIONS)
        require_choice("'rounding' in the recipe,", self.rounding, ROUNDINGS)

    def __str__(self) -> str:
        bias = "" if self.correct_bias else ", no bias correction"
        in_float = f", {len(self.keep_float)} layer(s) in float" if self.keep_float else ""
        return f"{self.ranges} ranges, equalise {self.equalise}, {self.rounding} rounding{bias}{in_float}"

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"keep_float": list(self.keep_float)}

    @classmethod
    def from_json(cls, document: Any) -> "Int8Recipe":
        known = [field.name for field in fields(cls)]
        if not isinstance(document, dict):
            raise BadInput(f"A recipe is a JSON object, with any of {', '.join(known)}.")
        unknown = [key for key in document if key not in known]
        if unknown:
            raise BadInput(
                f"A recipe has no '{unknown[0]}'.{near_matches(unknown[0], known)} It has {', '.join(known)}."
            )
        layers = document.get("keep_float", [])
        if not (isinstance(layers, list) and all(isinstance(name, str) for name in layers)):
            raise BadInput("A recipe's 'keep_float' is a list of names, as in [\"conv1\"].")
        if not isinstance(document.get("correct_bias", True), bool):
            raise BadInput("A recipe's 'correct_bias' is true or false.")
        return replace(cls(**document), keep_float=tuple(layers))

    @classmethod
    def read(cls, path: Path) -> "Int8Recipe":
        """Read a recipe from a JSON file, or from an int8 or fp8 ONNX file that pipe made."""
        text = (
            _read_from_metadata(path) if path.suffix.lower() == ".onnx" else files.read_text(path, most_mb=1)
        )
        try:
            return cls.from_json(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise BadInput(
                f"{path} is not JSON ({summarize(error)}). Fix it, or leave out --recipe."
            ) from error


def _read_from_metadata(path: Path) -> str:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        properties = onnx.load(path, load_external_data=False).metadata_props
    except DecodeError:
        properties = []  # type: ignore[assignment]
    recipes = [entry.value for entry in properties if entry.key in ("int8_recipe", "fp8_recipe")]
    if not recipes:
        raise BadInput(
            f"{path} holds no recipe. Name an int8 or fp8 file that `pipe export` made, or a JSON file."
        )
    return str(recipes[0])
