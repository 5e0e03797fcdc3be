"""What `pipe pack` was asked for."""

from dataclasses import dataclass, field

from pipeline.errors import BadInput, require_choice
from pipeline.results.tuning import OBJECTIVES
from stages.common.options import Destination, RunOptions

STANDALONE, TRITON = "standalone", "triton"
ENGINES_OF = {STANDALONE: ("ort", "openvino"), TRITON: ("trt", "ort")}
DEVICES_OF = {STANDALONE: ("cpu", "cuda", "dml"), TRITON: ("cuda", "cpu")}
"""In both, the first is the default."""


@dataclass(frozen=True)
class PackOptions:
    target: str = STANDALONE
    running: RunOptions = field(default_factory=RunOptions)
    """What production will run. What is left out is as the newest result says to ship it."""
    objective: str | None = None
    with_plan: bool = False
    destination: Destination = field(default_factory=Destination)

    def __post_init__(self) -> None:
        require_choice("--target", self.target, ENGINES_OF)
        if self.objective is not None:
            require_choice("--objective", self.objective, OBJECTIVES)
        for flag, named, offered in (
            ("--engine", self.running.engines, ENGINES_OF[self.target]),
            ("--device", self.running.devices, DEVICES_OF[self.target]),
        ):
            for name in (name for name in named if name not in offered):
                raise BadInput(f"--target {self.target} takes {flag} {' or '.join(offered)}, not {name}.")
        if self.with_plan and (
            self.target != TRITON or "ort" in self.running.engines or "cpu" in self.running.devices
        ):
            raise BadInput("--with-plan goes only with --target triton on TensorRT. Leave it out.")
