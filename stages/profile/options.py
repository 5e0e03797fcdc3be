"""The options of `pipe profile`."""

from dataclasses import dataclass, field
from pathlib import Path

from pipeline.bundle.workspace import ARTIFACTS
from pipeline.errors import require_range
from pipeline.profiling.records import Detail

DEFAULT_TRACE = ARTIFACTS / "profile.trace.json"


@dataclass(frozen=True)
class ProfileOptions:
    detail: Detail = field(default_factory=Detail)
    warmup: int = 3
    trace: Path = DEFAULT_TRACE
    cprofile: bool = False
    nsight: bool = False
    """Marks the runs for a profiler outside, and starts none here: two cannot watch one GPU."""

    def __post_init__(self) -> None:
        require_range("--iterations", self.detail.runs, 1, 1000)
        require_range("--warmup", self.warmup, 0)
