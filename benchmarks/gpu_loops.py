"""The contenders of gpu.py. `turn` gives a batch's milliseconds, or for feeding and training a rate."""

import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np

from pipeline.bundle.store import Bundle
from pipeline.data.sources import open_data
from pipeline.engines.base import RunConfig
from pipeline.engines.streams import Streams
from pipeline.errors import PipeError
from pipeline.feeds.registry import default_feed, open_feed
from pipeline.images.augmentation import MIRROR, RESIZED_CROP
from pipeline.measure.clock import Duration, rate
from pipeline.system import environment
from pipeline.system.devices import Device
from pipeline.tasks.classification import ClassificationTask

_TURN_SECONDS = 0.25
_RATE_SECONDS = 1.0


class _Bare:
    """Calls that are queued back to back, and timed together until the device has finished."""

    _run: Callable[[], object]
    _wait: Callable[[], object]

    def turn(self) -> float:
        once = self._seconds(2)
        return 1000 * statistics.median(self._seconds(int(_TURN_SECONDS / 3 / once) + 1) for _ in range(3))

    def _seconds(self, calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            self._run()
        self._wait()
        return (time.perf_counter() - started) / calls


def _batch(bundle: Path, photos: Path, size: int) -> Any:
    """Real pixels, since a GPU that multiplies zeros draws less power and so runs faster."""
    images = open_data(str(photos)).first_of().sample(size)
    return next(open_feed("pillow", images, Bundle(bundle).preprocess, size).batches()).checked_images()


class BareTorch(_Bare):
    def __init__(self, bundle: Path, photos: Path, config: RunConfig, artifact: Path) -> None:
        import safetensors.torch
        import torch
        import torchvision

        torch.backends.cudnn.benchmark = True
        device = config.device.kind
        dtype = torch.float16 if config.precision == "fp16" else torch.float32
        model = torchvision.models.resnet50().eval()
        model.load_state_dict(safetensors.torch.load_file(artifact))
        model = model.to(device, dtype, memory_format=torch.channels_last)
        images = torch.from_numpy(_batch(bundle, photos, config.batch_size)).to(device)
        self._run = self._forward = torch.inference_mode()(
            lambda: model(images.to(dtype, memory_format=torch.channels_last)).float()
        )
        self._wait = torch.cuda.synchronize if device == "cuda" else lambda: None
        if device == "cuda":
            self._seconds(3)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self._logits = self._forward()
            self._run = graph.replay


class BareOrt(_Bare):
    def __init__(self, bundle: Path, photos: Path, config: RunConfig, artifact: Path) -> None:
        import onnxruntime as ort

        device = config.device.kind
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("batch", config.batch_size)
        on_cuda = [("CUDAExecutionProvider", {"enable_cuda_graph": "1"})]
        if device == "cuda":
            ort.preload_dlls()
        session = ort.InferenceSession(
            artifact, options, on_cuda if device == "cuda" else ["CPUExecutionProvider"]
        )
        if not session.get_providers()[0].lower().startswith(device):
            raise PipeError("The bare session fell back to the CPU.")
        self._images = ort.OrtValue.ortvalue_from_numpy(_batch(bundle, photos, config.batch_size), device)
        self._logits = ort.OrtValue.ortvalue_from_shape_and_type(
            [config.batch_size, 1000], np.float32, device
        )
        binding = session.io_binding()
        binding.bind_ortvalue_input("images", self._images)
        binding.bind_ortvalue_output("logits", self._logits)
        queued = ort.RunOptions()
        queued.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._run = lambda: session.run_with_iobinding(binding, queued)
        self._wait = binding.synchronize_outputs


class Trtexec:
    def __init__(self, bundle: Path, photos: Path, config: RunConfig, artifact: Path, program: str) -> None:
        images = _batch(bundle, photos, config.batch_size)
        raw = bundle / "images.raw"
        images.tofile(raw)
        self._command = [
            *(program, f"--loadEngine={artifact}", f"--shapes=images:{'x'.join(map(str, images.shape))}"),
            *(f"--loadInputs=images:{raw}", "--duration=1"),
            *("--useCudaGraph", "--noDataTransfers", "--useSpinWait"),  # TensorRT 11's defaults, but not 10's
        ]

    def turn(self) -> float:
        finished = subprocess.run(self._command, capture_output=True, text=True, check=False)
        if not (match := re.search(r"GPU Compute Time: .*median = ([\d.e+-]+) ms", finished.stdout)):
            raise PipeError(f"{self._command[0]} did not run the plan: {finished.stderr.strip()[-300:]}")
        return float(match[1])


class _Rate:
    _steps: Iterator[int]
    """Gives the number of images that each has finished."""

    def turn(self) -> float:
        next(self._steps)  # which was prepared while the others had their turns
        started = time.perf_counter()
        images = 0
        while (seconds := time.perf_counter() - started) < _RATE_SECONDS:
            images += next(self._steps)
        return images / seconds


class Fed(_Rate):
    """DALI into an engine, or either alone."""

    def __init__(self, bundle: Path, photos: Path, config: RunConfig, artifact: Path, way: str) -> None:
        self._streams = Streams(config, Bundle(bundle), artifact)
        self._way = way
        self._size = config.batch_size
        images = open_data(str(photos)).first_of()
        batches = self._streams.feed("dali", images).batches(np.arange(self._size * 50_000) % len(images))
        if way == "engine":
            self._streams.put(next(batches).checked_images())
        elif way == "feed":
            self._steps = (len(batch.indices) for batch in batches)
        else:
            self._steps = (len(logits.argmax(axis=1)) for _, logits in self._streams.infer(batches))

    def turn(self) -> float:
        if self._way == "engine":
            return rate(self._size, self._streams.time(Duration(2, _RATE_SECONDS)))
        return super().turn()


class PlainTraining(_Rate):
    """As the PyTorch ImageNet example trains, with torch's defaults: so its convolutions use TF32."""

    def __init__(self, photos: Path, device: Device, side: int, batch_size: int) -> None:
        self._steps = self._train(photos, device.kind, side, batch_size)

    def _train(self, photos: Path, device: str, side: int, batch_size: int) -> Iterator[int]:
        import torch
        from torchvision import datasets, models, transforms

        torch.backends.cudnn.benchmark = True
        steps = transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip(), transforms.ToTensor()
        normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        images = datasets.ImageFolder(photos, transforms.Compose([*steps, normalize]))
        endless = torch.utils.data.RandomSampler(images, num_samples=batch_size * 10_000)
        loader = torch.utils.data.DataLoader(
            images,
            batch_size,
            sampler=endless,
            num_workers=environment.usable_cpus(),
            pin_memory=device == "cuda",
        )
        model = models.resnet50().to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4)
        for pictures, targets in loader:
            loss = torch.nn.functional.cross_entropy(
                model(pictures.to(device, non_blocking=True)), targets.to(device)
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()
            yield batch_size


class PipeTraining(_Rate):
    def __init__(self, photos: Path, device: Device, side: int, batch_size: int) -> None:
        self._steps = self._train(photos, device, side, batch_size)

    def _train(self, photos: Path, device: Device, side: int, batch_size: int) -> Iterator[int]:
        from pipeline.engines.pytorch import torch_device
        from pipeline.feeds.tensors import StreamingLoader
        from pipeline.models.zoo import registry
        from pipeline.system.distributed.dist_info import DistInfo
        from pipeline.system.distributed.process_group import ProcessGroup
        from pipeline.training import runtime
        from pipeline.training.history import TrainState
        from pipeline.training.loop import LabelledFeed, Trainer
        from pipeline.training.settings import TrainSettings
        from stages.train import defaults

        architecture, usual = registry.describe("torchvision/resnet50", 1000)
        model = registry.build(architecture)
        tensor_device = torch_device(device)
        preprocess = replace(usual, size=(side, side))
        dataset = open_data(str(photos)).first_of()
        images = dataset.take(np.arange(max(len(dataset), 200 * batch_size)) % len(dataset))  # a long epoch
        assert images.targets is not None
        precision = defaults.precision(model, batch_size * side * side, tensor_device)
        settings = TrainSettings(
            batch_size=batch_size, lr=0.01, augment=(RESIZED_CROP, MIRROR), precision=precision
        )
        feed = StreamingLoader(
            open_feed(default_feed(), images, preprocess, batch_size, device), tensor_device
        )
        with runtime.prepared(environment.default_threads()):
            trainer = Trainer(
                model,
                LabelledFeed(feed, images.targets, preprocess.size),
                settings,
                ProcessGroup(DistInfo(), tensor_device),
                task=ClassificationTask(settings.label_smoothing),
            )
            while True:
                counted = 0.0
                for _ in trainer.rest_of_epoch(Event()):
                    yield int(trainer.state.running.images - counted)
                    counted = trainer.state.running.images
                trainer.state = TrainState()
