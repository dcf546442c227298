"""Where the time goes: traces, the time of a program, and the time spent compiling."""

import re
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax

from gzero_jax.io.progress import Progress

_TRACED_CALLS = 3
_TRIES = 3
_TIMED_CALLS = 4
_T = TypeVar("_T")

# Spans that do not overlap, each as its start, its end, and the seconds of all spans up to that end.
_spans: list[tuple[float, float, float]] = []
_lock = threading.Lock()


class Profiler:
    """`--profile`: JAX traces of the first few calls of each program in each stage."""

    def __init__(self, folder: Path | None, progress: Progress) -> None:
        self._folder = folder
        self._progress = progress
        self._calls: Counter[tuple[str, str]] = Counter()

    def call(self, name: str, program: Callable[..., _T], *arguments: Any) -> _T:
        """Dispatches a program in a named span. Only a call that is being traced waits for its result."""
        stage = re.sub(r"( of \d+)?\W+", "_", self._progress.stage.lower())  # "round 1 of 3, pool" gives round_1_pool.
        self._calls[stage, name] += 1
        call = self._calls[stage, name]
        if not self._folder or call > _TRACED_CALLS:
            return program(*arguments)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        folder = self._folder / stage / f"{name}_{call}"
        with jax.profiler.trace(str(folder), profiler_options=options), jax.profiler.TraceAnnotation(name):
            return jax.block_until_ready(program(*arguments))


def seconds_per_call(program: Callable[..., Any], *arguments: Any) -> float:
    """A program's best time, once it is compiled.

    Calls are queued back to back, which hides the time to dispatch them.
    """
    jax.block_until_ready(program(*arguments))
    seconds = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        jax.block_until_ready([program(*arguments) for _ in range(_TIMED_CALLS)])
        seconds.append((time.perf_counter() - started) / _TIMED_CALLS)
    return min(seconds)


def compile_seconds() -> float:
    """The seconds that this process has spent tracing, lowering and compiling."""
    with _lock:
        return _spans[-1][2] if _spans else 0.0


def _add_span(event: str, start_time: float, end_time: float, **_: object) -> None:
    if not event.startswith("/jax/core/compile/"):
        return
    with _lock:
        while _spans and _spans[-1][1] >= start_time:  # Tracing nests, and threads compile side by side.
            start_time = min(start_time, _spans.pop()[0])
        _spans.append((start_time, end_time, (_spans[-1][2] if _spans else 0.0) + end_time - start_time))


jax.monitoring.register_event_time_span_listener(_add_span)
