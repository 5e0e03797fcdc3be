"""The entry point of the `pipe` script."""

import gc
import sys
from typing import NoReturn


def main() -> NoReturn:
    from stages.cli.app import invoke

    status = invoke(sys.argv[1:])
    gc.freeze()  # otherwise the exit spends a quarter of a second collecting the libraries' modules
    sys.exit(status)
