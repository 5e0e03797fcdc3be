"""Classifies images: `python predict.py IMAGE...` prints a line of JSON for each. See README.md.

In a service, create one `Classifier()`, and call its `predict` from any thread.
"""

import argparse
import io
import json
import math
import os
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

File = str | Path | bytes
HERE = Path(__file__).parent
PACK = json.loads((HERE / "pack.json").read_bytes())
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "PPM")
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
OTHER_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if sys.byteorder == "little" else ";16L"}
NATIVE_RAW_MODES = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")


def open_image(content: bytes) -> Any:
    try:
        return Image.open(io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        if content[4:8] != b"ftyp" or content[8:12] not in HEIF_BRANDS:
            raise UnidentifiedImageError("it is not an image of a known kind") from None
    try:
        import pillow_heif
    except ImportError:
        raise OSError("to read HEIC photos, run `pip install pillow-heif`") from None
    pillow_heif.register_heif_opener()
    return Image.open(io.BytesIO(content), formats=("HEIF",))


def deep_values(image: Any, content: bytes) -> NDArray[Any] | None:
    """Return the upright values of a 16-bit, 32-bit or float image, or None for an 8-bit one."""
    is_png = image.format == "PNG"
    raw_mode = ""
    if image.format in ("PNG", "TIFF") and image.tile:
        raw_mode = image.tile[0].args if is_png else image.tile[0].args[0]

    def unpacked_as(mode: str) -> NDArray[Any]:
        copy = open_image(content)
        copy.tile = [tile._replace(args=mode if is_png else (mode, *tile.args[1:])) for tile in copy.tile]
        return np.asarray(ImageOps.exif_transpose(copy))

    if raw_mode in NATIVE_RAW_MODES and image.use_load_libtiff:  # Pillow would swap their bytes twice
        return unpacked_as(NATIVE_RAW_MODES[raw_mode])
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(ImageOps.exif_transpose(image))
        return values.view(np.uint32) if raw_mode == "I;32N" else values
    if raw_mode == "R" and 16 in image.tag_v2[ExifTags.Base.BitsPerSample]:
        raise ValueError("its 16-bit colours are in separate planes")
    if raw_mode == "LA;16B":  # the four bytes of grey and alpha fit one RGBA pixel
        pixel_bytes = unpacked_as("RGBA")
        return np.asarray(pixel_bytes[..., 0].astype(np.uint16) << 8 | pixel_bytes[..., 1])
    if image.mode in ("RGB", "RGBA") and raw_mode[-4:] in OTHER_BYTE_ORDER:
        # Pillow keeps the high byte of each sample, or the low byte if it is told the opposite byte order.
        low = unpacked_as(raw_mode[:-4] + OTHER_BYTE_ORDER[raw_mode[-4:]])
        return np.asarray(unpacked_as(raw_mode).astype(np.uint16) << 8 | low)[..., :3]
    return None


def to_bytes(values: NDArray[Any], value_range: Sequence[float] | None) -> NDArray[np.uint8]:
    """Map a 16-bit or float image's range to 0..255, and clip what lies outside it. NaN becomes black."""
    if value_range:
        low, high = value_range
        levels = (values.astype(np.float64) - low) * (255 / (high - low))
    elif values.dtype.kind == "f":  # of 0..255 or 0..1
        levels = values if (values > 1).any() else values * 255
    else:
        levels = values.clip(0, 65535) >> 8
    pixels: NDArray[np.uint8] = np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8)
    if np.ptp(pixels) < 16 and values.min() != values.max():
        warnings.warn("A 16-bit or float image comes out flat. Check the model's value range.", stacklevel=1)
    return pixels


def read(source: File, value_range: Sequence[float] | None = None) -> Image.Image:
    """Decode an image to 8-bit RGB, with its EXIF orientation applied."""
    content = source if isinstance(source, bytes) else Path(source).read_bytes()
    image = open_image(content)
    values = deep_values(image, content)
    if values is None:
        return ImageOps.exif_transpose(image).convert("RGB")
    return Image.fromarray(to_bytes(values, value_range)).convert("RGB")


