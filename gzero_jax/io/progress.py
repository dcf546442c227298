"""What people read in a terminal: results, messages, and progress as bars or plain lines. It also counts the tokens."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from tqdm import tqdm

from gzero_jax.errors import printable

# A log cannot redraw a line, and still has to show that a long stage is alive.
_SECONDS_BETWEEN_LINES = 60.0
_BAR = "{desc} {bar:12} {n_fmt}/{total_fmt}{postfix}"
STEP = "step"
"""The task of a training stage's steps."""

TokenKind = Literal["prefilled", "sampled", "scored", "trained"]


def say(message: str) -> None:
    """Writes a message to standard error."""
    tqdm.write(printable(message), file=sys.stderr)


def show(result: str) -> None:
    """Writes a result to standard output, at once."""
    print(printable(result), flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_table(cells: Sequence[Sequence[str]]) -> str:
    """Rows of cells as lines of text. The first column is aligned left, and the others right."""
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join("  ".join([label.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for label, *rest in cells)


def as_duration(seconds: float) -> str:
    return tqdm.format_interval(seconds)


class Task:
    """A count of finished items, with the tokens per second spent on them. One inside another is not shown."""

    def __init__(self, name: str, total: int, progress: "Progress") -> None:
        self.name = name
        self.label = printable(f"{progress.stage}: {name}" if progress.stage else name)
        self.figures = ""
        """What the latest item came to, such as a step's loss."""
        self.total = total
        self.done = self.tokens = 0
        self._progress = progress
        self._started = progress.working_seconds()
        self._done_earlier = 0
        is_hidden = progress.is_quiet or progress.outermost is not None
        self.bar = tqdm(
            desc=self.label, total=total, bar_format=_BAR, leave=False, disable=is_hidden or None, miniters=0
        )

    def resume_from(self, done: int) -> None:
        """Counts the items of an earlier try, which say nothing of this one's pace."""
        self._started, self._done_earlier, self.tokens = self._progress.working_seconds(), done, 0
        self.advance(done)

    def advance(self, items: int = 1) -> None:
        self.done += items
        self.bar.total = self.total = max(self.total, self.done)
        if not self.bar.disable:
            self.bar.set_postfix_str(self._pace(), refresh=False)
            self.bar.update(items)

    def line(self) -> str:
        return f"{self.label} {self.done}/{self.total}, {self._pace()}"

    def seconds_left(self) -> float | None:
        done = self.done - self._done_earlier
        return self._seconds() * (self.total - self.done) / done if done else None

    def _seconds(self) -> float:
        return max(self._progress.working_seconds() - self._started, 1e-9)

    def _pace(self) -> str:
        parts = [self.figures, f"{self.tokens / self._seconds():,.0f} tokens/s"]
        if (left := self.seconds_left()) is not None:
            parts.append(f"{as_duration(left)} left")
        if (in_all := self._progress.seconds_left()) is not None:
            parts.append(f"about {as_duration(in_all)} left in the run")
        return ", ".join(filter(None, parts))


class Progress:
    """The open tasks of a command, and the tokens that it has computed."""

    def __init__(self, is_quiet: bool = False) -> None:
        self.is_quiet = is_quiet
        self.stage = ""
        self.compile_seconds: Callable[[], float] = lambda: 0.0
        self.estimates: list[Callable[[], float | None]] = []
        """For each of the command's runs, the seconds that it has left, once that can be told."""
        self.listeners: list[Callable[[], None]] = []
        """They are called after each piece of work on the device, such as a few decode steps or a micro-batch."""
        self.tokens: Counter[TokenKind] = Counter()
        self._open: list[Task] = []
        self._last_line = time.monotonic()

    def working_seconds(self) -> float:
        """A clock that stands still during compilation."""
        return time.monotonic() - self.compile_seconds()

    def seconds_left(self) -> float | None:
        known = [seconds for estimate in self.estimates if (seconds := estimate()) is not None]
        return sum(known) / len(known) * len(self.estimates) if known else None

    @property
    def outermost(self) -> Task | None:
        return next(iter(self._open), None)

    @contextlib.contextmanager
    def task(self, name: str, total: int) -> Iterator[Task]:
        task = Task(name, total, self)
        self._open.append(task)
        try:
            yield task
        finally:
            self._open.remove(task)
            task.bar.close()

    def count(self, kind: TokenKind, tokens: int) -> None:
        self.tokens[kind] += tokens
        for task in self._open:
            task.tokens += tokens
            task.advance(0)
        self.refresh()

    def end_step(self) -> None:
        for listener in self.listeners:
            listener()

    def refresh(self) -> None:
        prints_lines = self._open and not self.is_quiet and not sys.stderr.isatty()
        if prints_lines and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(self._open[0].line())
