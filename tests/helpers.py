import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline import environment, tensorrt_library
from pipeline.devices import nvidia_gpus

ROOT = Path(__file__).parent.parent

needs_dali = pytest.mark.skipif(not environment.version("dali"), reason="DALI is not installed")
needs_tensorrt = pytest.mark.skipif(not tensorrt_library.installed(), reason="TensorRT is not installed")
needs_gpu = pytest.mark.skipif(not nvidia_gpus(), reason="there is no NVIDIA GPU")
needs_no_gpu = pytest.mark.skipif(bool(nvidia_gpus()), reason="tests a machine that has no GPU")
FEEDS = ["pillow", "memory", pytest.param("dali", marks=needs_dali)]


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        """The document, once it is held to the schema."""
        document = json.loads(self.stdout)
        check_schema(document)
        assert ("error" in document) == (self.status != 0)
        return document


def check_schema(document):
    jsonschema = pytest.importorskip("jsonschema")
    jsonschema.validate(document, json.loads((ROOT / "docs/schema.json").read_text()))


def pipe(*arguments, cwd, status=0, env=None, python_flags=(), stdout=subprocess.PIPE):
    """Run the command line as a user would."""
    done = subprocess.run(
        [sys.executable, "-P", *python_flags, "-m", "stages", *map(str, arguments)],
        cwd=cwd,
        env={key: value for key, value in os.environ.items() if key != "COLUMNS"}
        | {"PYTHONPATH": str(ROOT), **(env or {})},
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        check=False,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return Finished(done.returncode, done.stdout, done.stderr)


def photo(width, height, seed=0):
    """Smooth like a photograph, but with enough detail for a shift of one pixel to show."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 6 + 2, width // 6 + 2, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


COLOURS = {"blue": (30, 40, 210), "green": (30, 200, 50), "red": (210, 40, 30)}


def colour_folders(root, per_class, seed=0, classes=COLOURS):
    """Class folders of noisy 16-pixel squares that any model can learn. No two are the same."""
    random = np.random.default_rng(seed)
    for name, colour in classes.items():
        (root / name).mkdir(parents=True)
        for number in range(per_class):
            pixels = np.add(colour, random.integers(-30, 30, (16, 16, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root
