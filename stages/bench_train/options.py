"""The options of `pipe bench-train`."""

from dataclasses import dataclass, field

from pipeline.errors import BadInput, require_choice, require_range
from pipeline.feeds.registry import FEEDS
from stages.common.options import Timing

PRELOADED = "preloaded"
NHWC, NCHW = LAYOUTS = ("nhwc", "nchw")


@dataclass(frozen=True)
class Trials:
    """Each feed with each layout is a row."""

    feeds: tuple[str, ...] = ()
    """With none, the one that `pipe train` would choose."""
    layouts: tuple[str, ...] = (NHWC,)
    forward_only: bool = False
    timing: Timing = field(default_factory=Timing)
    epochs: int | None = None
    """Whole passes, in place of a number of steps."""
    test_pass: bool = False

    def __post_init__(self) -> None:
        for feed in self.feeds:
            require_choice("feed", feed, (*FEEDS, PRELOADED))
        for layout in self.layouts:
            require_choice("--layout", layout, LAYOUTS)
        require_range("--epochs", self.epochs, 1, 1000)
        if self.epochs and (self.timing.iterations or self.timing.rounds):
            raise BadInput("--epochs times whole passes, a round each. Leave out --iterations and --rounds.")
