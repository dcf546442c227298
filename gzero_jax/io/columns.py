"""Texts that are still being written, printed as they grow: one by itself, or several in columns."""

import re
import textwrap
from collections.abc import Sequence
from typing import TextIO

from gzero_jax.errors import printable

_GUTTER = " | "


class Columns:
    """It only ever appends, so that it reads the same in a terminal and in a file."""

    def __init__(self, titles: Sequence[str], width: int, stream: TextIO) -> None:
        self._stream = stream
        self._width = max(10, (width - len(_GUTTER) * (len(titles) - 1)) // len(titles))
        self._texts = [""] * len(titles)
        self._growing = set(range(len(titles)))
        self._printed = 0
        """The characters of a lone text, or the lines of several."""
        if len(titles) > 1:
            self._print_line(list(map(printable, titles)))
            self._print_line(["-" * self._width] * len(titles))

    def update(self, column: int, text: str, has_ended: bool = False) -> None:
        self._texts[column] = printable(text.replace("\r", ""))
        if has_ended:
            self._growing.discard(column)
        if len(self._texts) > 1:
            self._print_whole_lines()
        else:
            print(self._texts[0][self._printed :], end="\n" * has_ended, file=self._stream, flush=True)
            self._printed = max(self._printed, len(self._texts[0]))

    def _print_whole_lines(self) -> None:
        columns = [self._wrapped(text, is_growing=index in self._growing) for index, text in enumerate(self._texts)]
        ready = min((len(columns[index]) for index in self._growing), default=max(map(len, columns)))
        for line in range(self._printed, ready):
            self._print_line([column[line] if line < len(column) else "" for column in columns])
        self._printed = max(self._printed, ready)

    def _wrapped(self, text: str, is_growing: bool) -> list[str]:
        """The lines that no later token will change."""
        if is_growing:
            text = re.sub(rf"(?<!\S)\S{{1,{self._width}}}\Z", "", text)  # A word that grows may move to the next line.
        paragraphs = (textwrap.wrap(each, self._width, break_on_hyphens=False) for each in text.split("\n"))
        lines = [line for paragraph in paragraphs for line in paragraph or [""]]
        return lines[:-1] if is_growing else lines

    def _print_line(self, cells: Sequence[str]) -> None:
        print(_GUTTER.join(cell.ljust(self._width) for cell in cells).rstrip(), file=self._stream, flush=True)
