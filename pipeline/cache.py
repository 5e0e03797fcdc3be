"""The folder for what can be fetched or made again: named data sets, reduced photos and kernel timings."""

import os
from pathlib import Path


def folder(*parts: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pipe"
    return Path(os.environ.get("PIPE_CACHE") or usual).expanduser().absolute().joinpath(*parts)
