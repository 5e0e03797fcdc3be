"""A bundle's model, open for a service to call. On ONNX Runtime it never imports torch."""

import io
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice, starmap
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.bundle import workspace
from pipeline.bundle.store import Bundle
from pipeline.engines.base import RunConfig
from pipeline.engines.batch_sizes import StreamsBySize
from pipeline.engines.registry import require_supported
from pipeline.errors import BadInput, reject_flags, require_range
from pipeline.feeds.pillow import fit
from pipeline.images import deep, reading
from pipeline.images.deep_sample import DeepSample
from pipeline.images.preprocessing import Floats, Pixels
from pipeline.images.reading import Decoded, UnreadableImage
from pipeline.measure.accuracy import require_finite
from pipeline.runtime.predictions import OutputReader, Prediction
from pipeline.system.devices import CPU
from stages.api.boundary import api_call
from stages.api.keywords import StrPath
from stages.common import compression_verdict, tunings
from stages.common.context import Context
from stages.common.declarations import options_of
from stages.common.options import RunOptions, TuneOptions

T = TypeVar("T")
ImageInput = StrPath | bytes | bytearray | memoryview | Image.Image | NDArray[Any]
"""A file's path or content, a Pillow image, or RGB bytes as height x width x 3 (or grey, or RGBA).

A model with a value range also takes arrays of wider integers or of floats.
"""

_CHANNELS = (1, 3, 4)
_PILLOW_LOAD_LOCK = threading.Lock()  # Pillow loads a file lazily, which is not thread-safe


