"""A stage's seconds, split by activity."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

ACTIVITIES = ("sampling", "scoring", "training", "compiling", "other")


class Stopwatch:
    def __init__(self, compile_seconds: Callable[[], float]) -> None:
        self._compile_seconds = compile_seconds
        self._activity = "other"
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._mark = time.monotonic(), compile_seconds()

    def add(self, earlier: Mapping[str, float]) -> None:
        for activity, seconds in earlier.items():
            self._seconds[activity] += seconds

    def read(self) -> dict[str, float]:
        then, compiled = self._mark
        self._mark = (time.monotonic(), self._compile_seconds())
        elapsed = self._mark[0] - then
        compiling = min(elapsed, self._mark[1] - compiled)
        self.add({self._activity: elapsed - compiling, "compiling": compiling})
        return {activity: round(self._seconds[activity], 3) for activity in ACTIVITIES}

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        self.read()
        self._activity = activity
        try:
            yield
        finally:
            self.read()
            self._activity = "other"
