"""`--config FILE.toml`. Its entries become flags in front of the command line's, which therefore win.

They become flags, and not click's `default_map`, because `json` and `debug` must be known before parsing,
and because a file's `model-arg` entries add to the command line's.
"""

import json
import os
import re
import tomllib
from itertools import pairwise
from pathlib import Path
from typing import Any

from pipeline import files
from pipeline.errors import BadInput, near_matches
from pipeline.images import augmentation
from stages.common.declarations import Group, Option, OptionSet
from stages.common.option_kinds import Augmentations, ModelArguments, Switch

_HEADINGS = {"pipe", "train", "pretrain", "run"}
_STARTS_LIKE_KEY = re.compile(r"\s*[a-z]")
_STRING_ENTRY = re.compile(r'^([\w\s-]+=\s*)"(.*?)"(?=\s*(#|$))')
_PROPERLY_ESCAPED = re.compile(r'(?:[^\\]|\\[\\"]|\\u[0-9a-fA-F]{4})*')


def expand(arguments: list[str], options: OptionSet) -> list[str]:
    """Return the arguments that follow a command's name, with its config file's flags in front."""
    paths = _values_of("--config", arguments)
    if "config" not in options or not paths:
        return arguments
    if len(paths) > 1:
        raise BadInput(f"--config is given {len(paths)} times. Merge the files into one.")
    words_by_key = _read_flags(Path(paths[0]), options.without("config"))
    displaced = _displaced_keys(arguments)
    from_file = [word for key, words in words_by_key.items() if key not in displaced for word in words]
    return [*from_file, *arguments]


def _values_of(flag: str, arguments: list[str]) -> list[str]:
    separate = [value for word, value in pairwise(arguments) if word == flag]
    joined = [word.partition("=")[2] for word in arguments if word.startswith(f"{flag}=")]
    return separate + joined


def _displaced_keys(arguments: list[str]) -> set[str]:
    """Return the keys that would contradict the schedule on the command line."""
    keys = set()
    if _values_of("--step-every", arguments) or _values_of("--step-at", arguments):
        keys |= {"step-every", "step-at", "schedule"}
    if any(schedule.lower() != "step" for schedule in _values_of("--schedule", arguments)):
        keys |= {"step-every", "step-at", "step-factor"}
    return keys


def _read_flags(path: Path, options: OptionSet) -> dict[str, list[str]]:
    """Return the command-line words for each of the file's keys."""
    known = {
        option.flag.removeprefix("--"): option for option in options if option.group is not Group.ARGUMENTS
    }
    words_by_key: dict[str, list[str]] = {}
    for spelling, value in _read_entries(path).items():
        key = spelling.replace("_", "-")
        option = known.get(key)
        if key in words_by_key:
            raise BadInput(f"{path} gives --{key} twice. Remove one.")
        if isinstance(value, dict) and not (option and isinstance(option.kind, ModelArguments)):
            raise BadInput(f"{path} has a table [{spelling}]. Put its entries at the top, with no heading.")
        if option is None:
            hint = (
                near_matches(key, known) or " The keys are the command's flags, without the leading dashes."
            )
            raise BadInput(f"{path} has an unknown key '{spelling}'.{hint}")
        is_switch = isinstance(option.kind, Switch)
        if is_switch != isinstance(value, bool):
            expected = "true or false, with no quotes" if is_switch else "a value, not true or false"
            raise BadInput(f"In {path}, {key} takes {expected}.")
        words_by_key[key] = _as_words(option, value)
    return words_by_key


def _read_entries(path: Path) -> dict[str, Any]:
    try:
        entries = tomllib.loads(_repair(files.read_text(path, most_mb=1)))
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f'{path} is not valid TOML: {error}. Write lines such as arch = "resnet18".'
        ) from error
    if len(entries) == 1:
        [(heading, table)] = entries.items()
        if heading in _HEADINGS and isinstance(table, dict):
            entries = table
    if not entries:
        raise BadInput(f"{path} holds no setting. Fill it in, or leave out --config.")
    return entries


def _repair(text: str) -> str:
    """Make valid TOML of a file with INI comments, trailing semicolons, a title line or Windows paths."""
    lines = ["" if line.lstrip().startswith(";") else line.rstrip("; \t") for line in text.splitlines()]
    first = next((number for number, line in enumerate(lines) if line.strip() and "#" not in line), None)
    if first is not None and _is_title(lines[first]) and any("=" in line for line in lines):
        lines[first] = ""
    return "\n".join(_STRING_ENTRY.sub(_escape_backslashes, line) for line in lines)


def _is_title(line: str) -> bool:
    """A line that starts in lower case is not a title, but an entry that lacks its equals sign."""
    return not re.search(r"[=\[:]", line) and not _STARTS_LIKE_KEY.match(line)


def _escape_backslashes(entry: re.Match[str]) -> str:
    key, string = entry.group(1, 2)
    if _PROPERLY_ESCAPED.fullmatch(string):
        return entry[0]
    return key + json.dumps(string, ensure_ascii=False)


def _as_words(option: Option, value: Any) -> list[str]:
    kind = option.kind
    if isinstance(kind, Switch):
        if value:
            return [option.flag]
        return [f"--no-{option.flag.removeprefix('--')}"] if kind.has_negative else []
    if isinstance(value, dict):
        texts = [f"{name}={argument!r}" for name, argument in value.items()]
    elif isinstance(value, list):
        texts = [str(item) for item in value]
    else:
        texts = [str(value)]
    if kind.is_repeated:
        return [f"{option.flag}={text}" for text in texts]
    if kind.is_path:  # so that a file written on Windows works elsewhere
        texts = [text if os.path.lexists(text) else text.replace("\\", "/") for text in texts]
    joined = ",".join(texts)
    if not joined and isinstance(kind, Augmentations):
        joined = augmentation.NONE
    return [f"{option.flag}={joined}"]
