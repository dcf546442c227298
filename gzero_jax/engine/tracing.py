"""`--profile`: JAX traces of the first few calls of each program in each stage."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import jax

from gzero_jax.progress import Progress

_CALLS = 3


class Tracer:
    def __init__(self, folder: Path | None, progress: Progress) -> None:
        self._folder = folder
        self._progress = progress
        self._calls: Counter[tuple[str, str]] = Counter()

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        """Names the work inside, which must wait for its result."""
        stage = re.sub(r"\W+", "_", self._progress.stage)
        self._calls[stage, name] += 1
        with contextlib.ExitStack() as stack:
            if self._folder and (call := self._calls[stage, name]) <= _CALLS:
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0
                stack.enter_context(
                    jax.profiler.trace(self._folder / stage / f"{name}_{call}", profiler_options=options)
                )
            stack.enter_context(jax.profiler.TraceAnnotation(name))
            yield
