"""Progress on standard error: bars on a terminal, plain lines elsewhere. It also counts the tokens."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 10.0
_BAR = "{desc} {bar:24} {n_fmt}/{total_fmt}{postfix}, {remaining} left"

TokenKind = Literal["prefilled", "sampled", "scored", "trained"]


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_table(cells: Sequence[Sequence[str]]) -> str:
    """Rows of cells as lines of text. The first column is aligned left, and the others right."""
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join("  ".join([label.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for label, *rest in cells)


class Task:
    """A count of finished items, with the tokens per second spent on them."""

    def __init__(self, label: str, total: int) -> None:
        self.label = label
        self.total = total
        self.done = self.tokens = 0
        self.started = time.monotonic()
        self.bar = tqdm(desc=label, total=total, bar_format=_BAR, leave=False, disable=None, smoothing=0, miniters=0)

    def advance(self, items: int = 1) -> None:
        self.done += items
        self.bar.total = self.total = max(self.total, self.done)
        self.bar.set_postfix_str(self._speed(), refresh=False)
        self.bar.update(items)

    def line(self) -> str:
        seconds = time.monotonic() - self.started
        left = f", {tqdm.format_interval(seconds * (self.total / self.done - 1))} left" if self.done else ""
        return f"{self.label} {self.done}/{self.total}, {self._speed()}{left}"

    def _speed(self) -> str:
        return f"{self.tokens / max(time.monotonic() - self.started, 1e-9):,.0f} tokens/s"


class Progress:
    """The open tasks of a command, and the tokens that it has computed."""

    def __init__(self) -> None:
        self.stage = ""
        self.tokens: Counter[TokenKind] = Counter()
        self._open: list[Task] = []
        self._last_line = time.monotonic()

    @contextlib.contextmanager
    def task(self, label: str, total: int) -> Iterator[Task]:
        task = Task(f"{self.stage}: {label}" if self.stage else label, total)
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

    def refresh(self) -> None:
        if self._open and not sys.stderr.isatty() and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(self._open[-1].line())
