"""`pipe doctor`: what works here, each thing proved by a tiny real run in a process of its own."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from pipeline import events
from pipeline.bundle.manifest import Manifest
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import ALL_SPLIT, Dataset
from pipeline.data.sources import FAKE, open_data
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES, require
from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.errors import PipeError, Unavailable, summarize
from pipeline.feeds.base import CudaImages
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import Floats, Preprocess
from pipeline.precisions.registry import FP32
from pipeline.runtime.session import EngineSession, SessionSpec, start_session
from pipeline.system import installation
from pipeline.system.devices import CPU, CUDA, DEVICES, Device, require_gpu
from pipeline.system.worker import run_in_child
from stages.common.context import Context

_BATCH = 4
_COLOUR = (200, 120, 40)


@dataclass(frozen=True)
class Check:
    name: str
    device: str | None
    status: Literal["ok", "unavailable", "failed"]
    detail: str
    """What was run, or else the cause and how to mend it."""


def doctor() -> list[Check]:
    with tempfile.TemporaryDirectory() as folder:
        trials = list(_trials(Path(folder)))
        checks = [
            Check(name, None, "failed" if fault else "ok", fault or "nothing clashes with it")
            for name, fault in installation.faults().items()
        ]
        for name, device, trial in events.track(trials, "Trying each engine and feed", len(trials)):
            where = str(device) if device else None
            try:
                with events.silenced():
                    checks.append(Check(name, where, "ok", trial()))
            except Unavailable as error:
                checks.append(Check(name, where, "unavailable", str(error)))
            except PipeError as error:
                checks.append(Check(name, where, "failed", str(error)))
            except Exception as error:  # a broken install is just what is being looked for
                advice = "Install pipe again in a fresh virtual environment."
                checks.append(Check(name, where, "failed", f"{summarize(error)}. {advice}"))
    return checks


def _trials(folder: Path) -> Iterator[tuple[str, Device | None, Callable[[], str]]]:
    model = _TinyModel(folder / "bundle")
    for name, engine in ENGINES.items():
        for device in (device for device in DEVICES if device.kind in engine.precisions):
            yield name, device, partial(model.try_engine, RunConfig(name, device, "fp32", _BATCH))
    yield "trt build", None, model.try_build
    photo = folder / "photo.jpg"
    Image.new("RGB", (96, 64), _COLOUR).save(photo, quality=95)
    for feed, device in (("pillow", CPU), ("simd", CPU), ("memory", CPU), ("dali", CPU), ("dali", CUDA)):
        yield feed, device, partial(_try_feed, feed, device, photo)


class _TinyModel:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._context: Context | None = None

    def try_engine(self, config: RunConfig) -> str:
        require(config)
        from pipeline.precisions.parity import relative_error

        artifact = self._prepared().artifacts.for_config(config)
        with start_session(SessionSpec(self._path, config, artifact.path, "pillow", self._images)) as worker:
            error = relative_error(worker.call(EngineSession.logits), self._expected)
        if not error <= FP32.parity_limit:
            raise PipeError(f"Its logits are off by {error:.1%}. Update the driver and the package.")
        return "ran a small ResNet, and its logits are right"

    def try_build(self) -> str:
        library = tensorrt_library.require()
        built = self._prepared().artifacts.plan(RunConfig("trt", CUDA, FP32.name, _BATCH))
        return f"{library} built an engine of {built.bytes:,} bytes"

    def _prepared(self) -> Context:
        if self._context is None:
            import torch

            from pipeline.models import weights
            from pipeline.models.zoo import registry

            architecture, preprocess = registry.describe("cifar_resnet8", classes=10)
            model = registry.build(architecture).eval()
            bundle = Bundle.create(self._path, Manifest(architecture, None, preprocess))
            weights.store(bundle, weights.serialize(model.state_dict()))
            self._images = open_data(FAKE).first_of().sample(_BATCH)
            batch = np.asarray(next(open_feed("pillow", self._images, preprocess, _BATCH).batches()).images)
            self._expected = model(torch.from_numpy(batch)).detach().numpy()
            self._context = Context(bundle)
        return self._context


def _try_feed(feed: str, device: Device, photo: Path) -> str:
    if device == CUDA:
        require_gpu(device, "DALI on CUDA")
    colour = run_in_child(partial(_mean_colour, feed, device, photo))
    if not np.allclose(colour, _COLOUR, atol=3):
        raise PipeError(f"It read the colour {_COLOUR} as {colour.round().tolist()}. Install it again.")
    return "decoded and resized a JPEG, and its colour is right"


def _mean_colour(feed: str, device: Device, photo: Path) -> Floats:
    in_grey_levels = Preprocess((32, 32), mean=(0, 0, 0), std=(1, 1, 1), pixel_range=255)
    opened = open_feed(feed, Dataset("doctor", ALL_SPLIT, [str(photo)]), in_grey_levels, 1, device)
    images = next(opened.batches()).whole()
    if opened.decoder_failures:
        raise PipeError("It cannot decode a plain JPEG. Update the driver, and install it again.")
    pixels = images.to_host() if isinstance(images, CudaImages) else images
    return np.asarray(pixels.mean(axis=(0, 2, 3)))
