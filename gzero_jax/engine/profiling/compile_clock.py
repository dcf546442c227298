"""The seconds that this process has spent tracing, lowering and compiling."""

import threading

import jax

# Spans that do not overlap, each as its start, its end, and the seconds of all spans up to that end.
_spans: list[tuple[float, float, float]] = []
_lock = threading.Lock()


def compile_seconds() -> float:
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
