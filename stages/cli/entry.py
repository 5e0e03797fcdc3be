"""The entry point of the `pipe` script."""

import gc
import sys
from typing import NoReturn

from pipeline.errors import BadInput


def main() -> NoReturn:
    if sys.stdout is None:
        print(
            "Error: Standard output is closed. To discard the output, send it to /dev/null.", file=sys.stderr
        )
        sys.exit(BadInput.exit_status)

    from stages.cli.app import invoke

    status = invoke(sys.argv[1:])
    gc.freeze()  # otherwise the exit spends a quarter of a second collecting the libraries' modules
    sys.exit(status)
