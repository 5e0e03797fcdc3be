"""Compares where pipe and NVIDIA's ModelOpt put Q/DQ for TensorRT, in a ResNet, an EfficientNet and a ViT.

    python -m venv modelopt && modelopt/bin/pip install "nvidia-modelopt[onnx]"
    python benchmarks/modelopt_placement.py modelopt/bin/python

ModelOpt has an environment of its own, as it downgrades onnx and onnxruntime. It needs no GPU.
"""

import argparse
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import timm
import torch

from pipeline.convert.to_half import to_half
from pipeline.convert.to_onnx import to_onnx
from pipeline.images.preprocessing import Preprocess
from pipeline.int8.placement import FP8, TENSORRT
from pipeline.int8.quantizer import Quantizer
from pipeline.int8.recipe import Int8Recipe
from pipeline.onnx_io.graphs import producers_in

SIDE = 64
MODELS: dict[str, dict[str, Any]] = {
    "resnet18": {},
    "efficientnet_b0": {},
    "vit_tiny_patch16_224": {"depth": 2, "img_size": SIDE},
}
QUANTIZE_WITH_MODELOPT = """
import sys, numpy
from modelopt.onnx.quantization import quantize
source, images, mode, output = sys.argv[1:]
quantize(source, quantize_mode=mode, calibration_data=numpy.load(images), calibration_method="max",
         calibration_eps=["cpu"], output_path=output)
"""


def export(name: str, images: torch.Tensor) -> onnx.ModelProto:
    model = timm.create_model(name, num_classes=10, **MODELS[name])
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):  # or the signal dies out, and channels are pruned
                module.momentum = 1.0
                module.weight.fill_(1)
        model(images)
    return to_onnx(model, Preprocess((SIDE, SIDE), mean=(0, 0, 0), std=(1, 1, 1)))


def placement(model: onnx.ModelProto) -> Counter[str]:
    """Count the quantized inputs of each kind of operator, activations by the operator that makes them."""
    producers = producers_in(model.graph)
    constants = {tensor.name for tensor in model.graph.initializer}
    counts: Counter[str] = Counter()
    for node in model.graph.node:
        for name in node.input:
            if name not in producers or producers[name].op_type != "DequantizeLinear":
                continue
            source = producers[name].input[0]
            if source not in constants:
                source = producers[source].input[0]
            maker = "weight" if source in constants else producers[source].op_type
            counts[f"{maker} -> {node.op_type}"] += 1
    return counts


def report(title: str, ours: Counter[str], theirs: Counter[str]) -> None:
    shared = (ours & theirs).total()
    print(f"{title}: both quantize {shared} inputs. Only pipe: {dict(ours - theirs)}.")
    print(f"    Only ModelOpt: {dict(theirs - ours)}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", help="the Python that has ModelOpt")
    python = parser.parse_args().python

    torch.manual_seed(0)
    images = torch.randn(8, 3, SIDE, SIDE)
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "images.npy"), images.numpy())
        for name in MODELS:
            model = export(name, images)
            onnx.save(model, Path(folder, "fp32.onnx"))
            quantizer = Quantizer(model, lambda: [images.numpy()], (TENSORRT, FP8))
            for mode, target in {"int8": TENSORRT, "fp8": FP8}.items():
                arguments = [
                    str(Path(folder, "fp32.onnx")),
                    str(Path(folder, "images.npy")),
                    mode,
                    str(Path(folder, "q.onnx")),
                ]
                subprocess.run(
                    [python, "-c", QUANTIZE_WITH_MODELOPT, *arguments], check=True, capture_output=True
                )
                ours = to_half(quantizer.quantize(Int8Recipe(rounding="nearest"), target))
                report(f"{name} {mode}", placement(ours), placement(onnx.load(Path(folder, "q.onnx"))))


if __name__ == "__main__":
    main()
