"""The command line: it parses arguments and prints, and leaves the work to the stages."""

from stages.cli.entry import main

__all__ = ["main"]
