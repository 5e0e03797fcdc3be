"""Prints the TensorRT extra that suits this machine, for the Makefile. It runs before any install."""

import platform
import subprocess
import sys

OLDEST_DRIVER = 580  # the first for CUDA 13, which PyPI's torch, onnxruntime-gpu and tensorrt are built for

TOO_OLD = """\
The NVIDIA driver here is {driver}, and the default wheels need {oldest} or newer (CUDA 13).
Update the driver, or install the CUDA 12 builds, which need 525 or newer and a GPU before Blackwell:

    python3 -m venv .venv
    .venv/bin/pip install torch torchvision --index-url https://download.pytorch.org/whl/cu126
    .venv/bin/pip install "onnxruntime-gpu[cuda,cudnn]<1.27" "cuda-bindings<13" tensorrt-cu12
    make demo TENSORRT_EXTRA=
"""


def driver_version() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        words = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return None
    return words[0] if words and words[0].partition(".")[0].isdecimal() else None


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before pip can say so)
        sys.exit("pipe needs Python 3.11 or newer. Name one, as in `make demo PYTHON=python3.12`.")
    if driver := driver_version():
        if int(driver.partition(".")[0]) < OLDEST_DRIVER:
            sys.exit(TOO_OLD.format(driver=driver, oldest=OLDEST_DRIVER))
        if platform.system() == "Windows":
            print(
                "On Windows, PyPI's torch has no CUDA. docs/gpu.md gives the lines for it.", file=sys.stderr
            )
        print("tensorrt")
    elif platform.system() != "Darwin" and platform.machine().lower() in ("x86_64", "amd64"):
        print("rtx")


if __name__ == "__main__":
    main()
