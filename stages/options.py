"""Options that mean the same in every stage that takes them."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.convert.contract import PRECISIONS
from pipeline.devices import Device
from pipeline.engines import ENGINES, MAX_BATCH_SIZE
from pipeline.errors import require_choice, require_range
from pipeline.feeds import FEEDS

AUTO = "auto"
MAX_THREADS = 1024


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

    def __post_init__(self) -> None:
        for feed in self.feeds:
            require_choice("feed", feed, FEEDS)
        require_range("--limit", self.limit, 1)
        require_range("--workers", self.workers, 0, MAX_THREADS)


@dataclass(frozen=True)
class MakeOptions:
    """For the files that a stage makes because it lacks them."""

    calibration: str | None = None
    force: bool = False


@dataclass(frozen=True)
class RunOptions:
    """What was asked for by name. An empty tuple leaves the choice to the stage."""

    engines: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ()
    batch_sizes: tuple[int, ...] = ()
    threads: tuple[int, ...] = ()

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


@dataclass(frozen=True)
class Timing:
    warmup: int | None = None
    iterations: int | None = None

    def __post_init__(self) -> None:
        require_range("--warmup", self.warmup, 0)
        require_range("--iterations", self.iterations, 1)


def device_for(engine: str, name: str | None) -> Device:
    return ENGINES[engine].best_device() if name in (None, AUTO) else Device.parse(str(name))
