"""The races of gpu.py. Each contender has a process of its own, and they take turns."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import gpu_loops
import slow_reads
from loops import BenchRow
from PIL import Image
from turns import Scoreboard, race_loops

from pipeline.bundle import workspace
from pipeline.bundle.manifest import Manifest
from pipeline.bundle.store import Bundle
from pipeline.data.sources import open_data
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import require
from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.errors import Unavailable
from pipeline.feeds.registry import FEEDS, open_feed
from pipeline.system.devices import CPU, Device
from stages.common.context import Context

RACES = ("torch", "training", "ort", "trt", "fed", "reads")
_ROUNDS = 7
_PHOTO = (500, 375)


class GpuRaces:
    def __init__(self, work: Path, data: Path | None, device: Device) -> None:
        self._device = device
        self._board = Scoreboard()
        is_small = device == CPU
        self._batch, self._precision = (4, "fp32") if is_small else (32, "fp16")
        self._side = 64 if is_small else 224
        self._photos = data or _digits_as_photos(work / "photos", 32 if is_small else None)
        self._bundle = _seeded_resnet50(work / "bundle", self._side)

    def run(self, name: str) -> list[dict[str, Any]]:
        getattr(self, f"_{name}")()
        return self._board.records

    def _torch(self) -> None:
        self._against("a bare loop", "torch", gpu_loops.BareTorch)

    def _ort(self) -> None:
        self._against("a bare loop", "ort", gpu_loops.BareOrt)

    def _trt(self) -> None:
        name = {"tensorrt": "trtexec", "tensorrt_rtx": "tensorrt_rtx"}[tensorrt_library.require()]
        if not (program := shutil.which(name) or shutil.which(name, path="/usr/src/tensorrt/bin")):
            raise Unavailable(f"{name} is not on the PATH. It comes with TensorRT's archives, not from pip.")
        self._against(name, "trt", gpu_loops.Trtexec, program)

    def _fed(self) -> None:
        FEEDS["dali"].require()
        config = self._config(next(filter(self._can_run, ("trt", "ort")), "torch"))
        given = (
            self._bundle.path,
            self._photos,
            config,
            Context(self._bundle).artifacts.for_config(config).path,
        )
        ways = ("together", "feed", "engine")
        rates = race_loops({way: (gpu_loops.Fed, *given, way) for way in ways}, _ROUNDS)
        slower = list(map(min, rates["feed"], rates["engine"]))
        self._board.ratio(f"{config}, files to labels: the slower part", rates["together"], slower, least=0.9)

    def _reads(self) -> None:
        images = open_data(str(self._photos)).first_of("train")
        feed = open_feed("dali", images, self._bundle.preprocess, self._batch, self._device)
        slow_reads.compare(self._board, feed, _ROUNDS)

    def _training(self) -> None:
        require(self._config("torch"))
        given = self._photos, self._device, self._side, 4 * self._batch
        rates = race_loops(
            {"pipe": (gpu_loops.PipeTraining, *given), "plain": (gpu_loops.PlainTraining, *given)}, 4
        )
        self._board.ratio("training, images/s: a plain fp32 loop", rates["pipe"], rates["plain"], least=2.5)

    def _against(self, peer: str, engine: str, loop: type, *more: object) -> None:
        config = self._config(engine)
        require(config)
        given = (
            self._bundle.path,
            self._photos,
            config,
            Context(self._bundle).artifacts.for_config(config).path,
        )
        times = race_loops(
            {"pipe": (BenchRow, *given), "peer": (loop, *given, *more)}, 3 if more else _ROUNDS
        )
        self._board.ratio(f"{config}, ms: {peer}", times["pipe"], times["peer"], 0.97, 1.03)

    def _config(self, engine: str) -> RunConfig:
        return RunConfig(engine, self._device, self._precision, self._batch)

    def _can_run(self, engine: str) -> bool:
        try:
            require(self._config(engine))
        except Unavailable:
            return False
        return True


def _digits_as_photos(folder: Path, count: int | None) -> Path:
    if not folder.exists():
        digits = open_data("digits").split("train").sample(count)
        assert digits.targets is not None
        for number, (picture, target) in enumerate(zip(digits.images, digits.targets, strict=True)):
            assert not isinstance(picture, str)
            (folder / str(target)).mkdir(parents=True, exist_ok=True)
            enlarged = Image.fromarray(picture).resize(_PHOTO, Image.Resampling.BICUBIC)
            enlarged.save(folder / str(target) / f"{number}.jpg", quality=95)
    return folder


def _seeded_resnet50(path: Path, side: int) -> Bundle:
    if workspace.is_bundle(path):
        return Bundle(path)
    import torch

    from pipeline.models import weights
    from pipeline.models.zoo import registry

    torch.manual_seed(0)
    architecture, preprocess = registry.describe("torchvision/resnet50", 1000)
    # With each block's last norm at zero, fresh weights keep their activations within fp16's range.
    model = registry.build(replace(architecture, args={"zero_init_residual": True}))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data.clamp_(min=0.1)  # but not so that an exporter could drop the block
    bundle = Bundle.create(path, Manifest(architecture, None, replace(preprocess, size=(side, side))))
    bundle.write_model(weights.serialize(model.state_dict()))
    return bundle
