"""What `pipe pack` was asked for."""

from dataclasses import dataclass, field

from pipeline.engines.base import STANDALONE, TRITON
from pipeline.engines.registry import ENGINES
from pipeline.errors import BadInput, require_choice
from pipeline.results.tuning import OBJECTIVES
from stages.common.options import Destination, RunOptions

TARGETS = (STANDALONE, TRITON)


def engines_for(target: str) -> list[str]:
    """Return the engines that this kind of pack can ship, the default first."""
    names = [name for name, engine in ENGINES.items() if target in engine.packs]
    return sorted(names, key=lambda name: not ENGINES[name].packs[target].is_default)


def devices_for(target: str) -> list[str]:
    """Return the kinds of device that this kind of pack can serve, the default first."""
    kinds = [kind for name in engines_for(target) for kind in ENGINES[name].packs[target].devices]
    return list(dict.fromkeys(kinds))


@dataclass(frozen=True)
class PackOptions:
    target: str = STANDALONE
    running: RunOptions = field(default_factory=RunOptions)
    """What production will run. What is left out is as the newest result says to ship it."""
    objective: str | None = None
    with_plan: bool = False
    destination: Destination = field(default_factory=Destination)

    def __post_init__(self) -> None:
        require_choice("--target", self.target, TARGETS)
        if self.objective is not None:
            require_choice("--objective", self.objective, OBJECTIVES)
        for flag, named, offered in (
            ("--engine", self.running.engines, engines_for(self.target)),
            ("--device", self.running.devices, devices_for(self.target)),
        ):
            for name in (name for name in named if name not in offered):
                raise BadInput(f"--target {self.target} takes {flag} {' or '.join(offered)}, not {name}.")
        if self.with_plan and (
            self.target != TRITON or "ort" in self.running.engines or "cpu" in self.running.devices
        ):
            raise BadInput("--with-plan goes only with --target triton on TensorRT. Leave it out.")
