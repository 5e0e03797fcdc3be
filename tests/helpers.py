import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.bundle.manifest import BEST, LAST, WEIGHTS
from pipeline.bundle.store import Bundle
from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.system import environment
from pipeline.system.devices import nvidia_gpus

ROOT = Path(__file__).parent.parent

needs_dali = pytest.mark.skipif(not environment.version("dali"), reason="DALI is not installed")
needs_tensorrt = pytest.mark.skipif(not tensorrt_library.installed(), reason="TensorRT is not installed")
needs_gpu = pytest.mark.skipif(not nvidia_gpus(), reason="there is no NVIDIA GPU")
needs_no_gpu = pytest.mark.skipif(bool(nvidia_gpus()), reason="tests a machine that has no GPU")
needs_simd = pytest.mark.skipif(not environment.version("cykooz.resizer"), reason="cykooz.resizer is missing")
needs_openvino = pytest.mark.skipif(not environment.version("openvino"), reason="OpenVINO is not installed")
FAST_FEEDS = [pytest.param("dali", marks=needs_dali), pytest.param("simd", marks=needs_simd)]
FEEDS = ["pillow", "memory", *FAST_FEEDS]


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        """The JSON document, checked against the schema."""
        document = json.loads(self.stdout)
        check_schema(document)
        assert ("error" in document) == (self.status != 0)
        return document


def check_schema(document):
    if not environment.version("jsonschema"):  # `make test-gpu` runs where nothing can be installed
        warnings.warn(
            "jsonschema is not installed, so the JSON is not checked against the schema.", stacklevel=2
        )
        return
    import jsonschema

    schema = json.loads((ROOT / "docs/schema.json").read_text(), object_hook=_closed)
    jsonschema.validate(document, schema)


def _closed(schema):
    """Users' copies must allow later fields, but the product may print none that is not described."""
    return {"additionalProperties": False} | schema if {"type", "properties"} <= schema.keys() else schema


def started(arguments, cwd, env=None, python_flags=(), stdout=subprocess.PIPE):
    is_ignored = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    return subprocess.Popen(
        [sys.executable, "-P", *python_flags, "-m", "stages", *map(str, arguments)],
        cwd=cwd,
        env={key: value for key, value in os.environ.items() if key != "COLUMNS"}
        | {"PYTHONPATH": str(ROOT), **(env or {})},
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts a background job with Ctrl-C ignored, and its children inherit that.
        preexec_fn=(lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) if is_ignored else None,
    )


def pipe(*arguments, cwd, status=0, **how):
    """Run the command line as a user would."""
    process = started(arguments, cwd, **how)
    stdout, stderr = process.communicate()
    assert process.returncode == status, stderr
    assert "Traceback" not in stderr
    return Finished(status, stdout, stderr)


def interrupt(*arguments, cwd, after, sent, status):
    """Send a command a signal once it has printed `after`, and return what it prints from then on."""
    with started(arguments, cwd) as process:
        assert any(after in line for line in process.stderr)
        process.send_signal(sent)
        rest = process.stderr.read()
    assert process.returncode == status, rest
    assert "Traceback" not in rest
    return rest


def choosing(options, **chosen):
    return replace(options, given_settings=options.given_settings | chosen)


def outcome(path):
    """All of a finished run that does not depend on the clock: best and last weights, and history."""
    import torch

    bundle = Bundle(Path(path))
    assert all(map(bundle.is_intact, (WEIGHTS, LAST, BEST)))
    last = hashlib.sha256(
        b"".join(t.numpy().tobytes() for t in torch.load(bundle.path / LAST, "cpu")["model"].values())
    )
    history = [
        {name: value for name, value in epoch.items() if name not in ("images_per_s", "data_ms", "step_ms")}
        for epoch in bundle.manifest.training["history"]
    ]
    return bundle.hashes(WEIGHTS), last.hexdigest(), history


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


def ruin_range(bundle, layer, factor):
    """Multiply the quantization scale of a layer's input, in an int8 file that the bundle still trusts."""
    import onnx

    from pipeline.int8.graph import Graph

    (target,) = (
        node for node in Graph(onnx.load(bundle.path / "onnx/fp32.onnx")).layers if node.name == layer
    )
    name = "onnx/int8-cpu.onnx"
    model = onnx.load(bundle.path / name)
    record = bundle.manifest.files[name]
    (scale,) = (tensor for tensor in model.graph.initializer if tensor.name == f"{target.input}/scale")
    scale.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * np.float32(factor), scale.name)
    )
    with bundle.writing(name, record.made_from) as (temporary, details):
        onnx.save(model, temporary)
        details.update(record.details)


def digit_files(folder):
    """An image of each digit, from 0 to 9."""
    from pipeline.data.sources import open_data

    images = open_data("digits").split("train")
    paths = [folder / f"{digit}.png" for digit in range(10)]
    for digit, path in enumerate(paths):
        Image.fromarray(images.images[images.targets == digit][0]).save(path)
    return paths


def examples(page, language):
    """The text of each block of code in this language."""
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.MULTILINE | re.DOTALL
    )


def opened(browser, path, width):
    """The page, once it is shown to ask for nothing, to log nothing and to fit the width."""
    page, events = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", events.append)
    page.on("request", lambda request: events.append(request.url))
    page.goto(Path(path).as_uri())
    assert events == [Path(path).as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page
