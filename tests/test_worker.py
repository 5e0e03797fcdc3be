import os
from functools import partial

import psutil
import pytest

from pipeline import events
from pipeline.errors import BadInput, PipeError
from pipeline.measure.memory import peak_memory_mb
from pipeline.system.worker import Worker


class Child:
    def __init__(self, start=0):
        self.total = start

    def add(self, number):
        print("noise on standard output")
        events.note(f"adding {number}")
        self.total += number
        return self.total

    def refuse(self):
        raise BadInput("no")

    def crash(self):
        os.write(2, b"last words\n")
        os._exit(7)

    def peak_after_using(self, megabytes):
        b"x" * (megabytes * 10**6)
        return peak_memory_mb()


def test_state_events_and_errors_cross_the_pipe(notes):
    with Worker(partial(Child, 10)) as worker:
        assert worker.call(Child.add, 1) == 11
        with pytest.raises(BadInput, match="no"):
            worker.call(Child.refuse)
        with pytest.raises(PipeError, match="TypeError"):
            worker.call(Child.add, "text")
        assert worker.call(Child.add, 2) == 13
    assert notes == ["adding 1", "adding text", "adding 2"]
    assert not psutil.Process().children()


def test_a_crash_is_an_error_with_its_last_words():
    with Worker(Child) as worker, pytest.raises(PipeError, match=r"status 7\. last words"):
        worker.call(Child.crash)


def test_peak_memory_is_the_childs_own():
    ballast = b"x" * 600_000_000
    with Worker(Child) as worker:
        assert 200 < worker.call(Child.peak_after_using, 200) < len(ballast) / 1e6
