"""Rows from JSON Lines, or from one JSON array that need not fit in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gzero_jax.errors import UserError
from gzero_jax.io.rows.row import LONGEST_ROW, Row, too_long

DEEPEST_ROW = 100

_SPACE = re.compile(r"\s+")
_DECODER = json.JSONDecoder()


def from_lines(lines: Iterator[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        origin = f"{name}, line {number}"
        if len(line) > LONGEST_ROW:
            raise too_long(origin)
        if text := line.removeprefix("\ufeff").strip():  # Files that were joined keep their marks.
            try:
                yield _row(json.loads(text), text, origin)
            except (ValueError, RecursionError) as error:
                raise _invalid(error, origin) from None


def from_array(pieces: Iterator[str], name: str) -> Iterator[Row]:
    """Rows from one JSON array, each decoded by `json` just as a line would be.

    ijson and json-stream would read other values: they change or refuse a lone surrogate, and ijson refuses NaN.
    """
    text = _Lookahead(pieces, name)
    text.take("[")
    closed = text.take("]")
    while not closed:
        yield text.take_row()
        closed = text.take("]")
        if not closed and not text.take(","):
            raise UserError(f"{text.origin}: not valid JSON (a comma or the closing bracket is missing).")
    if text.peek():
        raise UserError(f"{text.origin}: not valid JSON (there is more after the array).")


class _Lookahead:
    """A position in a stream of text, with at least one whole row's length of the text after it."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces = pieces
        self._name = name
        self._text = ""
        self._at = 0
        self._line = 1

    @property
    def origin(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """Skips white space, and returns the next character."""
        self._advance(0)
        while space := _SPACE.match(self._text, self._at):
            self._advance(len(space[0]))
        return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        if found:
            self._advance(1)
        return found

    def take_row(self) -> Row:
        self.peek()
        origin = self.origin
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except (ValueError, RecursionError) as error:
            cut_off = "Unterminated" in str(error) and len(self._text) - self._at > LONGEST_ROW
            raise too_long(origin) if cut_off else _invalid(error, origin) from None
        if end - self._at > LONGEST_ROW:
            raise too_long(origin)
        text = self._text[self._at : end]
        self._advance(len(text))
        return _row(value, text, origin)

    def _advance(self, count: int) -> None:
        self._line += self._text.count("\n", self._at, self._at + count)
        self._at += count
        size = len(self._text) - self._at
        if size > LONGEST_ROW:
            return
        more = []
        while size < 2 * LONGEST_ROW and (piece := next(self._pieces, "")):
            more.append(piece)
            size += len(piece)
        if more:
            self._text = "".join([self._text[self._at :], *more])
            self._at = 0


def _row(value: Any, text: str, origin: str) -> Row:
    if not isinstance(value, dict):
        raise UserError(f"{origin}: each row must be one JSON object.")
    if text.count("[") + text.count("{") <= DEEPEST_ROW:  # Spares nearly all rows the walk below.
        return Row(value, origin)
    level: list[Any] = [value]
    for _ in range(DEEPEST_ROW):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inner if isinstance(item, dict | list)]
        if not level:
            return Row(value, origin)
    raise _invalid(RecursionError(), origin)


def _invalid(error: Exception, origin: str) -> UserError:
    if isinstance(error, RecursionError):
        return UserError(f"{origin}: a row may nest at most {DEEPEST_ROW} levels deep.")
    reason = getattr(error, "msg", error)
    return UserError(f"{origin}: not valid JSON ({reason}). Give one object on each line, or one array of objects.")
