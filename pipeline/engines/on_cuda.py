"""How every engine runs on CUDA: between two buffers that never move, on a stream of its own.

Fixed addresses and one shape are what a CUDA graph needs. A short batch leaves the rest of the input as it
was, and those logits are dropped.
"""

import functools
import gc
from abc import abstractmethod
from collections import deque
from collections.abc import Callable

import numpy as np

from pipeline.bundle.store import Bundle
from pipeline.engines.base import RunConfig, Runner, allows_tf32
from pipeline.errors import PipeError
from pipeline.feeds.base import CudaImages, Images
from pipeline.images.preprocessing import FLOAT32, Floats
from pipeline.system.cuda import driver, memory
from pipeline.system.cuda.driver import Event, Stream


class _Lane:
    """One batch's way in and out. While the GPU computes one lane's batch, the other's is copied."""

    def __init__(self, runner: "CudaRunner", allocator: memory.Allocator) -> None:
        self.images = memory.pinned(runner.input_shape, runner.input_type)
        self.logits = memory.pinned(runner.output_shape, FLOAT32)
        self.landing = allocator.allocate(self.images.nbytes)
        self.landed, self.finished = Event(), Event()
        self.count = 0
        self.borrowed: CudaImages | None = None
        self.collect: Callable[[], object] = lambda: None


class CudaRunner(Runner):
    depth = 2

    def __init__(self, config: RunConfig, bundle: Bundle, allocator: memory.Allocator | None = None) -> None:
        gc.collect()  # freeing an earlier runner's memory in the middle of a capture would spoil it
        driver.make_current(config.device)
        allocator = allocator or memory.allocator_for(config.device)
        self.input_type = config.input_type
        self.input_shape = bundle.preprocess.batch_shape(config.batch_size, config.input_type)
        self.output_shape = config.batch_size, bundle.manifest.architecture.classes
        self.stream, self._uploads = Stream(), Stream()
        self._lanes = deque(_Lane(self, allocator) for _ in range(self.depth))
        self.input = allocator.allocate(self._lanes[0].images.nbytes)
        self.output = allocator.allocate(self._lanes[0].logits.nbytes)
        self.stream.clear(self.input.address, self.input.size)
        self.options = {
            "allocator": allocator.name,
            "tf32": allows_tf32(config.precision),
            "cuda_graphs": False,
        }

    @abstractmethod
    def enqueue(self) -> None:
        """Queue on `stream` the work that turns `input` into `output`."""

    def put(self, images: Images) -> None:
        self._load(images)
        self.stream.synchronize()

    def run(self) -> None:
        self.enqueue()
        self.stream.synchronize()

    def logits(self) -> Floats:
        return self._unload()()

    def submit(self, images: Images) -> Callable[[], Floats]:
        self._load(images)
        self.enqueue()
        return self._unload()

    def copies(self) -> dict[str, Callable[[], None]]:
        """Calls that queue on `stream` a whole batch's copy each way, and change no result."""
        lane, copy = self._lanes[-1], self.stream.copy
        lane.collect()
        return {
            "host_to_device": lambda: copy(lane.landing.address, lane.images.ctypes.data, self.input.size),
            "device_to_host": lambda: copy(lane.logits.ctypes.data, self.output.address, self.output.size),
        }

    def note_graphs(self, *, refusal: str | None = None) -> None:
        self.options["cuda_graphs"] = refusal is None
        if refusal:
            self.remark(f"It ran with no CUDA graph, as {refusal}.")

    def _load(self, images: Images) -> None:
        if not 0 < images.shape[0] <= self.input_shape[0] or images.shape[1:] != self.input_shape[1:]:
            raise PipeError(f"A batch of {images.shape} does not fit an engine made for {self.input_shape}.")
        self._lanes.rotate()
        lane = self._lanes[0]
        lane.collect()  # its last batch has to be out of its buffers
        lane.count = images.shape[0]
        size = lane.images[: lane.count].nbytes
        if isinstance(images, CudaImages):
            lane.borrowed, source = images, images.address
        else:
            lane.images[: lane.count], source = images, lane.landing.address
            self._uploads.copy(source, lane.images.ctypes.data, size)
            self._uploads.record(lane.landed)
            self.stream.wait_for(lane.landed)
        self.stream.copy(self.input.address, source, size)

    def _unload(self) -> Callable[[], Floats]:
        lane = self._lanes[0]
        lane.collect()
        logits = lane.logits[: lane.count]
        self.stream.copy(logits.ctypes.data, self.output.address, logits.nbytes)
        self.stream.record(lane.finished)

        @functools.cache
        def collect() -> Floats:
            lane.finished.synchronize()
            lane.borrowed = None
            return np.array(logits)

        lane.collect = collect
        return collect
