"""A bundle's model, open for a service to call. On ONNX Runtime it never imports torch."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, starmap
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.bundle import workspace
from pipeline.bundle.store import Bundle
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import require_supported
from pipeline.engines.streams import Streams
from pipeline.errors import BadInput, reject_flags, require_range
from pipeline.feeds.base import Batch
from pipeline.feeds.pillow import fit
from pipeline.images import reading as pictures
from pipeline.images.preprocessing import UINT8, Floats, Pixels
from pipeline.images.reading import UnreadableImage
from pipeline.measure.accuracy import require_finite
from pipeline.runtime.predictions import Prediction, top_classes
from pipeline.system.devices import CPU
from stages.api.boundary import public
from stages.api.keywords import Keywords, Place, Running
from stages.common import tunings
from stages.common.context import Context
from stages.common.options import TuneOptions

T = TypeVar("T")
Picture = Place | bytes | bytearray | memoryview | Image.Image | NDArray[np.uint8]
"""A file's path or content, a Pillow image, or RGB bytes as height x width x 3 (or grey, or RGBA)."""

_CHANNELS = (1, 3, 4)
_LOADING = threading.Lock()  # Pillow reads a file on first use, and not safely from two threads


class Classifier:
    """Any number of threads may share one. Each decodes its own images, and they take turns on the engine."""

    def __init__(self, bundle: Bundle, config: RunConfig, artifact: Path) -> None:
        """Use `Classifier.open`."""
        self._bundle, self._config = bundle, config
        self.labels = tuple(map(bundle.label, range(bundle.manifest.architecture.classes)))
        self.engine, self.device, self.precision = config.engine, str(config.device), config.precision
        self._turns = threading.Semaphore(config.streams)
        # A GPU's context is bound to the thread that opened it.
        self._owner = None if config.device == CPU else ThreadPoolExecutor(1)
        self._streams = self._in_turn(lambda: Streams(config, bundle, artifact))

    @classmethod
    def open(
        cls,
        bundle: Place,
        *,
        engine: str | None = None,
        device: str | None = None,
        precision: str | None = None,
        batch_size: int | None = None,
        threads: int | None = None,
        streams: int | None = None,
        tuned: bool = False,
        objective: str | None = None,
        build: bool = True,
    ) -> Self:
        """Open a bundle, by default on ONNX Runtime in fp32.

        A file that the bundle lacks is made first. With `build=False` that raises Unavailable instead.
        """
        named = {"engine": engine, "device": device, "precision": precision}
        counts = {"batch_size": batch_size, "threads": threads, "streams": streams}
        with public():
            context = Context(workspace.open_bundle(Path(bundle)), may_build=build)
            if tuned:
                reject_flags("only without tuned=True", **named, **counts)
                if not (found := tunings.for_inference(context, TuneOptions(objective).objective)):
                    raise BadInput(
                        f"{bundle} has no tuning that holds on this machine. Run `pipe tune` here."
                    )
                config = found.config
            else:
                reject_flags("only with tuned=True", objective=objective)
                config = Keywords(Running, {**named, **counts}).running().config()
            require_supported(config)
            return cls(context.bundle, config, context.artifacts.for_config(config).path)

    def predict(self, images: Picture | Iterable[Picture], top: int = 5) -> list[Prediction]:
        """One prediction for each image, in order. Raises BadInput if one cannot be read."""
        require_range("top", top, 1)
        return [
            Prediction(name, top_classes(self._bundle, row, top))
            for names, logits in self._batches(images)
            for name, row in zip(names, logits, strict=True)
        ]

    def logits(self, images: Picture | Iterable[Picture]) -> Floats:
        """A row for each image, with a column for each of `labels`."""
        none = np.empty((0, len(self.labels)), np.float32)
        return np.concatenate([none, *(logits for _, logits in self._batches(images))])

    def _batches(self, images: Picture | Iterable[Picture]) -> Iterable[tuple[list[str], Floats]]:
        prepared = starmap(self._prepare, enumerate(_several(images)))
        while part := list(islice(prepared, self._config.batch_size)):
            yield [name for name, _ in part], self._infer(np.stack([pixels for _, pixels in part]))

    def _prepare(self, place: int, image: Any) -> tuple[str, Pixels]:
        """Before the next is asked for, since an iterator may close this one or draw over it."""
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else f"images[{place}]"
        return name, fit(_read(image, name), self._bundle.preprocess)

    def _infer(self, fitted: Pixels) -> Floats:
        images = fitted if self._config.input_type == UINT8 else self._bundle.preprocess.normalize(fitted)
        with public():
            logits = self._in_turn(lambda: self._streams.logits([Batch(images, np.arange(len(images)))]))
        require_finite(logits)
        return logits

    def _in_turn(self, work: Callable[[], T]) -> T:
        with self._turns:
            return self._owner.submit(work).result() if self._owner else work()


def _several(images: Any) -> Iterable[Any]:
    if hasattr(images, "ndim"):
        return images if images.ndim in (1, 4) and not _is_content(images) else [images]
    is_one = isinstance(images, str | os.PathLike | bytes | bytearray | Image.Image)
    return images if isinstance(images, Iterable) and not is_one and not hasattr(images, "read") else [images]


def _is_content(image: Any) -> bool:
    is_flat = isinstance(image, np.ndarray) and image.ndim == 1 and image.dtype == np.uint8
    return is_flat or isinstance(image, bytes | bytearray | memoryview)


def _read(image: Any, name: str) -> Image.Image:
    try:
        if isinstance(image, str | os.PathLike):
            return pictures.read_image(name)
        if _is_content(image) or hasattr(image, "read"):
            return pictures.decode_image(image.read() if hasattr(image, "read") else bytes(image), name)
        if isinstance(image, Image.Image):
            with _LOADING:
                return pictures.as_viewed(image, name)
    except UnreadableImage as error:
        raise BadInput(error.single_image_message) from error
    if not hasattr(image, "__array__"):
        raise BadInput(f"{name} is a {type(image).__name__}. Pass a path, bytes, a Pillow image or an array.")
    pixels = np.asarray(image)
    is_picture = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)
    if pixels.dtype != np.uint8 or not is_picture or not pixels.size:
        raise BadInput(
            f"{name} is {pixels.dtype} of shape {pixels.shape}. Pass RGB as uint8 of shape (height, width, "
            "3), and leave the normalising to pipe."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).convert("RGB")
