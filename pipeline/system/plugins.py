"""Engines and precisions that are defined outside this package."""

import importlib
import os
from collections.abc import Callable
from functools import partial

from pipeline.errors import BadInput, summarize
from pipeline.system import worker

VARIABLE = "PIPE_PLUGINS"


def import_from_environment() -> None:
    """Import the comma-separated modules in PIPE_PLUGINS, which register what they define."""
    for name in os.environ.get(VARIABLE, "").replace(",", " ").split():
        try:
            importlib.import_module(name)
        except Exception as error:  # the module is the user's, and can raise anything
            raise BadInput(
                f"Cannot import '{name}', which {VARIABLE} names ({summarize(error)}). Check the name and "
                "PYTHONPATH."
            ) from error


def share_with_children(registration: Callable[[], None], *definitions: Callable[..., object] | None) -> None:
    """Repeat a registration in child processes, which must be able to import its classes and functions."""
    for definition in filter(None, definitions):
        function = definition.func if isinstance(definition, partial) else definition
        name = getattr(function, "__qualname__", type(function).__qualname__)
        if function.__module__ == "__main__" or "<" in name:
            raise ValueError(
                f"Child processes cannot import {name}. Define it at the top level of a module other than "
                "the main script."
            )
    worker.repeat_in_children(registration)
