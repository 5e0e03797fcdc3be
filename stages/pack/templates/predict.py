"""Labels images: `python predict.py IMAGE...` prints a line of JSON for each. README.md has the model card.

In a service, make one `Classifier()`, and call its `predict` from any thread.
"""

import argparse
import io
import json
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

File = str | Path | bytes
HERE = Path(__file__).parent
PACK = json.loads((HERE / "pack.json").read_bytes())
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "PPM")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")


def read(source: File) -> Image.Image:
    """Upright, and in 8-bit RGB."""
    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS) as opened:
        image = ImageOps.exif_transpose(opened)
    if image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        values = values * 255 if values.max() <= 1 else values
        image = Image.fromarray(values.clip(0, 255).round().astype(np.uint8))
    elif image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    return image.convert("RGB")


def prepare(image: Image.Image, how: dict[str, Any], input_type: str = "float32") -> NDArray[Any]:
    """The model's input for one image. A change to any rounding here changes labels."""
    height, width = how["size"]
    tall, wide = (math.floor(side / how["crop_fraction"]) for side in (height, width))
    if how["resize"] != "squash":
        choose = max if how["resize"] == "crop" else min
        by_width, by_height = image.height * wide // image.width, image.width * tall // image.height
        tall, wide = max(choose(by_width, tall), 1), max(choose(by_height, wide), 1)
    top, left = (round(spare / 2) if spare > 0 else -(-spare // 2) for spare in (tall - height, wide - width))
    resample = Image.Resampling[how["interpolation"].upper()]
    order = -1 if how["channel_order"] == "bgr" else 1
    if tall * wide > 16 * height * width and how["resize"] != "pad" and how["crop_fraction"] <= 1:
        across, down = image.width / wide, image.height / tall  # a sliver, whose window alone is resized
        right, bottom = left * across + width * across, top * down + height * down
        box = left * across, top * down, min(right, image.width), min(bottom, image.height)
        window = image.resize((width, height), resample, box)
    else:
        colour = tuple(max(0, round(mean * 255 / how["pixel_range"])) for mean in how["mean"])
        window = Image.new("RGB", (width, height), colour[::order])
        window.paste(image.resize((wide, tall), resample), (-left, -top))
    if input_type == "uint8":
        return np.asarray(window)
    mean, std = (np.array(how[name], np.float32) * (255 / how["pixel_range"]) for name in ("mean", "std"))
    return np.asarray((np.asarray(window)[..., ::order] - mean) / std).transpose(2, 0, 1)


def open_model() -> Callable[[NDArray[Any]], Any]:
    path, options = str(HERE / "model.onnx"), PACK["engine_options"]
    if PACK["engine"] == "openvino":
        import openvino

        model = openvino.Core().compile_model(path, "CPU", options)
        return lambda images: model.create_infer_request().infer(images)[0]
    import onnxruntime

    provider, session_options = PACK["provider"], onnxruntime.SessionOptions()
    session_options.enable_mem_pattern = provider != "DmlExecutionProvider"
    if provider == "CUDAExecutionProvider":
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(
        path, session_options, [(provider, options)], enable_fallback=False
    )
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"{provider} did not start. Check the driver and requirements.txt.")
    return lambda images: session.run(None, {"images": images})[0]


class Classifier:
    def __init__(self) -> None:
        self.labels = (HERE / "labels.txt").read_text("utf-8").splitlines()
        self._run = open_model()
        self._turn = nullcontext() if PACK["device"] == "cpu" else threading.Lock()

    def predict(self, images: File | Sequence[File], top: int = 5) -> list[list[dict[str, Any]]]:
        """For each file, by its path or its content, the likeliest labels."""
        if top < 1:
            raise ValueError(f"top must be 1 or more, not {top}.")
        images = [images] if isinstance(images, File) else images
        found, step = [], PACK["batch_size"]
        for part in (images[at : at + step] for at in range(0, len(images), step)):
            batch = np.array([prepare(read(each), PACK["preprocess"], PACK["input_type"]) for each in part])
            with self._turn:
                logits = np.asarray(self._run(batch), np.float64)
            if not np.isfinite(logits).all():
                raise RuntimeError("The model's outputs are not finite.")
            for row in np.exp(logits - logits.max(axis=1, keepdims=True)):
                ranked, shares = np.argsort(-row, kind="stable")[:top].tolist(), (row / row.sum()).tolist()
                found.append(
                    [{"index": at, "label": self.labels[at], "probability": shares[at]} for at in ranked]
                )
        return found


def main() -> int:
    parser = argparse.ArgumentParser(description="Print each image's top labels, as lines of JSON.")
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    parser.add_argument("--top", type=int, default=5)
    arguments, status = parser.parse_args(), 0
    if arguments.top < 1:
        parser.error("--top must be 1 or more")
    classifier = Classifier()
    for image in arguments.images:
        try:
            print(json.dumps({"image": image, "top": classifier.predict([image], arguments.top)[0]}))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            print(json.dumps({"image": image, "error": f"Cannot read it: {error}"}))
            status = 2
    return status


if __name__ == "__main__":
    sys.exit(main())
