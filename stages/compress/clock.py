"""The search's time limit."""

import time

from pipeline import events


class Clock:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._deadline = time.monotonic() + limit

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)

    def begin(self, activity: str) -> None:
        events.begin(activity, seconds_left=self.seconds_left)
