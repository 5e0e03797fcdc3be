"""What a user would write in pipe's place, each as its library's documentation shows it.

    python benchmarks/peers.py NAME MODEL WORK IMAGES

runs one of STREAMS without end, and prints a line for each image.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.images.reading import find_images
from pipeline.system import environment  # first, as it switches the peers' telemetry off

BATCH = 32
WORKERS = 2
CALIBRATION_IMAGES = 300
FP32 = "peer-fp32.onnx"
NNCF = "peer-nncf.xml"
ORT_INT8 = "peer-ort-int8.onnx"
THREADS = environment.default_threads()

Array = NDArray[Any]


class _Files:
    def __init__(self, model: str, paths: list[str]) -> None:
        import timm

        config = timm.data.resolve_data_config(timm.get_pretrained_cfg(model).to_dict())
        self._transform = timm.data.create_transform(**config)
        self._paths = paths

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Any:
        from PIL import Image

        return self._transform(Image.open(self._paths[index]).convert("RGB"))


def loader(model: str, folder: Path, batch_size: int = BATCH, passes: int = 1) -> Iterator[Array]:
    from torch.utils.data import DataLoader

    files: Any = _Files(model, find_images(folder) * passes)
    return (batch.numpy() for batch in DataLoader(files, batch_size, num_workers=WORKERS))


def make_files(model: str, work: Path, calibration: Path) -> None:
    """Export from timm, and quantise with each tool's defaults."""
    import nncf
    import openvino
    import timm
    import torch
    from onnxruntime import quantization

    images = list(itertools.islice(loader(model, calibration, 1), CALIBRATION_IMAGES))
    torch.onnx.export(
        timm.create_model(model, pretrained=True).eval(),
        (torch.from_numpy(np.concatenate(images[:2])),),
        work / FP32,
        input_names=["images"],
        dynamic_shapes=({0: "batch"},),
        external_data=False,
    )
    quantized = nncf.quantize(openvino.convert_model(work / FP32), nncf.Dataset(images))
    openvino.save_model(quantized, work / NNCF)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Array] | None:
            return {"images": images.pop()} if images else None

    quantization.quant_pre_process(work / FP32, work / "prepared.onnx", skip_symbolic_shape=True)
    quantization.quantize_static(work / "prepared.onnx", work / ORT_INT8, Reader())


@cache
def openvino_core() -> Any:
    """A peer imports nothing of pipe's, so this repeats its `shared_core`."""
    import openvino

    return openvino.Core()


def compiled(path: Path, hint: str, batch_size: int = 1, **config: object) -> Any:
    core = openvino_core()
    model = core.read_model(path)
    model.reshape([batch_size, *(side.get_length() for side in list(model.input().partial_shape)[1:])])
    return core.compile_model(
        model, "CPU", {"PERFORMANCE_HINT": hint, "INFERENCE_NUM_THREADS": THREADS, **config}
    )


def session(path: Path | bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def runner(name: str, model: str, work: Path, batch_size: int) -> Callable[[Array], Array]:
    """A call that gives a batch's logits."""
    if name == "openvino":
        request = compiled(work / NNCF, "LATENCY", batch_size).create_infer_request()
        return lambda images: request.infer(images, share_inputs=True, share_outputs=True)[0]
    if name == "ort":
        opened = session(work / ORT_INT8)
        return lambda images: opened.run(None, {"images": images})[0]
    import timm
    import torch

    torch.set_num_threads(THREADS)
    module = timm.create_model(model, pretrained=True).eval()
    return torch.inference_mode()(lambda images: module(torch.from_numpy(images)).numpy())


def _say(labels: Any) -> None:
    sys.stdout.write("".join(f"{label}\n" for label in labels))
    sys.stdout.flush()


def _in_batches(name: str, model: str, work: Path, batches: Iterator[Array]) -> None:
    run = runner(name, model, work, BATCH)
    for images in batches:
        _say(run(images).argmax(axis=1))


def _through_a_queue(_name: str, _model: str, work: Path, batches: Iterator[Array]) -> None:
    """The throughput hint, with as many requests in flight as OpenVINO asks for."""
    import openvino

    queue = openvino.AsyncInferQueue(compiled(work / NNCF, "THROUGHPUT"))
    queue.set_callback(lambda request, _: _say(request.get_output_tensor().data.argmax(axis=1)))
    for images in batches:
        for image in images:
            queue.start_async(image[None])


def _loader_alone(_name: str, _model: str, _work: Path, batches: Iterator[Array]) -> None:
    for images in batches:
        _say([0] * len(images))


STREAMS = dict.fromkeys(("timm", "ort", "openvino"), _in_batches) | {
    "openvino-queue": _through_a_queue,
    "dataloader": _loader_alone,
}

if __name__ == "__main__":
    name, model, work, folder = sys.argv[1:]
    STREAMS[name](name, model, Path(work), loader(model, Path(folder), passes=1000))  # type: ignore[operator]
