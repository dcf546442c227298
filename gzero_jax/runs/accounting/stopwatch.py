"""A stage's seconds, split by activity, and its decode steps."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from gzero_jax.policy import Counters

ACTIVITIES = ("sampling", "scoring", "training", "compiling", "other")


class Stopwatch:
    def __init__(self, counters: Callable[[], Counters]) -> None:
        self._counters = counters
        self._activity = "other"
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._decode_steps = 0.0
        self._mark = counters()

    def add(self, seconds: Mapping[str, float], decode_steps: float = 0) -> None:
        for activity, more in seconds.items():
            self._seconds[activity] += more
        self._decode_steps += decode_steps

    @property
    def decode_steps(self) -> int:
        self.read()
        return round(self._decode_steps)

    def working_seconds(self) -> float:
        seconds = self.read()
        return sum(seconds.values()) - seconds["compiling"]

    def read(self) -> dict[str, float]:
        then, self._mark = self._mark, self._counters()
        elapsed, compiling, decode_steps = (now - before for now, before in zip(self._mark, then, strict=True))
        compiling = min(elapsed, compiling)
        self.add({self._activity: elapsed - compiling, "compiling": compiling}, decode_steps)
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
