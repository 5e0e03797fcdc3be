import ctypes
import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from google.protobuf import text_format
from hypothesis import settings

from pipeline import events  # before any test imports ONNX Runtime, as it switches telemetry off
from pipeline.bundle.store import Bundle
from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.system import environment
from stages.train import TrainOptions
from tests.helpers import Finished, colour_folders, pipe

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
os.environ.pop("SLURM_JOB_ID", None)  # it would name the runs


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["PIPE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def webgpu(monkeypatch, tmp_path):
    """WebGPU on Mesa's software Vulkan driver, which `make test` puts in the virtual environment."""
    mesa = Path(sys.prefix, "lavapipe")
    if not environment.distribution_version("onnxruntime-ep-webgpu"):
        pytest.skip("onnxruntime-ep-webgpu is not installed")
    if not (icd := next(mesa.glob("share/vulkan/icd.d/lvp_icd*.json"), None)):
        pytest.skip("there is no software Vulkan driver: `make test` installs it on Linux, given micromamba")
    # Only the loader is put on the path, since the libraries beside it would displace the system's.
    loader = tmp_path / "libvulkan.so.1"
    loader.symlink_to(mesa / "lib" / loader.name)
    ctypes.CDLL(str(loader))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("VK_ICD_FILENAMES", str(icd))
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("PIPE_TEST_DATA")):
        pytest.skip("PIPE_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """`pipe run` with no hub and brief tuning, in a folder whose own modules bear the product's names."""
    own = tmp_path_factory.getbasetemp()
    folder = (
        own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    ) / "demo"  # made once for all workers
    with FileLock(f"{folder}.lock"):
        if not (kept := folder / "finished.json").exists():
            (folder / "stages").mkdir(parents=True, exist_ok=True)
            for decoy in ("pipeline.py", "stages/__init__.py"):
                (folder / decoy).write_text("raise SystemExit('the wrong module was imported')")
            done = pipe("run", "--time-limit", 5, "--json", cwd=folder, env={"HF_HUB_OFFLINE": "1"})
            # `run` makes only what its rows need, and the tests need every file.
            pipe("export", cwd=folder)
            if tensorrt_library.installed():
                pipe("build", cwd=folder)
            kept.write_text(json.dumps(vars(done)))
        return Finished(**json.loads(kept.read_text()))


@pytest.fixture
def digits(demo, tmp_path):
    """A copy of the demo's bundle, under this test's own artifacts/."""
    return Bundle(shutil.copytree(demo.json["bundle"], tmp_path / "artifacts" / "digits"))


@pytest.fixture
def colours(tmp_path, monkeypatch):
    """Options for a run of a second on three plain colours, in this test's own folder."""
    monkeypatch.chdir(tmp_path)
    data = colour_folders(tmp_path / "colours", 30)
    return TrainOptions(str(data), "cifar_resnet8", given_settings={"epochs": 4}, device="cpu")


@pytest.fixture
def notes():
    with events.collecting_notes() as collected:
        yield collected


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (
        path := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    ):
        pytest.skip("Chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def parse_config():
    path = Path(sys.prefix, "triton/tritonclient/grpc/model_config_pb2.py")
    if not path.is_file():
        pytest.skip("Triton's schema is missing: `make test` installs it")
    spec = importlib.util.spec_from_file_location("model_config_pb2", path)
    schema = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(schema)
    return lambda folder: text_format.Parse((folder / "config.pbtxt").read_text(), schema.ModelConfig())
