"""Rows from CSV and TSV, as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator, Sequence

from gzero_jax.errors import BadFile
from gzero_jax.io.rows.row import LONGEST_ROW, Row, plain_key, too_long

# In a sheet of one column they all tie. The tab comes first, because text holds it least often.
_DELIMITERS = "\t,;|"
LINES_ABOVE_HEADER = 20
FENCE = r"(?:`{3,}|~{3,})[\w+-]*"
"""The pattern of the line that opens or closes a block of code in Markdown."""
_MARKDOWN = re.compile(rf"{FENCE}|:?-+:?( :?-+:?)+")
"""A fence, or the rule under a table's header."""


def from_sheet(lines: Iterator[str], name: str, keys: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(LONGEST_ROW)
    head = list(itertools.islice(lines, LINES_ABOVE_HEADER))
    start, delimiter = _find_header(head, name, keys)
    reader = csv.reader(_bounded(itertools.chain(head[start:], lines), name), delimiter=delimiter, strict=True)
    origin = f"{name}, line {start + 1}"
    try:
        header = [cell.strip() for cell in next(reader)]
        if twice := next((key for key in header if key and header.count(key) > 1), None):
            raise BadFile(f"{origin}: two columns are named {twice!r}. Rename one.")
        while origin := f"{name}, line {start + reader.line_num + 1}":
            if (cells := next(reader, None)) is None:
                return
            if any(cells[len(header) :]):
                raise BadFile(f"{origin}: more cells than the header has. Quote the text that holds {delimiter!r}.")
            if any(map(str.strip, cells)):
                # A file with Windows line ends often has them inside its cells too.
                pairs = itertools.zip_longest(header, cells, fillvalue="")
                yield Row({key: cell.replace("\r\n", "\n") for key, cell in pairs if key}, origin, from_sheet=True)
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(origin) from None
        raise BadFile(f"{origin}: a quote is misplaced or not closed ({error}).") from None


def refuse_markdown(row: Row) -> Row:
    """Passes a row on, unless it is only the Markdown that came with a sheet from a chat or a web page."""
    if row.from_sheet and _MARKDOWN.fullmatch(text := " ".join(map(str.strip, row.fields.values())).strip()):
        raise _markdown_error(row.origin, text)
    return row


def header_width(line: str, keys: Collection[str]) -> int:
    """The columns that a line names, or 0 if it could as well be prose, which puts a space after its commas."""
    for cells in (_cells(line, delimiter) for delimiter in _DELIMITERS):
        are_keys = [plain_key(cell) in keys for cell in cells if cell.strip()]
        if any(are_keys) and (all(are_keys) or not any(cell.startswith(" ") for cell in cells)):
            return len(cells)
    return 0


def _find_header(head: Sequence[str], name: str, keys: Collection[str]) -> tuple[int, str]:
    """The first line and delimiter that give the most of the keys."""

    def matches(choice: tuple[int, str]) -> int:
        return len(set(keys).intersection(map(plain_key, _cells(head[choice[0]], choice[1]))))

    best = max(itertools.product(range(len(head)), _DELIMITERS), key=matches)
    if not matches(best):
        if fence := next((line for line in head if re.match(FENCE, line)), None):
            raise _markdown_error(f"{name}, line {head.index(fence) + 1}", fence.strip())
        if row := next((line for line in head if line.startswith('{"')), None):
            raise BadFile(f"{name}, line {head.index(row) + 1}: JSON begins here. Remove the text above it.")
        wanted = ", ".join(itertools.islice(keys, 4))
        raise BadFile(
            f"{name} is not JSON, and none of its first lines is a CSV or TSV header with {wanted}. "
            "Name the columns in its first line."
        )
    return best


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:100_000].rstrip("\r\n")], delimiter=delimiter), [])


def _markdown_error(origin: str, text: str) -> BadFile:
    return BadFile(f"{origin}: {text[:40]!r} is Markdown, not a row. Remove it, and any text around the rows.")


def _bounded(lines: Iterator[str], name: str) -> Iterator[str]:
    for line in lines:
        if len(line) > LONGEST_ROW:
            raise too_long(name)
        yield line
