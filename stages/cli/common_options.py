"""Options that only the command line has, and that several commands share."""

import os
from pathlib import Path
from typing import Any

from pipeline.bundle import workspace
from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput
from stages.cli.terminal import Terminal
from stages.common import outputs
from stages.common.column_options import COLUMNS
from stages.common.context import Context
from stages.common.declarations import Group, Option, OptionSet, OptionValues, options_of
from stages.common.inputs import Inputs
from stages.common.option_kinds import PATH, SWITCH, Kind
from stages.common.options import BuildOptions, DataOptions


def argument(kind: Kind, metavar: str, help: str, **details: Any) -> Option:
    """Declare a positional argument."""
    name = f"{metavar.rstrip('.').lower()}_argument"  # so that it differs from a flag of the same name
    return Option(kind, help, Group.ARGUMENTS, name, metavar=metavar, **details)


BUNDLE = Option(
    PATH, "The bundle.", Group.MODEL, "bundle", metavar="DIR", shown_default="the newest under artifacts/"
)
BUNDLE_ARGUMENT = argument(PATH, "BUNDLE", "The same as --bundle.")
BUNDLE_OPTIONS = OptionSet(BUNDLE_ARGUMENT, BUNDLE)
CONFIG = Option(PATH, "A TOML file of flags. Flags on the command line override it.", Group.GENERAL, "config")
SAVE = Option(PATH, "Also write the result to this JSON file.", Group.OUTPUT, "save")
VERBOSE = Option(SWITCH, "Show every column of the results.", Group.OUTPUT, "verbose", default=False)
CALIBRATION_DATA = (
    options_of(DataOptions)
    .only("data", *COLUMNS, "skip_bad")
    .varying(
        "data",
        help="Real images, to check the exported files on and to calibrate int8 and fp8.",
        shown_default="the bundle's data",
    )
)
"""The data options of a command that reads images only to check and calibrate files."""


def bundle_path(values: OptionValues) -> Path | None:
    """Return the bundle that the argument or --bundle names."""
    return only_bundle(values[BUNDLE_ARGUMENT], values[BUNDLE])


def only_bundle(from_argument: Path | None, from_flag: Path | None) -> Path | None:
    if from_argument and from_flag:
        raise BadInput(f"Two bundles are named, {from_argument} and {from_flag}. Name one.")
    return from_argument or from_flag


def open_bundle(terminal: Terminal, values: OptionValues) -> Bundle:
    return terminal.about(workspace.open_bundle(bundle_path(values)))


def inputs_from(values: OptionValues) -> Inputs:
    return Inputs(values.build(DataOptions), values.build(BuildOptions))


def open_context(terminal: Terminal, values: OptionValues) -> Context:
    inputs = inputs_from(values)  # first, so that a bad flag is reported before anything about the bundle
    return Context(open_bundle(terminal, values), inputs)


def require_writable(values: OptionValues, option: Option = SAVE) -> None:
    """Check the file that an output option names, before the long work that produces it."""
    if values[option] is not None:
        inputs = _named_files(values.without(option.name))
        outputs.require_replaceable(values[option], option.flag, inputs)


def _named_files(values: OptionValues) -> list[Path]:
    """Return the values that name a file. Options such as --data take either a path or a name."""
    paths = []
    for value in values.by_name.values():
        items = value if isinstance(value, list | tuple) else [value]
        paths += [Path(item) for item in items if isinstance(item, str | Path)]
    return list(filter(os.path.isfile, paths))
