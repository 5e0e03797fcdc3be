"""`pipe doctor`: checks each engine and feed with a tiny real run, in a process of its own."""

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
from pipeline.engines.registry import ENGINES, precisions_on, require
from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.errors import PipeError, Unavailable, summarize
from pipeline.feeds.base import CudaImages
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import Floats, Preprocess
from pipeline.precisions.registry import FP16, FP32, PRECISIONS
from pipeline.runtime.session import EngineSession, SessionSpec, start_session
from pipeline.system import installation
from pipeline.system.devices import CPU, CUDA, DEVICES, Device, require_gpu
from pipeline.system.worker import run_in_child
from stages.common.context import Context

_BATCH_SIZE = 4
_COLOR = (200, 120, 40)


@dataclass(frozen=True)
class Check:
    name: str
    device: str | None
    status: Literal["ok", "unavailable", "failed"]
    detail: str
    """What was run, or else the cause and how to fix it."""


def doctor() -> list[Check]:
    checks = [
        Check(name, None, "failed" if fault else "ok", fault or "no conflict found")
        for name, fault in installation.faults().items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        probes = list(_probes(Path(folder)))
        for name, device, probe in events.track(probes, "Trying each engine and feed", len(probes)):
            checks.append(_run_probe(name, device, probe))
    return checks


def _run_probe(name: str, device: Device | None, probe: Callable[[], str]) -> Check:
    device_name = str(device) if device else None
    try:
        with events.silenced():
            return Check(name, device_name, "ok", probe())
    except Unavailable as error:
        return Check(name, device_name, "unavailable", str(error))
    except PipeError as error:
        return Check(name, device_name, "failed", str(error))
    except Exception as error:  # a broken installation can raise anything
        advice = "Install pipe again in a fresh virtual environment."
        return Check(name, device_name, "failed", f"{summarize(error)}. {advice}")


def _probes(folder: Path) -> Iterator[tuple[str, Device | None, Callable[[], str]]]:
    """Yield each check's name and device, with a function that runs it and says what it did."""
    model = _TinyModel(folder / "bundle")
    for engine in ENGINES:
        for device in DEVICES:
            if precisions_on(engine, device.kind):
                yield engine, device, partial(model.try_engine, engine, device)
    for engine in ENGINES:
        if ENGINES[engine].reads == "plan":  # building may work even where running does not
            yield f"{engine} build", None, partial(model.try_build, engine)
    photo = folder / "photo.jpg"
    Image.new("RGB", (96, 64), _COLOR).save(photo, quality=95)
    for feed, device in (("pillow", CPU), ("simd", CPU), ("memory", CPU), ("dali", CPU), ("dali", CUDA)):
        yield feed, device, partial(_try_feed, feed, device, photo)


def _probe_config(engine: str, device: Device) -> RunConfig:
    """Return the engine's widest precision that needs no calibration. A plug-in may lack fp32."""
    names = [name for name in precisions_on(engine, device.kind) if not PRECISIONS[name].needs_calibration]
    if not names:
        raise Unavailable(
            f"Not checked, because {engine} runs only precisions that need calibration images. "
            f"Try it with `pipe eval --engine {engine} --data FOLDER`."
        )
    widest = max(names, key=lambda name: PRECISIONS[name].bits)
    return RunConfig(engine, device, widest, _BATCH_SIZE)


class _TinyModel:
    """A small ResNet with random weights. It is created when a check first needs it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._context: Context | None = None

    def try_engine(self, engine: str, device: Device) -> str:
        config = _probe_config(engine, device)
        require(config)
        from pipeline.precisions.parity import relative_error

        artifact = self._open_context().artifacts.for_config(config)
        with start_session(SessionSpec(self._path, config, artifact.path, "pillow", self._images)) as worker:
            error = relative_error(worker.call(EngineSession.logits), self._expected)
        limit = PRECISIONS[config.precision].parity_limit
        if config.precision != FP32.name:  # that limit is for the file, and the engine may round as well
            limit = max(limit, FP16.parity_limit)
        if not error <= limit:  # a NaN fails too
            raise PipeError(f"Its logits are off by {error:.1%}. Update the driver and the package.")
        return "ran a small ResNet, and its logits are correct"

    def try_build(self, engine: str) -> str:
        library = tensorrt_library.require()
        plan = self._open_context().artifacts.plan(_probe_config(engine, CUDA))
        return f"{library} built an engine of {plan.bytes:,} bytes"

    def _open_context(self) -> Context:
        if self._context is None:
            import torch

            from pipeline.models import weights
            from pipeline.models.zoo import registry

            architecture, preprocess = registry.describe("cifar_resnet8", classes=10)
            model = registry.build(architecture).eval()
            bundle = Bundle.create(self._path, Manifest(architecture, None, preprocess))
            bundle.write_model(weights.serialize(model.state_dict()))
            self._images = open_data(FAKE).first_of().sample(_BATCH_SIZE)
            feed = open_feed("pillow", self._images, preprocess, _BATCH_SIZE)
            batch = np.asarray(next(feed.batches()).images)
            self._expected = model(torch.from_numpy(batch)).detach().numpy()
            self._context = Context(bundle)
        return self._context


def _try_feed(feed: str, device: Device, photo: Path) -> str:
    if device == CUDA:
        require_gpu(device, "DALI on CUDA")
    color = run_in_child(partial(_mean_color, feed, device, photo))
    if not np.allclose(color, _COLOR, atol=3):
        raise PipeError(f"It decoded the colour {_COLOR} as {color.round().tolist()}. Install it again.")
    return "decoded and resized a JPEG, and its colour is correct"


def _mean_color(feed: str, device: Device, photo: Path) -> Floats:
    unnormalized = Preprocess((32, 32), mean=(0, 0, 0), std=(1, 1, 1), pixel_range=255)
    loader = open_feed(feed, Dataset("doctor", ALL_SPLIT, [str(photo)]), unnormalized, 1, device)
    images = next(loader.batches()).checked_images()
    if loader.decoder_failures:
        raise PipeError("It cannot decode a plain JPEG. Update the driver, and install it again.")
    pixels = images.to_host() if isinstance(images, CudaImages) else images
    return np.asarray(pixels.mean(axis=(0, 2, 3)))
