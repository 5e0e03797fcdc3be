"""`--config FILE.toml`: its entries become flags in front of the typed ones, which therefore win."""

import json
import os
import re
import tomllib
from itertools import pairwise
from pathlib import Path
from typing import Any

from pipeline import files
from pipeline.errors import BadInput, near_matches

_PATHS = ("data", "calibration", "pretrained", "labels", "weights", "out", "bundle", "recipe", "save")
_HEADINGS = {"pipe", "train", "pretrain", "run"}
_KEY = re.compile(r"\s*[a-z]")  # a title has a capital: any other first line is a setting that lacks its =


def expand(arguments: list[str], parameters: list[Any]) -> list[str]:
    """`arguments` follow the command's name, and `parameters` are that command's."""
    options = {p.opts[0].removeprefix("--"): p for p in parameters if p.opts[0].startswith("--")}
    if options.pop("config", None) is None:
        return arguments
    paths = _typed("config", arguments)
    if len(paths) > 1:
        raise BadInput(f"--config is given {len(paths)} times. Merge the files into one.")
    if not paths:
        return arguments
    found = _flags_in(Path(paths[0]), options)
    # These exclude one another, so a typed one has to displace the file's.
    if _typed("step-every", arguments) or _typed("step-at", arguments):
        found = {
            name: words for name, words in found.items() if name not in ("step-every", "step-at", "schedule")
        }
    if {name.lower() for name in _typed("schedule", arguments)} - {"step"}:
        found = {name: words for name, words in found.items() if not name.startswith("step-")}
    return [*(word for words in found.values() for word in words), *arguments]


def _typed(name: str, arguments: list[str]) -> list[str]:
    values = [after for word, after in pairwise(arguments) if word == f"--{name}"]
    return values + [word.partition("=")[2] for word in arguments if word.startswith(f"--{name}=")]


def _flags_in(path: Path, options: dict[str, Any]) -> dict[str, list[str]]:
    try:
        entries = tomllib.loads(_as_meant(files.read_text(path, most_mb=1)))
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f'{path} is not valid TOML: {error}. Write lines such as arch = "resnet18".'
        ) from error
    if (
        len(entries) == 1
        and isinstance(only := next(iter(entries.values())), dict)
        and entries.keys() <= _HEADINGS
    ):
        entries = only
    if not entries:
        raise BadInput(f"{path} holds no setting. Fill it in, or leave out --config.")
    words: dict[str, list[str]] = {}
    for key, value in entries.items():
        name = key.replace("_", "-")
        if name in words:
            raise BadInput(f"{path} gives --{name} twice. Remove one.")
        if isinstance(value, dict) and name != "model-arg":
            raise BadInput(f"{path} has a table [{key}]. Put its entries at the top, with no heading.")
        if name not in options:
            hint = near_matches(name, options) or " The keys are the command's flags, without the dashes."
            raise BadInput(f"{path} has an unknown key '{key}'.{hint}")
        words[name] = _as_flags(path, name, value, options[name])
    return words


def _as_meant(text: str) -> str:
    """Without what spreadsheets and INI habits add, and with a Windows path's backslashes as typed."""

    def literally(string: re.Match[str]) -> str:
        is_escaped = re.fullmatch(r'(?:[^\\]|\\[\\"]|\\u[0-9a-fA-F]{4})*', string[2])
        return string[0] if is_escaped else string[1] + json.dumps(string[2], ensure_ascii=False)

    lines = ["" if line.lstrip().startswith(";") else line.rstrip("; \t") for line in text.splitlines()]
    first = next((number for number, line in enumerate(lines) if line.strip() and "#" not in line), None)
    if (
        first is not None
        and not re.search(r"[=\[:]", lines[first])
        and any("=" in line for line in lines)
        and not _KEY.match(lines[first])
    ):
        lines[first] = ""
    return "\n".join(re.sub(r'^([\w\s-]+=\s*)"(.*?)"(?=\s*(#|$))', literally, line) for line in lines)


def _as_flags(path: Path, name: str, value: Any, option: Any) -> list[str]:
    if option.is_flag != isinstance(value, bool):
        wanted = "true or false, with no quotes" if option.is_flag else "a value, and not true or false"
        raise BadInput(f"In {path}, {name} takes {wanted}.")
    if option.is_flag:
        return [f"--{name}"] if value else list(option.secondary_opts)
    if isinstance(value, dict):
        value = [f"{key}={each!r}" for key, each in value.items()]
    values = [str(each) for each in (value if isinstance(value, list) else [value])]
    if option.multiple:
        return [f"--{name}={each}" for each in values]
    if name in _PATHS:
        values = [each if os.path.lexists(each) else each.replace("\\", "/") for each in values]
    return [f"--{name}={','.join(values) or ('none' if name == 'augment' else '')}"]
