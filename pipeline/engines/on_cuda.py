"""The base of every CUDA runner: static input and output buffers, and a stream of its own.

A CUDA graph needs fixed addresses and a fixed shape. A short batch overwrites only the start of the input
buffer, and the logits of the remainder are dropped.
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


class _BufferSlot:
    """The buffers of one batch in flight. While the GPU computes one slot's batch, the other's is copied."""

    def __init__(self, runner: "CudaRunner", allocator: memory.Allocator) -> None:
        self.host_images = memory.pinned(runner.input_shape, runner.input_type)
        self.host_logits = memory.pinned(runner.output_shape, FLOAT32)
        self.staging_buffer = allocator.allocate(self.host_images.nbytes)
        self.uploaded = Event()
        self.finished = Event()
        self.image_count = 0
        self.device_batch: CudaImages | None = None
        """A batch that came in GPU memory. This reference keeps it alive until its logits are collected."""
        self.collect: Callable[[], object] = lambda: None


class CudaRunner(Runner):
    depth = 2

    def __init__(self, config: RunConfig, bundle: Bundle, allocator: memory.Allocator | None = None) -> None:
        gc.collect()  # freeing an earlier runner's memory during a graph capture would invalidate it
        driver.make_current(config.device)
        allocator = allocator or memory.allocator_for(config.device)
        self.input_type = config.input_type
        self.input_shape = bundle.preprocess.batch_shape(config.batch_size, config.input_type)
        self.output_shape = config.batch_size, bundle.manifest.architecture.classes + config.features
        self.stream = Stream()
        self._upload_stream = Stream()
        self._slots = deque(_BufferSlot(self, allocator) for _ in range(self.depth))
        self.input = allocator.allocate(self._slots[0].host_images.nbytes)
        self.output = allocator.allocate(self._slots[0].host_logits.nbytes)
        self.stream.clear(self.input.address, self.input.size)
        self.options = {
            "allocator": allocator.name,
            "tf32": allows_tf32(config.precision),
            "cuda_graphs": False,
        }

    @abstractmethod
    def enqueue(self) -> None:
        """Queue on `stream` the work that computes `output` from `input`."""

    def put(self, images: Images) -> None:
        self._enqueue_upload(images)
        self.stream.synchronize()

    def run(self) -> None:
        self.enqueue()
        self.stream.synchronize()

    def logits(self) -> Floats:
        collect = self._enqueue_download()
        return collect()

    def submit(self, images: Images) -> Callable[[], Floats]:
        self._enqueue_upload(images)
        self.enqueue()
        return self._enqueue_download()

    def copies(self) -> dict[str, Callable[[], None]]:
        """Return, for each direction, a function that queues a full batch's copy and changes no result."""
        slot = self._slots[-1]
        slot.collect()

        def host_to_device() -> None:
            self.stream.copy(slot.staging_buffer.address, slot.host_images.ctypes.data, self.input.size)

        def device_to_host() -> None:
            self.stream.copy(slot.host_logits.ctypes.data, self.output.address, self.output.size)

        return {"host_to_device": host_to_device, "device_to_host": device_to_host}

    def record_graph_capture(self, *, failure: str | None = None) -> None:
        """Record in `options` that a CUDA graph was captured, or why it was not."""
        self.options["cuda_graphs"] = failure is None
        if failure:
            self.add_note(f"It ran with no CUDA graph, because {failure}.")

    def _enqueue_upload(self, images: Images) -> None:
        """Take the next slot, and queue the copies that bring the batch into `input`."""
        if not 0 < images.shape[0] <= self.input_shape[0] or images.shape[1:] != self.input_shape[1:]:
            raise PipeError(f"A batch of {images.shape} does not fit an engine made for {self.input_shape}.")
        self._slots.rotate()
        slot = self._slots[0]
        slot.collect()  # the slot's previous batch must finish before its buffers are reused
        slot.image_count = images.shape[0]
        size = slot.host_images[: slot.image_count].nbytes
        if isinstance(images, CudaImages):
            slot.device_batch = images
            source = images.address
        else:
            slot.host_images[: slot.image_count] = images
            source = slot.staging_buffer.address
            self._upload_stream.copy(source, slot.host_images.ctypes.data, size)
            self._upload_stream.record(slot.uploaded)
            self.stream.wait_for(slot.uploaded)
        self.stream.copy(self.input.address, source, size)

    def _enqueue_download(self) -> Callable[[], Floats]:
        """Queue the copy of the logits to the host, and return a function that waits for them."""
        slot = self._slots[0]
        slot.collect()
        logits = slot.host_logits[: slot.image_count]
        self.stream.copy(logits.ctypes.data, self.output.address, logits.nbytes)
        self.stream.record(slot.finished)

        @functools.cache
        def collect() -> Floats:
            slot.finished.synchronize()
            slot.device_batch = None
            return np.array(logits)

        slot.collect = collect
        return collect
