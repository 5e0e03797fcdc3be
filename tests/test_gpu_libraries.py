"""Every library that the GPU packages load is in an installed wheel, the system or the driver."""

import sys
import sysconfig
from pathlib import Path

import pytest

from pipeline.system import environment, installation

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads ELF files")

PACKAGES = Path(sysconfig.get_path("platlib"))
FROM_THE_SYSTEM = ("ld-linux", "libc.", "libm.", "libdl.", "librt.", "libpthread.", "libgcc_s.", "libstdc++.")
FROM_THE_DRIVER = ("libcuda.so.1", "libnvidia-ml.so.1")


def needed_by(path):
    elffile = pytest.importorskip("elftools.elf.elffile")
    with path.open("rb") as file:
        segments = elffile.ELFFile(file).iter_segments("PT_DYNAMIC")
        return [tag.needed for segment in segments for tag in segment.iter_tags("DT_NEEDED")]


def missing(roots, opened_later=()):
    """Return the libraries that these files need, directly or not, and that nothing provides."""
    installed = {path.name: path for path in PACKAGES.rglob("*.so*")}
    waiting = [*opened_later, *(name for root in roots for name in needed_by(root))]
    seen = set()
    while waiting:
        name = waiting.pop()
        if name not in seen and name in installed:
            waiting += needed_by(installed[name])
        seen.add(name)
    return sorted(
        name
        for name in seen - installed.keys()
        if not name.startswith((*FROM_THE_SYSTEM, *FROM_THE_DRIVER, "libz."))
    )


@pytest.mark.parametrize(
    ("distribution", "pattern", "opened_later"),
    [
        (
            "onnxruntime-gpu",
            "onnxruntime/capi/libonnxruntime_providers_cuda.so",
            ["libcudnn.so.9", "libnvrtc.so.{cuda}"],
        ),
        ("nvidia-dali-cuda120", "nvidia/dali/*.so", ["libnvimgcodec.so.0", "libnvjpeg.so.12"]),
        ("tensorrt", "tensorrt_libs/*.so*", []),
        ("tensorrt-rtx", "tensorrt_rtx_libs/*.so*", []),
    ],
)
def test_nothing_is_missing(distribution, pattern, opened_later):
    if not environment.distribution_version(distribution):
        pytest.skip(f"{distribution} is not installed")
    roots = list(PACKAGES.glob(pattern))
    assert roots
    cuda = installation.cuda_of("onnxruntime")
    assert missing(roots, [name.format(cuda=cuda) for name in opened_later]) == []


def test_a_library_that_no_wheel_has_is_found():
    assert missing([], ["libcurand.so.1", "libcuda.so.1"]) == ["libcurand.so.1"]
