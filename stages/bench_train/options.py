"""The options of `pipe bench-train`."""

from dataclasses import dataclass

from pipeline.errors import BadInput, require_choice, require_range
from pipeline.feeds.registry import FEEDS
from stages.common.declarations import Group, option, section, shared
from stages.common.option_kinds import INTEGER, SWITCH, ListOf, Word
from stages.common.options import FEED, Timing

PRELOADED = "preloaded"
NHWC, NCHW = LAYOUTS = ("nhwc", "nchw")


@dataclass(frozen=True)
class Trials:
    """What to time. Each combination of a feed and a layout is a row."""

    feeds: tuple[str, ...] = shared(
        FEED,
        choices=lambda: (*FEEDS, PRELOADED),
        shown_default="the one that `pipe train` would use, or preloaded with no --data",
    )
    layouts: tuple[str, ...] = option(
        ListOf(Word({"": NHWC})),
        "The memory format. `pipe train` uses nhwc (channels last).",
        Group.RUNTIME,
        name="layout",
        default=(NHWC,),
        choices=LAYOUTS,
    )
    forward_only: bool = option(
        SWITCH, "Skip the backward pass and the optimizer step.", Group.TIMING, default=False
    )
    timing: Timing = section(Timing)
    epochs: int | None = option(INTEGER, "Time N whole epochs instead of a number of steps.", Group.TIMING)
    test_pass: bool = option(
        SWITCH, "Also time a pass over the validation images.", Group.TIMING, default=False
    )

    def __post_init__(self) -> None:
        for feed in self.feeds:
            require_choice("feed", feed, (*FEEDS, PRELOADED))
        for layout in self.layouts:
            require_choice("--layout", layout, LAYOUTS)
        require_range("--epochs", self.epochs, 1, 1000)
        if self.epochs and (self.timing.iterations or self.timing.rounds):
            raise BadInput("--epochs times whole epochs, one per round. Leave out --iterations and --rounds.")
