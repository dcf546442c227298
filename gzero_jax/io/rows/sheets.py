"""Rows from CSV and TSV, as spreadsheets save them."""

import csv
import itertools
from collections.abc import Collection, Iterator, Sequence

from gzero_jax.errors import UserError
from gzero_jax.io.rows.row import LONGEST_ROW, Row, plain_key, too_long

# In a sheet of one column they all tie. The tab comes first, because text holds it least often.
_DELIMITERS = "\t,;|"
_LINES_ABOVE_HEADER = 20


def from_sheet(lines: Iterator[str], name: str, keys: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(LONGEST_ROW)
    head = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    start, delimiter = _find_header(head, name, keys)
    reader = csv.reader(_bounded(itertools.chain(head[start:], lines), name), delimiter=delimiter, strict=True)
    origin = f"{name}, line {start + 1}"
    try:
        header = [cell.strip() for cell in next(reader)]
        if twice := next((key for key in header if key and header.count(key) > 1), None):
            raise UserError(f"{origin}: two columns are named {twice!r}. Rename one.")
        while origin := f"{name}, line {start + reader.line_num + 1}":
            if (cells := next(reader, None)) is None:
                return
            if any(cells[len(header) :]):
                raise UserError(f"{origin}: more cells than the header has. Quote the text that holds {delimiter!r}.")
            if any(map(str.strip, cells)):
                # A file with Windows line ends often has them inside its cells too.
                pairs = itertools.zip_longest(header, cells, fillvalue="")
                yield Row({key: cell.replace("\r\n", "\n") for key, cell in pairs if key}, origin, from_sheet=True)
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(origin) from None
        raise UserError(f"{origin}: a quote is misplaced or not closed ({error}).") from None


def _find_header(head: Sequence[str], name: str, keys: Collection[str]) -> tuple[int, str]:
    """The first line and delimiter that give the most of the keys."""

    def matches(choice: tuple[int, str]) -> int:
        cells = next(csv.reader([head[choice[0]][:100_000].rstrip("\r\n")], delimiter=choice[1]), [])
        return len(set(keys).intersection(map(plain_key, cells)))

    best = max(itertools.product(range(len(head)), _DELIMITERS), key=matches)
    if not matches(best):
        wanted = ", ".join(itertools.islice(keys, 4))
        raise UserError(f"{name} is not JSON, and none of its first lines is a CSV or TSV header with {wanted}.")
    return best


def _bounded(lines: Iterator[str], name: str) -> Iterator[str]:
    for line in lines:
        if len(line) > LONGEST_ROW:
            raise too_long(name)
        yield line
