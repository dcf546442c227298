"""The seconds that this process has spent tracing, lowering and compiling."""

import jax

# Each finished span's start, and the seconds up to its end.
_spans: list[tuple[float, float]] = []


def compile_seconds() -> float:
    return _spans[-1][1] if _spans else 0.0


def _add_span(event: str, start_time: float, end_time: float, **_: object) -> None:
    if event.startswith("/jax/core/compile/"):
        while _spans and _spans[-1][0] >= start_time:  # Tracing nests, and the outer span ends last.
            _spans.pop()
        _spans.append((start_time, compile_seconds() + end_time - start_time))


jax.monitoring.register_event_time_span_listener(_add_span)
