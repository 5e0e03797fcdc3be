"""The options of `pipe compare`."""

import math
from dataclasses import dataclass

from pipeline.errors import BadInput


@dataclass(frozen=True)
class Limits:
    max_drop: float = 0.005
    """In top-1, as a fraction."""
    max_slowdown: float = 0.1
    """Extra time, as a share of the baseline's."""
    strict: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.max_drop <= 1:
            raise BadInput(
                f"--max-drop takes a fraction or a percentage, as in 0.005 or 0.5%, not {self.max_drop:g}."
            )
        if not 0 <= self.max_slowdown < math.inf:
            raise BadInput(f"--max-slowdown takes 0 or more, as in 0.1 or 10%, not {self.max_slowdown:g}.")
