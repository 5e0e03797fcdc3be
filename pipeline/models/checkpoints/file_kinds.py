"""What a model file is, by its first bytes. Names say little: .pt, .pth and .bin each cover several kinds."""

import zipfile
from contextlib import suppress
from pathlib import Path, PurePosixPath

from pipeline.errors import BadInput

PICKLE, SAFETENSORS, TORCHSCRIPT = "a checkpoint", "a safetensors file", "a TorchScript model"
EXPORTED, ONNX = "a torch.export program", "an ONNX model"
_OTHERS = {".h5": "Keras", ".keras": "Keras", ".tflite": "TensorFlow Lite", ".pb": "TensorFlow"}


def kind_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise BadInput(f"{path} is only a Git LFS pointer. Fetch the file itself with `git lfs pull`.")
    if maker := _OTHERS.get(path.suffix.lower()):
        raise BadInput(f"{path} is a {maker} model. Convert it with tf2onnx, and load the ONNX file.")
    if start[8:9] == b"{" and int.from_bytes(start[:8], "little") < path.stat().st_size:
        return SAFETENSORS
    if start.startswith(b"PK"):
        with (
            suppress(zipfile.BadZipFile, OSError, ValueError, NotImplementedError),
            zipfile.ZipFile(path) as archive,
        ):
            names = {PurePosixPath(name).name for name in archive.namelist()}
            if not names.isdisjoint(("archive_format", "serialized_exported_program.json")):
                return EXPORTED
            if "constants.pkl" in names:
                return TORCHSCRIPT
        return PICKLE
    return ONNX if path.suffix.lower() == ".onnx" or start.startswith(b"\x08") else PICKLE