class Classifier:
    """A thread-safe classifier. Each thread decodes its own images, and waits for a free engine stream."""

    def __init__(self, context: Context, config: RunConfig) -> None:
        """Use `Classifier.open`."""
        bundle = context.bundle
        if config.device != CPU:  # its one thread runs one batch at a time, so a second stream would idle
            config = replace(config, streams=1)
        self._bundle = bundle
        self._context = context
        self._config = config
        self._reader = OutputReader(bundle)
        self.labels = tuple(map(bundle.label, range(bundle.manifest.architecture.classes)))
        self.engine = config.engine
        self.device = str(config.device)
        self.precision = config.precision
        self._has_warned_of_flat_image = False
        self._free_streams = threading.Semaphore(config.streams)
        # A GPU's context is bound to the thread that opened it.
        self._device_thread = None if config.device == CPU else ThreadPoolExecutor(1)
        self._streams = self._open_streams(with_features=self._reader.needs_features)
        self._feature_streams = self._streams if self._reader.needs_features else None
        self._opening = threading.Lock()

    @classmethod
    def open(
        cls,
        bundle: StrPath,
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
        run_keywords = {
            "engine": engine,
            "device": device,
            "precision": precision,
            "batch_size": batch_size,
            "threads": threads,
            "streams": streams,
        }
        with api_call():
            # open_bundle tests whether it can write, and sets a read-only bundle up in the cache.
            if build:
                opened = workspace.open_bundle(Path(bundle), for_inference=True)
            else:
                opened = Bundle(workspace.locate(Path(bundle)))
            context = Context(opened, may_build=build)
            values = options_of(RunOptions, TuneOptions).parse({**run_keywords, "objective": objective})
            if tuned:
                reject_flags("only without tuned=True", **run_keywords)
                tuning = tunings.for_inference(context, values.build(TuneOptions).objective)
                if not tuning:
                    raise BadInput(
                        f"{bundle} has no tuning that is valid on this machine. Run `pipe tune` here."
                    )
                config = tuning.config
            else:
                reject_flags("only with tuned=True", objective=objective)
                config = values.build(RunOptions).config()
            require_supported(config)
            compression_verdict.warn_if_lost(opened)
            return cls(context, config)

    def predict(self, images: ImageInput | Iterable[ImageInput], top: int = 5) -> list[Prediction]:
        """Return one prediction for each image, in order. Raises BadInput if one cannot be read."""
        require_range("top", top, 1)
        return [
            prediction
            for names, outputs in self._batches(images, self._streams)
            for prediction in self._reader.predictions(names, outputs, top)
        ]

    def logits(self, images: ImageInput | Iterable[ImageInput]) -> Floats:
        """Return a row for each image, with a column for each of `labels`. They are not calibrated."""
        return self._reader.logits(self._outputs(images, self._streams))

    def features(self, images: ImageInput | Iterable[ImageInput]) -> Floats:
        """Return a row for each image: its embedding, which is the input of the model's last layer."""
        with self._opening, api_call():
            self._feature_streams = self._feature_streams or self._open_streams(with_features=True)
        return self._reader.features(self._outputs(images, self._feature_streams))

    def _open_streams(self, *, with_features: bool) -> StreamsBySize:
        artifacts = self._context.artifacts
        config = artifacts.with_features(self._config) if with_features else self._config
        artifact = artifacts.for_config(config).path
        second_stage = self._context.second_stage(config)
        return self._run_on_engine(lambda: StreamsBySize(config, self._bundle, artifact, second_stage))

    def _outputs(self, images: ImageInput | Iterable[ImageInput], streams: StreamsBySize) -> Floats:
        empty = np.empty((0, len(self.labels) + streams.config.features), np.float32)
        return np.concatenate([empty, *(outputs for _, outputs in self._batches(images, streams))])

    def _batches(
        self, images: ImageInput | Iterable[ImageInput], streams: StreamsBySize
    ) -> Iterable[tuple[list[str], Floats]]:
        prepared = starmap(self._prepare, enumerate(_as_iterable(images)))
        while batch := list(islice(prepared, self._config.batch_size)):
            pixels = np.stack([pixels for _, pixels in batch])
            yield [name for name, _ in batch], self._infer(pixels, streams)

    def _prepare(self, index: int, image: Any) -> tuple[str, Pixels]:
        """Decode and resize an image now, because an iterator may close or overwrite it when it advances."""
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else f"images[{index}]"
        preprocess = self._bundle.preprocess
        decoded = _decode(image, name, takes_deep_arrays=preprocess.value_range is not None)
        if isinstance(decoded, np.ndarray) and not self._has_warned_of_flat_image:
            sample = DeepSample({name: deep.sample_values(decoded)})
            with api_call():
                self._has_warned_of_flat_image |= sample.warn_if_flat(preprocess.value_range)
        return name, fit(reading.to_rgb(decoded, preprocess.value_range), preprocess)

    def _infer(self, pixels: Pixels, streams: StreamsBySize) -> Floats:
        with api_call():
            logits = self._run_on_engine(lambda: streams.fitting(len(pixels)).logits_of_pixels(pixels))
        require_finite(logits)
        return logits

    def _run_on_engine(self, work: Callable[[], T]) -> T:
        with self._free_streams:
            return self._device_thread.submit(work).result() if self._device_thread else work()


def _as_iterable(images: Any) -> Iterable[Any]:
    """Return the images of a batch or a collection, or a single image in a list."""
    if hasattr(images, "ndim"):
        is_batch = images.ndim in (1, 4) and not _is_encoded(images)
        return images if is_batch else [images]
    is_single = isinstance(images, str | os.PathLike | bytes | bytearray | Image.Image) or hasattr(
        images, "read"
    )
    return images if isinstance(images, Iterable) and not is_single else [images]


def _is_encoded(image: Any) -> bool:
    """Return whether this is the content of an image file."""
    is_byte_vector = isinstance(image, np.ndarray) and image.ndim == 1 and image.dtype == np.uint8
    return is_byte_vector or isinstance(image, bytes | bytearray | memoryview)


def _decode(image: Any, name: str, *, takes_deep_arrays: bool) -> Decoded:
    try:
        if isinstance(image, str | os.PathLike):
            return reading.decode(name, name)
        if hasattr(image, "read"):
            return reading.decode(io.BytesIO(image.read()), name)
        if _is_encoded(image):
            return reading.decode(io.BytesIO(bytes(image)), name)
        if isinstance(image, Image.Image):
            with _PILLOW_LOAD_LOCK:
                return reading.decode_opened(image, name)
    except UnreadableImage as error:
        raise BadInput(error.single_image_message) from error
    return _from_array(image, name, takes_deep_arrays=takes_deep_arrays)


def _from_array(image: Any, name: str, *, takes_deep_arrays: bool) -> Decoded:
    if not hasattr(image, "__array__"):
        raise BadInput(f"{name} is a {type(image).__name__}. Pass a path, bytes, a Pillow image or an array.")
    pixels = np.asarray(image)
    has_image_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)
    is_bytes = pixels.dtype == np.uint8
    is_deep = takes_deep_arrays and not is_bytes and pixels.dtype.kind in "iuf"
    if not (is_bytes or is_deep) or not has_image_shape or not pixels.size:
        raise BadInput(
            f"{name} is {pixels.dtype} of shape {pixels.shape}. Pass RGB as uint8 of shape (height, width, "
            "3), without normalizing it. Only a model with a value range takes other types of number."
        )
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    if is_deep:
        return pixels[..., :3] if pixels.ndim == 3 else pixels
    return Image.fromarray(pixels).convert("RGB")
