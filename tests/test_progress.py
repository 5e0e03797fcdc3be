import io

import pytest
from rich.console import Console

from pipeline.events import Progress
from stages.cli import progress


@pytest.fixture
def lines_for(monkeypatch):
    """Gives what a pipe shows of events that arrive at these times."""

    def show(timed_events):
        clock = [0]
        monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
        output = io.StringIO()
        log = progress.ProgressLog(Console(file=output))
        for seconds, event in timed_events:
            clock[0] = seconds
            log.show(event)
        return output.getvalue().splitlines()

    return show


def test_a_long_count_shows_the_time_left_every_half_minute(lines_for):
    events = [(10 * done, Progress("Scoring", done, 60)) for done in range(7)]
    assert lines_for(events) == ["Scoring: 3 of 60, about 10 min left", "Scoring: 6 of 60, about 9 min left"]


def test_a_short_count_prints_nothing_and_a_major_step_one_line(lines_for):
    events = [(0, Progress("Exporting")), (100, Progress("Scoring", 0, 2)), (101, Progress("Scoring", 2, 2))]
    assert lines_for(events) == ["Exporting..."]


def test_a_search_of_short_steps_shows_what_is_left_of_its_limit(lines_for):
    events = [(at, Progress(f"Trial {at}", minor=True, seconds_left=90 - at)) for at in range(0, 70, 10)]
    assert lines_for(events) == ["Trial 30, at most 60 s left", "Trial 60, at most 30 s left"]
