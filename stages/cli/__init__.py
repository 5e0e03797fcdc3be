"""The command line: it parses arguments and prints, and leaves the work to the stages."""

import sys
from typing import NoReturn


def main() -> NoReturn:
    from stages.cli.app import invoke

    sys.exit(invoke(sys.argv[1:]))
