"""`make test-install`: what other versions and other platforms get, as uv resolves it."""

import json
import shutil
import sys
import tomllib

import numpy as np
import pytest
from PIL import ExifTags, Image

from pipeline.feeds import dali_graph
from pipeline.images.preprocessing import Preprocess
from tests.helpers import ROOT, needs_dali, photo
from tests.test_installed import run, run_every_stage

pytestmark = pytest.mark.install

UV = (sys.executable, "-m", "uv")
ENGINE_TESTS = ("test_engines.py", "test_gpu_libraries.py", "test_feeds.py", "test_tensorrt_files.py")
TEST_TOOLS = ("pytest", "hypothesis", "jsonschema", "pyelftools")
RUN_DALI_GRAPH = """
import json, sys, numpy
from nvidia.dali import Pipeline
graph = Pipeline.deserialize(filename=sys.argv[1], prefetch_queue_depth=1, device_id=None)
graph.build()
graph.feed_input("encoded", [numpy.fromfile(path, numpy.uint8) for path in sys.argv[2:]])
print(json.dumps(numpy.asarray(graph.run()[0].as_tensor()).tolist()))
"""


@pytest.fixture
def install(tmp_path):
    """Return a function that installs into a new environment, and returns its folder of scripts."""
    folder = tmp_path / "environment"
    run(*UV, "venv", "--python", sys.executable, folder)

    def install(*arguments):
        run(*UV, "pip", "install", "--python", folder, *arguments)
        return folder / ("Scripts" if sys.platform == "win32" else "bin")

    yield install
    shutil.rmtree(folder)  # it has gigabytes


@pytest.mark.parametrize("python", ["3.11.9", "3.14"])
@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        ("x86_64-manylinux_2_28", {"onnxruntime-gpu", "nvidia-curand", "nvidia-dali-cuda120"}),
        ("aarch64-manylinux_2_34", {"onnxruntime-gpu", "nvidia-curand", "nvidia-dali-cuda120"}),
        ("x86_64-pc-windows-msvc", {"onnxruntime-directml"}),
        ("aarch64-apple-darwin", {"onnxruntime"}),
    ],
)
def test_every_dependency_has_a_wheel(platform, expected, python):
    flags = ["--python-platform", platform, "--python-version", python, "--only-binary", ":all:"]
    resolved = run(*UV, "pip", "compile", ROOT / "pyproject.toml", *flags, MACOSX_DEPLOYMENT_TARGET="14.0")
    assert expected <= {line.partition("==")[0] for line in resolved.stdout.splitlines()}


@pytest.mark.parametrize("resolution", ["highest", "lowest-direct"])
def test_the_chain_and_the_engines_on_the_newest_and_the_oldest_versions(install, tmp_path, resolution):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    if resolution == "highest":  # alone and first, or uv may take an old torch to suit another package
        install("torch", "torchvision")
    install(
        "--resolution", resolution, *project["dependencies"], *project["optional-dependencies"]["openvino"]
    )
    install("--no-deps", "--editable", ROOT)
    scripts = install(*TEST_TOOLS)
    assert "leaked" not in run_every_stage(scripts, tmp_path).stderr
    run(scripts / "python", "-m", "pytest", "-q", *(ROOT / "tests" / name for name in ENGINE_TESTS), cwd=ROOT)


@needs_dali
@pytest.mark.parametrize("version", ["2.0.0", "2.1.1"])
def test_a_triton_pack_turns_photos_upright_on_the_dali_of_older_containers(install, tmp_path, version):
    scripts = install(f"nvidia-dali-cuda120=={version}")
    preprocess = Preprocess((16, 16), (0, 0, 0), (1, 1, 1))
    (tmp_path / "model.dali").write_bytes(
        dali_graph.serialized("encoded", preprocess, 2, "uint8", on_gpu=False)
    )
    upright = photo(96, 64)
    upright.save(tmp_path / "upright.jpg", quality=95)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "tagged.jpg", quality=95, exif=exif)
    files = "model.dali", "upright.jpg", "tagged.jpg"
    first, second = json.loads(run(scripts / "python", "-c", RUN_DALI_GRAPH, *files, cwd=tmp_path).stdout)
    assert np.abs(np.subtract(first, second)).mean() < 2
