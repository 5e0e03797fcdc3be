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
    # This saves the quarter of a second that the exit spends collecting the libraries' modules. But the
    # Triton compiler, which torch imports, reports each of its objects that is not collected as a leak.
    if "triton" not in sys.modules:
        gc.freeze()
    sys.exit(status)
