"""Tells what kind of model a file holds, mostly by its first bytes: .pt, .pth and .bin each cover several."""

import zipfile
from pathlib import Path, PurePosixPath

from pipeline.errors import BadInput

PICKLE = "a checkpoint"
SAFETENSORS = "a safetensors file"
TORCHSCRIPT = "a TorchScript model"
EXPORTED = "a torch.export program"
ONNX = "an ONNX model"
_UNSUPPORTED_SUFFIXES = {".h5": "Keras", ".keras": "Keras", ".tflite": "TensorFlow Lite", ".pb": "TensorFlow"}


def kind_of(path: Path) -> str:
    with path.open("rb") as file:
        header = file.read(64)
    suffix = path.suffix.lower()
    if header.startswith(b"version https://git-lfs"):
        raise BadInput(f"{path} is only a Git LFS pointer. Fetch the file itself with `git lfs pull`.")
    if framework := _UNSUPPORTED_SUFFIXES.get(suffix):
        raise BadInput(f"{path} is a {framework} model. Convert it with tf2onnx, and load the ONNX file.")
    if header[8:9] == b"{" and int.from_bytes(header[:8], "little") < path.stat().st_size:
        return SAFETENSORS
    if header.startswith(b"PK"):
        return _kind_of_zip(path)
    return ONNX if suffix == ".onnx" or header.startswith(b"\x08") else PICKLE


def _kind_of_zip(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {PurePosixPath(name).name for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return PICKLE  # whose reader reports the damage
    if "archive_format" in names or "serialized_exported_program.json" in names:
        return EXPORTED
    return TORCHSCRIPT if "constants.pkl" in names else PICKLE