def resized_size(image: Image.Image, preprocess: dict[str, Any]) -> tuple[int, int]:
    """Return the height and width that the whole image is resized to, before the centre crop."""
    height, width = (math.floor(side / preprocess["crop_fraction"]) for side in preprocess["size"])
    if preprocess["resize"] == "squash":
        return height, width
    # Keep the aspect ratio: "crop" covers that frame, and "pad" fits inside it.
    choose = max if preprocess["resize"] == "crop" else min
    new_height = choose(image.height * width // image.width, height)
    new_width = choose(image.width * height // image.height, width)
    return max(new_height, 1), max(new_width, 1)


def crop_offset(excess: int) -> int:
    """Return where a centre crop starts, given the pixels to spare. It is negative for padding."""
    return round(excess / 2) if excess > 0 else -(-excess // 2)


def resize_and_crop(image: Image.Image, preprocess: dict[str, Any]) -> Image.Image:
    """Fit the image to the model's input size. Changing any rounding here changes some predictions."""
    height, width = preprocess["size"]
    resized_height, resized_width = resized_size(image, preprocess)
    top = crop_offset(resized_height - height)
    left = crop_offset(resized_width - width)
    resample = Image.Resampling[preprocess["interpolation"].upper()]

    may_pad = preprocess["resize"] == "pad" or preprocess["crop_fraction"] > 1
    if resized_height * resized_width > 16 * height * width and not may_pad:
        # Most of a very long image is cropped away, so resize only the part that is kept.
        x_scale = image.width / resized_width
        y_scale = image.height / resized_height
        right = min(left * x_scale + width * x_scale, image.width)
        bottom = min(top * y_scale + height * y_scale, image.height)
        return image.resize((width, height), resample, (left * x_scale, top * y_scale, right, bottom))

    pad_color = tuple(max(0, round(mean * 255 / preprocess["pixel_range"])) for mean in preprocess["mean"])
    if preprocess["channel_order"] == "bgr":
        pad_color = pad_color[::-1]
    cropped = Image.new("RGB", (width, height), pad_color)
    cropped.paste(image.resize((resized_width, resized_height), resample), (-left, -top))
    return cropped


def prepare(image: Image.Image, preprocess: dict[str, Any], input_type: str = "float32") -> NDArray[Any]:
    """Return the model's input for one image: normalized float32 CHW, or uint8 HWC."""
    pixels = np.asarray(resize_and_crop(image, preprocess))
    if input_type == "uint8":
        return pixels
    if preprocess["channel_order"] == "bgr":
        pixels = pixels[..., ::-1]
    scale = 255 / preprocess["pixel_range"]
    mean = np.array(preprocess["mean"], np.float32) * scale
    std = np.array(preprocess["std"], np.float32) * scale
    return np.asarray((pixels - mean) / std).transpose(2, 0, 1)


def open_model(name: str = "model.onnx") -> Callable[[NDArray[Any]], Any]:
    """Return a function from a batch of prepared images to its logits and, with a threshold, `accepted`."""
    path = str(HERE / name)
    options = PACK["engine_options"]
    if PACK["library"] == "openvino":
        return open_in_openvino(path, options)

    import onnxruntime

    provider = PACK.get("provider", "CPUExecutionProvider")
    session_options = onnxruntime.SessionOptions()
    session_options.enable_mem_pattern = provider != "DmlExecutionProvider"  # DirectML forbids it
    if provider == "CUDAExecutionProvider":
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(
        path, session_options, [(provider, options)], enable_fallback=False
    )
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"{provider} did not start. Check the driver and requirements.txt.")
    return lambda images: session.run(None, {"images": images})


@cache
def openvino_core() -> Any:
    """Each core installs a signal stack. If two are freed out of order, the next signal is a segfault."""
    import openvino

    return openvino.Core()


def open_in_openvino(path: str, options: dict[str, Any]) -> Callable[[NDArray[Any]], Any]:
    """Compile for fixed shapes, as in the measurements. With a dynamic batch, some int8 files go wrong."""
    core = openvino_core()

    @cache
    def compiled_for(shape: tuple[int, ...]) -> Any:
        model = core.read_model(path)
        model.reshape(list(shape))
        return core.compile_model(model, "CPU", options)

    def run(images: NDArray[Any]) -> Any:
        # The images of a short batch run one by one, so that only two shapes are ever compiled.
        batches = [images] if len(images) == PACK["batch_size"] else np.split(images, len(images))
        request = compiled_for(batches[0].shape).create_infer_request()
        outputs = [request.infer(batch).to_tuple() for batch in batches]
        return [np.concatenate(parts) for parts in zip(*outputs, strict=True)]

    return run


class Classifier:
    def __init__(self) -> None:
        self.labels = (HERE / "labels.txt").read_text("utf-8").splitlines()
        self._run = open_model()
        self._run_original = open_model("original.onnx") if "cascade" in PACK else None
        # On a GPU, only one thread at a time may run the session.
        self._lock = nullcontext() if PACK["device"] == "cpu" else threading.Lock()

    def predict(self, images: File | Sequence[File], top: int = 5) -> list[list[dict[str, Any]]]:
        """Return the `top` most probable classes of each image, which is a path or a file's bytes.

        If the pack has a threshold, each image's first class also says whether that answer is `accepted`.
        """
        if top < 1:
            raise ValueError(f"top must be 1 or more, not {top}.")
        if isinstance(images, File):
            images = [images]
        predictions: list[list[dict[str, Any]]] = []
        batch_size = PACK["batch_size"]
        for start in range(0, len(images), batch_size):
            logits, *accepted = self._outputs(images[start : start + batch_size])
            for position, row in enumerate(logits):
                classes = self._top_classes(row, top)
                if accepted:
                    is_sure = classes[0]["probability"] >= PACK["threshold"]
                    classes[0]["accepted"] = bool(accepted[0][position, 0] and is_sure)
                predictions.append(classes)
        return predictions

    def _outputs(self, files: Sequence[File]) -> list[NDArray[Any]]:
        preprocess = PACK["preprocess"]
        images = (read(file, preprocess["value_range"]) for file in files)
        batch = np.array([prepare(image, preprocess, PACK["input_type"]) for image in images])
        with self._lock:
            outputs: list[NDArray[Any]] = self._run(batch)
            if self._run_original:  # a cascade: the original answers where the cheap model is unsure
                runner_up, highest = np.sort(outputs[0], axis=1)[:, -2:].T
                is_unsure = highest - runner_up < PACK["cascade"]["min_margin"]
                if is_unsure.any():
                    outputs[0][is_unsure] = self._run_original(batch[is_unsure])[0]
        if not np.isfinite(outputs[0]).all():
            raise RuntimeError("The model's outputs are not finite.")
        return outputs

    def _top_classes(self, logits: NDArray[Any], top: int) -> list[dict[str, Any]]:
        scores = np.exp((logits.astype(np.float64) - logits.max()) / PACK.get("temperature", 1))
        probabilities = scores / scores.sum()
        return [
            {"index": index, "label": self.labels[index], "probability": float(probabilities[index])}
            for index in np.argsort(-scores, kind="stable")[:top].tolist()
        ]


def main() -> int:
    parser = argparse.ArgumentParser(description="Print each image's top labels, as lines of JSON.")
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    parser.add_argument("--top", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.top < 1:
        parser.error("--top must be 1 or more")
    classifier = Classifier()
    status = 0
    for image in arguments.images:
        try:
            (classes,) = classifier.predict([image], arguments.top)
            line = {"image": image, "top": classes}
            if "accepted" in classes[0]:
                line["accepted"] = classes[0].pop("accepted")
            print(json.dumps(line))
        except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
            print(json.dumps({"image": image, "error": f"Cannot read it: {error}"}))
            status = 2
    return status


if __name__ == "__main__":
    sys.exit(main())
