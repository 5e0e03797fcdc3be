"""The `gpu` tests and then the GPU speed targets, on whatever back ends are here, within eight minutes.

    make test-gpu [DATA=FOLDER] [SAVE=FILE]

It needs no network and installs nothing. The model is ResNet-50 with seeded weights.
The images are DATA's class folders, or else the digits as JPEG files of a photo's size.
It exits 1 if a test fails or a target is missed, and 3 if there is no GPU.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import psutil
from gpu_races import RACES, GpuRaces

from pipeline import files
from pipeline.bundle.manifest import now
from pipeline.errors import PipeError, Unavailable
from pipeline.system import environment
from pipeline.system.devices import CPU, CUDA, nvidia_gpus
from pipeline.system.worker import Worker

ROOT = Path(__file__).parent.parent
_SECONDS = 470
_TEST_SECONDS = 220
_SECONDS_TO_REPORT = 10


def run_tests(work: Path) -> dict[str, Any]:
    report = work / "tests.xml"
    at_once = min(6, max(environment.usable_cpus() // 2, 1))
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu and not slow", f"--junitxml={report}"]
    command += [f"--numprocesses={at_once}"] if environment.version("pytest-xdist") else []
    with psutil.Popen(command, cwd=ROOT) as tests:
        try:
            status = tests.wait(_TEST_SECONDS)
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            status = None
            family = [*tests.children(recursive=True), tests]
            tests.send_signal(signal.SIGINT)  # so that pytest reports the tests that have ended
            psutil.wait_procs([tests], _SECONDS_TO_REPORT)
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    summary: dict[str, Any] = {
        "status": "failed" if status else "ok",
        "passed": 0,
        "skipped": {},
        "failed": {},
    }
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        problem = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        if problem is None:
            summary["passed"] += 1
        else:
            kind = "skipped" if problem.tag == "skipped" else "failed"
            summary[kind][case.get("name")] = problem.get("message")
    if status is None:
        summary |= {"status": "failed", "reason": f"They took over {_TEST_SECONDS} s."}
    elif not (summary["passed"] or status):
        summary |= {"status": "skipped", "reason": "No test could run here."}
    return summary


def run_race(name: str, arguments: tuple[Any, ...], seconds: float) -> dict[str, Any]:
    if seconds <= 0:
        return {"status": "failed", "reason": "No time was left for it."}
    with Worker(partial(GpuRaces, *arguments)) as races:
        timer = threading.Timer(seconds, races.close)
        timer.start()
        try:
            ratios = races.call(GpuRaces.run, name)
        except Unavailable as error:
            return {"status": "skipped", "reason": str(error)}
        except PipeError as error:
            reason = "It ran out of time." if timer.finished.is_set() else str(error)
            return {"status": "failed", "reason": reason}
        finally:
            timer.cancel()
    return {"status": "ok" if all(ratio["met"] for ratio in ratios) else "missed", "ratios": ratios}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--save", type=Path, default=Path("artifacts/gpu.json"))
    parser.add_argument("--only", nargs="+", choices=("tests", *RACES), default=("tests", *RACES))
    parser.add_argument(
        "--rehearse", action="store_true", help="run it all on the CPU, in small, to check it"
    )
    arguments = parser.parse_args()
    deadline = time.monotonic() + _SECONDS
    if not (nvidia_gpus() or arguments.rehearse):
        print("There is no NVIDIA GPU here. `nvidia-smi` checks the driver.", file=sys.stderr)
        return Unavailable.exit_status

    device = CPU if arguments.rehearse else CUDA
    parts = dict[str, Any]()
    results = {"created": now(), "environment": environment.describe(), "device": str(device), "parts": parts}
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.only:
            given = Path(folder), arguments.data, device
            summary = (
                run_tests(Path(folder))
                if name == "tests"
                else run_race(name, given, deadline - time.monotonic())
            )
            parts[name] = summary
            files.write_json(arguments.save, results)  # after each, so that a hard limit loses only one
            lines = (ratio["line"] for ratio in summary.get("ratios", ()))
            print(f"{name}: {summary['status']}. {summary.get('reason', '')}", *lines, sep="\n", flush=True)
    print(f"Saved as {arguments.save}")
    return int(any(part["status"] in ("failed", "missed") for part in parts.values()))


if __name__ == "__main__":
    sys.exit(main())
