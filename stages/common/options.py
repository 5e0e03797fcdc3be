"""Options that mean the same in every stage that takes them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pipeline.engines.base import DEFAULT_BATCH_SIZE, MAX_BATCH_SIZE, RunConfig
from pipeline.engines.registry import ENGINES
from pipeline.errors import BadInput, require_choice, require_range
from pipeline.feeds.registry import FEEDS
from pipeline.images.preprocessing import FLOAT32, INPUT_TYPES
from pipeline.int8.recipe import Int8Recipe
from pipeline.precisions.registry import PRECISIONS
from pipeline.results.tuning import OBJECTIVES
from pipeline.system.devices import Device

T = TypeVar("T")

AUTO = "auto"
MAX_THREADS = 1024
DEFAULT_ROUNDS = 10
DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class Destination:
    out: Path | None = None
    overwrite: bool = False


@dataclass(frozen=True)
class DataOptions:
    data: str | None = None
    split: str | None = None
    limit: int | None = None
    feeds: tuple[str, ...] = ()
    workers: int | None = None
    skip_bad: bool = False

    def __post_init__(self) -> None:
        for feed in self.feeds:
            require_choice("feed", feed, FEEDS)
        require_range("--limit", self.limit, 1)
        require_range("--workers", self.workers, 0, MAX_THREADS)


@dataclass(frozen=True)
class BuildOptions:
    """For the files that a stage makes because it lacks them."""

    calibration: str | None = None
    force: bool = False
    keep_accuracy: float | None = None
    keep_float: tuple[str, ...] | None = None
    recipe: Int8Recipe | None = None
    search_time: float | None = None
    workspace_mib: int | None = None
    optimization_level: int | None = None

    def __post_init__(self) -> None:
        require_range("--workspace", self.workspace_mib, 1, 1 << 24)
        require_range("--optimization-level", self.optimization_level, 0, 5)
        if self.keep_accuracy is not None and not 0 <= self.keep_accuracy <= 1:
            raise BadInput(
                f"--keep-accuracy takes a share from 0 to 1, as in 0.99, not {self.keep_accuracy:g}."
            )
        _require_seconds("--search-time", self.search_time)


@dataclass(frozen=True)
class RunOptions:
    """What was asked for by name. An empty tuple leaves the choice to the stage."""

    engines: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ()
    batch_sizes: tuple[int, ...] = ()
    threads: tuple[int, ...] = ()
    streams: tuple[int, ...] = ()
    input_types: tuple[str, ...] = ()
    cuda_graphs: tuple[bool, ...] = ()

    def __post_init__(self) -> None:
        for engine in self.engines:
            require_choice("engine", engine, ENGINES)
        for device in set(self.devices) - {AUTO}:
            Device.parse(device)
        for precision in self.precisions:
            require_choice("precision", precision, PRECISIONS)
        for batch_size in self.batch_sizes:
            require_range("--batch-size", batch_size, 1, MAX_BATCH_SIZE)
        for threads in self.threads:
            require_range("--threads", threads, 1, MAX_THREADS)
        for streams in self.streams:
            require_range("--streams", streams, 1, MAX_THREADS)
        for input_type in self.input_types:
            require_choice("--input-type", input_type, INPUT_TYPES)

    def config(self, engine: str = "ort", device: Device | None = None) -> RunConfig:
        """The one that is named. What is left out is this engine in fp32, on this device or else its best."""
        engine, named = one("--engine", self.engines) or engine, one("--device", self.devices)
        return RunConfig(
            engine,
            device if device and not named else device_for(engine, named),
            one("--precision", self.precisions) or "fp32",
            one("--batch-size", self.batch_sizes) or DEFAULT_BATCH_SIZE,
            one("--threads", self.threads),
            one("--streams", self.streams) or 1,
            one("--input-type", self.input_types) or FLOAT32,
            one("--cuda-graphs", self.cuda_graphs) is not False,
        )


@dataclass(frozen=True)
class RowFilter:
    """Which rows there are, besides those of the settings that are named."""

    everything: bool = False
    only_tuned: bool = False
    objective: str | None = None
    strict: bool = False
    """Only a row that is shown to keep the accuracy may be named to ship."""
    timeout: float = DEFAULT_TIMEOUT
    """A row fails after this many seconds with no sign of life."""

    def __post_init__(self) -> None:
        if not 1 <= self.timeout <= 10**6:
            raise BadInput(f"--timeout takes seconds from 1 to 1,000,000, not {self.timeout:g}.")


@dataclass(frozen=True)
class Timing:
    warmup: int | None = None
    iterations: int | None = None
    rounds: int | None = None

    @property
    def turns(self) -> int:
        """How many rounds there are. Each times at least one batch."""
        asked = self.rounds or DEFAULT_ROUNDS
        return min(asked, self.iterations or asked)

    def share_of_round(self, number: int) -> int | None:
        """Of `iterations`, if those were asked for."""
        return self.iterations and len(range(number, self.iterations, self.turns))

    def __post_init__(self) -> None:
        require_range("--rounds", self.rounds, 2, 1000)
        require_range("--warmup", self.warmup, 0)
        require_range("--iterations", self.iterations, 1)


@dataclass(frozen=True)
class TuneOptions:
    objective: str | None = None
    max_latency_ms: float | None = None
    time_limit: float | None = None

    def __post_init__(self) -> None:
        if self.objective is not None:
            require_choice("--objective", self.objective, OBJECTIVES)
        if self.max_latency_ms is not None and not 0 < self.max_latency_ms < math.inf:
            raise BadInput(f"--max-latency takes milliseconds above zero, not {self.max_latency_ms:g}.")
        _require_seconds("--time-limit", self.time_limit)


def one(flag: str, values: tuple[T, ...]) -> T | None:
    if len(values) > 1:
        raise BadInput(f"{flag} takes one value in this command, not a list.")
    return values[0] if values else None


def _require_seconds(flag: str, value: float | None) -> None:
    if value is not None and not 0 <= value < math.inf:
        raise BadInput(f"{flag} takes a number of seconds, not {value:g}.")


def device_for(engine: str, name: str | None) -> Device:
    return ENGINES[engine].best_device() if name in (None, AUTO) else Device.parse(str(name))
