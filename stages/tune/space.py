"""The tuner's search space: where it starts, and the neighbours of a candidate."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES, require, unsupported_reason
from pipeline.errors import Unavailable
from pipeline.feeds.reduced import REDUCED
from pipeline.feeds.registry import FEEDS, default_feed
from pipeline.images.preprocessing import FLOAT32, INPUT_TYPES, UINT8, Preprocess
from pipeline.precisions.registry import PRECISIONS
from pipeline.results.records import Row
from pipeline.system import environment
from stages.common.options import AUTO, RunOptions, device_for

# A batch of this many pixels hides the overhead of a call, and on a CPU still fits in the caches.
_CPU_BATCH_PIXELS = 4 * 224 * 224
_GPU_BATCH_PIXELS = 64 * 224 * 224
_MAX_PIXELS_PER_THREAD = 16 * 224 * 224  # a larger batch gains nothing on a CPU, and is slow to time
_MAX_FIRST_BATCH = 64
_MAX_BATCH = 256


@dataclass(frozen=True)
class Candidate:
    config: RunConfig
    feed: str

    def __str__(self) -> str:
        return Row.of(self.config, self.feed).id

    def with_config(self, **changes: Any) -> "Candidate":
        return replace(self, config=replace(self.config, **changes))


Neighbours = Callable[[Candidate], list[Candidate]]


@dataclass(frozen=True)
class SearchSpace:
    named: RunOptions
    """The values that the user listed. The search keeps to them."""
    feeds: tuple[str, ...]
    preprocess: Preprocess
    precisions: tuple[str, ...]
    """Those whose accuracy can be checked."""
    for_throughput: bool
    has_latency_limit: bool
    """If so, the search starts at batch size 1, which is the likeliest to be within the limit."""
    batch_factor: int = 1
    """A compressed model does less with each image, so it starts with a larger batch."""
    has_large_jpegs: bool = False
    """If the validation images are such, the reduced feed can be checked on them, and is tried first."""

    def starting_points(self) -> list[Candidate]:
        """Return a good guess for each engine and precision. Raises Unavailable if a named one cannot run."""
        candidates = []
        first_error = None
        for config in self._engines_and_precisions():
            try:
                require(config)
            except Unavailable as error:
                if self.named.engines and len(self.named.precisions) == 1:
                    raise
                first_error = first_error or error
            else:
                candidates.append(Candidate(self._first_guess(config), self._feeds_for(config)[0]))
        missing_engines = set(self.named.engines) - {candidate.config.engine for candidate in candidates}
        if first_error and (missing_engines or not candidates):
            raise first_error
        on_gpu = [candidate for candidate in candidates if candidate.config.device.kind != "cpu"]
        if on_gpu and not self.named.engines and not self.named.devices:  # a CPU does not beat a GPU
            candidates = on_gpu
        return [candidate for candidate in candidates if not unsupported_reason(candidate.config)]

    def axes(self) -> list[Neighbours]:
        first = [self._reduce_decoding] if self.has_large_jpegs else []
        return [
            *first,
            self._vary_threads_and_streams,
            self._vary_batch_size,
            self._vary_layout,
            self._vary_input,
        ]

    def _engines_and_precisions(self) -> Iterator[RunConfig]:
        """Yield the likeliest winners first, in case time runs out."""
        engines = [name for name in self.named.engines or ENGINES if ENGINES[name].tuning_order is not None]
        engines.sort(key=lambda name: ENGINES[name].tuning_order or 0)
        for precision in sorted(self.precisions, key=lambda name: PRECISIONS[name].bits):
            for engine in engines:
                devices = dict.fromkeys(device_for(engine, name) for name in self.named.devices or [AUTO])
                for device in devices:
                    config = RunConfig(engine, device, precision)
                    if self._is_wanted(config) and not unsupported_reason(config):
                        yield config

    def _is_wanted(self, config: RunConfig) -> bool:
        if self.named.engines:
            return True
        engine = ENGINES[config.engine]
        is_usual = (config.device.kind, config.precision) not in engine.only_on_request
        return engine.by_default and (is_usual or bool(self.named.precisions))

    def _first_guess(self, config: RunConfig) -> RunConfig:
        named = self.named
        threads = max(named.threads, default=None)
        batch_size = 1
        streams = 1
        if self.for_throughput and not self.has_latency_limit:
            pixels = _CPU_BATCH_PIXELS if config.device.kind == "cpu" else _GPU_BATCH_PIXELS
            images = max(self.batch_factor * pixels / math.prod(self.preprocess.size), 1)
            batch_size = min(2 ** round(math.log2(images)), _MAX_FIRST_BATCH)
            if config.device.kind == "cpu" and "cpu" in ENGINES[config.engine].stream_devices:
                streams = threads or environment.default_threads()
        prefers_bytes = self.for_throughput and PRECISIONS[config.precision].bits <= 8
        usual_input_type = UINT8 if prefers_bytes else FLOAT32
        return replace(
            config,
            batch_size=_nearest(batch_size, named.batch_sizes),
            threads=threads,
            streams=_nearest(streams, named.streams),
            input_type=named.input_types[0] if named.input_types else usual_input_type,
            cuda_graphs=any(named.cuda_graphs or [True]),
            nhwc=_has_layout_choice(config) and all(named.nhwc or [False]),
        )

    def _feeds_for(self, config: RunConfig) -> list[str]:
        if self.feeds:
            return list(self.feeds)
        preferred = ("dali", "simd") if config.device.kind == "cuda" else ("simd", "dali")
        installed = [name for name in preferred if _is_installed(name)] or [default_feed()]
        return installed if self.for_throughput else installed[:1]

    def _reduce_decoding(self, candidate: Candidate) -> list[Candidate]:
        is_open = self.for_throughput and not self.feeds and _is_installed(REDUCED)
        return [replace(candidate, feed=REDUCED)] if is_open else []

    def _vary_threads_and_streams(self, candidate: Candidate) -> list[Candidate]:
        config = candidate.config
        if config.device.kind != "cpu":  # a second stream fills the gaps between the first one's kernels
            counts = self.named.streams or ((1, 2) if self.for_throughput else ())
            return [candidate.with_config(streams=count) for count in counts]
        cores = environment.default_threads()
        total_threads = config.threads or cores
        stream_counts = self.named.streams
        if not stream_counts and self.for_throughput:
            stream_counts = (1, config.streams // 2, 2 * config.streams)
        neighbours = [
            candidate.with_config(streams=count)
            for count in stream_counts
            if count and total_threads % count == 0
        ]
        one_thread_each = self.for_throughput and config.streams == total_threads and not self.named.streams
        # Hyper-threads help some models, and a small model is fastest on few cores.
        for count in self.named.threads or (total_threads // 2, cores, environment.usable_cpus()):
            if count > 0:
                is_default = count == cores and not self.named.threads
                threads = None if is_default else count
                streams = count if one_thread_each else config.streams
                neighbours.append(candidate.with_config(threads=threads, streams=streams))
        return neighbours

    def _vary_batch_size(self, candidate: Candidate) -> list[Candidate]:
        sizes = list(self.named.batch_sizes)
        if not sizes and self.for_throughput:
            size = candidate.config.batch_size
            factor = 2 if self.has_latency_limit else 4
            larger = [size * factor] if size * factor <= self._max_batch_size(candidate.config) else []
            sizes = [*larger, max(size // factor, 1)]
        return [candidate.with_config(batch_size=size) for size in sizes]

    def _max_batch_size(self, config: RunConfig) -> int:
        if config.device.kind != "cpu":
            return _MAX_BATCH
        pixels = self.batch_factor * config.threads_per_stream * _MAX_PIXELS_PER_THREAD
        return min(pixels // math.prod(self.preprocess.size), _MAX_BATCH)

    def _vary_layout(self, candidate: Candidate) -> list[Candidate]:
        if not _has_layout_choice(candidate.config):
            return []
        return [candidate.with_config(nhwc=nhwc) for nhwc in self.named.nhwc or (False, True)]

    def _vary_input(self, candidate: Candidate) -> list[Candidate]:
        input_types = self.named.input_types or INPUT_TYPES
        neighbours = [candidate.with_config(input_type=input_type) for input_type in input_types]
        return neighbours + [replace(candidate, feed=feed) for feed in self._feeds_for(candidate.config)]


def _has_layout_choice(config: RunConfig) -> bool:
    return config.device.kind in ENGINES[config.engine].nhwc_devices


def _nearest(wanted: int, allowed: tuple[int, ...]) -> int:
    return min(allowed or [wanted], key=lambda value: abs(math.log(value / wanted)))


def _is_installed(feed: str) -> bool:
    try:
        FEEDS[feed].require()
    except Unavailable:
        return False
    return True
