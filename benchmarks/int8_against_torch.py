"""ONNX Runtime in int8 against PyTorch in fp32, through `pipe` itself, which interleaves the rows.

    python benchmarks/int8_against_torch.py IMAGENET_FOLDER [--model timm/NAME] [--runs 3]

Run it with nothing else busy. It exits 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from typing import Any

TARGETS = {"top1": 0.98, "images_per_s": 2.5, "fed_images_per_s": 2.5}


def pipe(*arguments: str) -> Any:
    command = [sys.executable, "-P", "-m", "stages", *arguments, "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with train/ and val/, each with a folder for each synset")
    parser.add_argument("--model", default="timm/resnet50.a1_in1k")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as bundle:
        pipe("load", arguments.model, "--data", arguments.data, "--out", bundle)
        bench = ("bench", bundle, "--engine", "ort", "--device", "cpu", "--precision", "int8")
        results = [pipe(*bench) for _ in range(arguments.runs)]

    print(f"{arguments.model} on {results[0]['environment']['cpu']}, {arguments.runs} runs")
    missed = False
    for field, target in TARGETS.items():
        reference, int8 = ([result["rows"][row][field] for result in results] for row in (0, 1))
        ratios = [ours / theirs for ours, theirs in zip(int8, reference, strict=True)]
        missed |= statistics.median(ratios) < target
        print(
            f"{field:17} torch {statistics.median(reference):7.4g}  int8 {statistics.median(int8):7.4g}  "
            f"ratio {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})  target {target}"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
