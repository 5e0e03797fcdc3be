import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from pipeline import events  # before any test imports ONNX Runtime, as it switches telemetry off
from pipeline.bundle import Bundle
from tests.helpers import pipe

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("PIPE_TEST_DATA")):
        pytest.skip("PIPE_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """`pipe run` with no arguments and no hub, in a folder whose own modules bear the product's names."""
    folder = tmp_path_factory.mktemp("demo")
    (folder / "stages").mkdir()
    for decoy in ("pipeline.py", "stages/__init__.py"):
        (folder / decoy).write_text("raise SystemExit('the wrong module was imported')")
    return pipe("run", "--json", cwd=folder, env={"HF_HUB_OFFLINE": "1"})


@pytest.fixture
def digits(demo, tmp_path):
    """A copy of the demo's bundle, under this test's own artifacts/."""
    return Bundle(shutil.copytree(demo.json["bundle"], tmp_path / "artifacts" / "digits"))


@pytest.fixture
def notes():
    with events.collecting_notes() as collected:
        yield collected
