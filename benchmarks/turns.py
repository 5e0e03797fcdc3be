"""Ways to make contenders take turns, and the line that reports a ratio."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import methodcaller
from typing import Any

import psutil

from pipeline.system.worker import Worker

PIPE = (sys.executable, "-P", "-m", "stages")
_WARM_UP_LINES = 64

Samples = dict[str, list[float]]


class _Command:
    """Out of its turn it is frozen, with all its children."""

    def __init__(self, command: Sequence[object], stdout: Any = subprocess.PIPE) -> None:
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        self.process = subprocess.Popen(list(map(str, command)), stdout=stdout, env=environment)
        self._family: list[psutil.Process] = []

    def close(self) -> None:
        self.tell("kill")
        self.process.wait()

    def tell(self, action: str) -> None:
        if self.process.returncode is not None:  # its id may be another's by now
            return
        if action != "resume":  # looked up while it runs, and never on the clock of a frozen process
            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(self.process.pid)
                self._family = [parent, *parent.children(recursive=True)]
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                getattr(process, action)()


class _Stream(_Command):
    """A command that prints a line for each image."""

    def __init__(self, command: Sequence[object]) -> None:
        super().__init__(command)
        lines = 0
        while lines < _WARM_UP_LINES:
            lines += self._read()
        self.tell("suspend")

    def images_per_s(self, seconds: float) -> float:
        """A turn ends as a batch does, so the next starts with as much work in hand as this one did."""
        lines, started = 0, time.perf_counter()
        self.tell("resume")
        while time.perf_counter() - started < seconds:
            lines += self._read()
        self.tell("suspend")
        return lines / (time.perf_counter() - started)

    def _read(self) -> int:
        assert self.process.stdout
        if not (text := os.read(self.process.stdout.fileno(), 1 << 20)):
            sys.exit(f"{self.process.args!r} ended early.")
        return text.count(b"\n")


def outputs_in_turns(commands: Sequence[Sequence[object]], seconds: float) -> list[bytes]:
    """One that has ended keeps its turn, so that every command's clock is slowed alike to the end."""
    with ExitStack() as stack:
        outputs, running = [stack.enter_context(tempfile.TemporaryFile()) for _ in commands], []
        for command, output in zip(commands, outputs, strict=True):
            running.append(stack.enter_context(closing(_Command(command, output))))
            running[-1].tell("suspend")
        while any(each.process.poll() is None for each in running):
            for each in running:
                each.tell("resume")
                time.sleep(seconds)
                each.tell("suspend")
        for each, output in zip(running, outputs, strict=True):
            if each.process.returncode:
                sys.exit(f"{each.process.args!r} failed.")
            output.seek(0)
        return [output.read() for output in outputs]


def race_streams(commands: Mapping[str, Sequence[object]], rounds: int, seconds: float) -> Samples:
    with ExitStack() as stack:
        streams = {}
        for name, command in commands.items():
            streams[name] = _Stream(command)
            stack.callback(streams[name].close)
        turns = [{name: each.images_per_s(seconds) for name, each in streams.items()} for _ in range(rounds)]
    return {name: [turn[name] for turn in turns] for name in commands}


def race_loops(loops: Mapping[str, Sequence[Any]], rounds: int) -> Samples:
    """Each is a class and its arguments. Its `turn()` gives a figure, in a process of its own."""
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(Worker(partial(loop[0], *loop[1:]))) for name, loop in loops.items()
        }
        found: Samples = {name: [] for name in loops}
        for number in range(rounds + 1):
            for name in list(workers)[:: 1 if number % 2 else -1]:
                time.sleep(0.1)  # for the last one's threads to stop spinning
                found[name].append(workers[name].call(methodcaller("turn")))
    return {name: figures[1:] for name, figures in found.items()}


def cost_of(command: Sequence[object]) -> tuple[float, float]:
    """Seconds from start to exit, and the peak megabytes of its largest process."""
    environment, started = os.environ | {"HF_HUB_OFFLINE": "1"}, time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command} failed.")
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


@dataclass
class Scoreboard:
    records: list[dict[str, Any]] = field(default_factory=list)

    @property
    def missed(self) -> list[str]:
        return [each["what"] for each in self.records if not each["met"]]

    def ratio(
        self,
        what: str,
        ours: Sequence[float],
        theirs: Sequence[float],
        least: float = 0,
        most: float = float("inf"),
    ) -> None:
        """Round by round, since the machine's speed drifts."""
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        middle = statistics.median(ratios)
        low, _, high = statistics.quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
        bounds = [
            f"{word} {value:.3g}"
            for word, value in (("at least", least), ("at most", most))
            if 0 < value < 1e9
        ]
        is_met = least <= middle <= most
        line = (
            f"  {what:52} {statistics.median(ours):9.4g} against {statistics.median(theirs):<9.4g} "
            f"ratio {middle:.3f} ({low:.3f} to {high:.3f}) "
        ) + f"{' and '.join(bounds)}: {'met' if is_met else 'MISSED'}" * bool(bounds)
        rounds = {"ours": list(ours), "theirs": list(theirs)}
        self.records.append({"what": what, "ratio": middle, "met": is_met, "line": line} | rounds)
        print(line, flush=True)
