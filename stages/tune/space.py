"""The settings that the tuner may try: where it starts, and what lies one step from a setting."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from pipeline.engines import registry
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES, unsupported_reason
from pipeline.errors import Unavailable
from pipeline.feeds.registry import FEEDS, default_feed
from pipeline.images.preprocessing import FLOAT32, INPUT_TYPES, UINT8, Preprocess
from pipeline.results.records import Row
from pipeline.system import environment
from stages.common.options import AUTO, RunOptions, device_for

# A batch of this many pixels hides the cost of a call, and on a CPU still fits in the caches.
_PIXELS_IN_A_BATCH = {"cpu": 4 * 224 * 224, "gpu": 64 * 224 * 224}
_LARGEST_FIRST_BATCH, _LARGEST_BATCH = 64, 256
# The likeliest winners first, for when time is short.
_PRECISION_ORDER = ("int8", "fp16", "bf16", "tf32", "fp32")
_ENGINE_ORDER = ("trt", "openvino", "ort", "torch", "torch-compile")


@dataclass(frozen=True)
class Choice:
    config: RunConfig
    feed: str

    def __str__(self) -> str:
        return Row.of(self.config, self.feed).id

    def changed(self, **fields: object) -> "Choice":
        return replace(self, config=replace(self.config, **fields))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Space:
    named: RunOptions
    feeds: tuple[str, ...]
    preprocess: Preprocess
    precisions: tuple[str, ...]
    """Those that can be held to the budget."""
    for_throughput: bool
    starts_small: bool
    """There is a limit on latency, which a batch of one is likeliest to keep."""

    def starts(self) -> list[Choice]:
        """A good guess for each engine and precision. Raises Unavailable if none can run."""
        found, refusal = [], None
        for config in self._runtimes():
            try:
                registry.require(config)
                found.append(Choice(self._shaped(config), self._feeds(config)[0]))
            except Unavailable as error:
                if self.named.engines and len(self.named.precisions) == 1:
                    raise
                refusal = refusal or error
        if refusal and (not found or set(self.named.engines) - {each.config.engine for each in found}):
            raise refusal
        if not self.named.engines and not self.named.devices:  # a CPU does not beat a GPU
            found = [each for each in found if each.config.device.kind != "cpu"] or found
        return [each for each in found if not unsupported_reason(each.config)]

    def axes(self) -> list[Callable[[Choice], list[Choice]]]:
        return [self._divisions, self._batch_sizes, self._inputs]

    def _runtimes(self) -> Iterator[RunConfig]:
        for precision in (each for each in _PRECISION_ORDER if each in self.precisions):
            for engine in (each for each in _ENGINE_ORDER if each in (self.named.engines or ENGINES)):
                for device in dict.fromkeys(
                    device_for(engine, name) for name in self.named.devices or [AUTO]
                ):
                    kind = ENGINES[engine]
                    is_usual = kind.by_default and (device.kind, precision) not in kind.unusual
                    is_named = self.named.engines or (self.named.precisions and kind.by_default)
                    if (is_usual or is_named) and not unsupported_reason(
                        config := RunConfig(engine, device, precision)
                    ):
                        yield config

    def _shaped(self, config: RunConfig) -> RunConfig:
        named, is_wide = self.named, self.for_throughput and not self.starts_small
        fitting = _PIXELS_IN_A_BATCH["cpu" if config.device.kind == "cpu" else "gpu"] / math.prod(
            self.preprocess.size
        )
        batch_size = min(2 ** round(math.log2(max(fitting, 1))), _LARGEST_FIRST_BATCH) if is_wide else 1
        threads = max(named.threads, default=None)
        has_streams = is_wide and config.device.kind in ENGINES[config.engine].has_streams
        streams = (threads or environment.default_threads()) if has_streams else 1
        takes_bytes = self.for_throughput and config.precision == "int8"
        return replace(
            config,
            batch_size=_nearest(batch_size, named.batch_sizes),
            threads=threads,
            streams=_nearest(streams, named.streams),
            input_type=(named.input_types or [UINT8 if takes_bytes else FLOAT32])[0],
            cuda_graphs=any(named.cuda_graphs or [True]),
        )

    def _feeds(self, config: RunConfig) -> list[str]:
        if self.feeds:
            return list(self.feeds)
        order = ("dali", "simd") if config.device.kind == "cuda" else ("simd", "dali")
        found = [name for name in order if _is_installed(name)] or [default_feed()]
        return found if self.for_throughput else found[:1]

    def _divisions(self, choice: Choice) -> list[Choice]:
        """Other ways to share the CPUs out among threads and streams."""
        config, cores = choice.config, environment.default_threads()
        if config.device.kind != "cpu":
            return []
        total = config.threads or cores
        streams = self.named.streams or ((1, config.streams // 2, 2 * config.streams) * self.for_throughput)
        found = [choice.changed(streams=count) for count in streams if count and total % count == 0]
        # Hyper-threads help some models, and a small model is fastest on few cores.
        for count in self.named.threads or (total // 2, cores, environment.usable_cpus()):
            one_each = self.for_throughput and config.streams == total and not self.named.streams
            threads = None if count == cores and not self.named.threads else count
            found += [choice.changed(threads=threads, streams=count if one_each else config.streams)] * (
                count > 0
            )
        return found

    def _batch_sizes(self, choice: Choice) -> list[Choice]:
        size = choice.config.batch_size
        steps = (2, 0.5) if self.starts_small else (4, 0.25)
        near = [int(size * step) or 1 for step in steps if size * step <= _LARGEST_BATCH]
        return [
            choice.changed(batch_size=each) for each in self.named.batch_sizes or near * self.for_throughput
        ]

    def _inputs(self, choice: Choice) -> list[Choice]:
        found = [choice.changed(input_type=each) for each in self.named.input_types or INPUT_TYPES]
        return found + [replace(choice, feed=feed) for feed in self._feeds(choice.config)]


def _nearest(wanted: int, allowed: tuple[int, ...]) -> int:
    return min(allowed or [wanted], key=lambda each: abs(math.log(each / wanted)))


def _is_installed(feed: str) -> bool:
    try:
        FEEDS[feed].require()
    except Unavailable:
        return False
    return True
