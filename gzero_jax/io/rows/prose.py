"""Rows from plain text, and how it is told from a table in a file whose name does not say."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from gzero_jax.errors import BadFile
from gzero_jax.io.files import suffix_of
from gzero_jax.io.rows import sheets
from gzero_jax.io.rows.row import LONGEST_ROW, Row, plain_key

Prose = Literal["questions", "document"]
"""What plain text holds: a `question` on each line, or one `text`."""
MARKDOWN_SUFFIXES = (".md", ".markdown", ".mdx")
TEXT_SUFFIXES = (*MARKDOWN_SUFFIXES, ".txt", ".text", ".rst")

_TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_JSON = re.compile(r"""\s*(\[\s*)?\{\s*["']|\s*\[\s*\"""")
_MARKUP = re.compile(rf"{sheets.FENCE}(\s+[\w+-]+)?|[-=*_|: ]{{3,}}|#+(\s[^?？]*)?")


def is_prose(head: Sequence[str], name: str, keys: Collection[str], kind: Prose) -> bool:
    """Whether a file that opens with these lines is prose. Only its name, JSON or a header make it a table."""
    suffix = suffix_of(name)
    if kind == "document" and suffix in MARKDOWN_SUFFIXES:
        return True
    if suffix in _TABLE_SUFFIXES or _JSON.match("".join(head)):
        return False
    if kind == "document" and suffix in TEXT_SUFFIXES and plain_key(head[0]) in keys:
        return True  # That is a title, and not the header of one column.
    # A document may quote a table, but no question looks like a header of several columns.
    later = head[1:] if kind == "questions" else ()
    return not (sheets.header_width(head[0], keys) or any(sheets.header_width(line, keys) > 1 for line in later))


def from_prose(lines: Iterator[str], name: str, kind: Prose) -> Iterator[Row]:
    texts, size = [], 0
    for number, line in enumerate(lines, start=1):
        origin = f"{name}, line {number}"
        size = len(line) + (size if kind == "document" else 0)
        if size > LONGEST_ROW:
            raise BadFile(f"{origin}: a text may have at most {LONGEST_ROW:,} characters. Split it.")
        if "\0" in line:
            raise BadFile(f"{origin}: this is binary data, not text. Save the file as plain text in UTF-8.")
        line = line.removeprefix("\ufeff")  # Files that were joined keep their marks.
        if kind == "document":
            texts.append(line.rstrip())
        elif question := line.strip():
            if _MARKUP.fullmatch(question):
                raise BadFile(f"{origin}: {question[:40]!r} is Markdown or a comment, not a question. Remove it.")
            if _JSON.match(question) and question.endswith(("}", "},")):
                raise BadFile(f"{origin}: this is JSON, below a line that is not. Remove the text above the rows.")
            yield Row({"question": question}, origin)
    if kind == "document":
        yield Row({"text": "\n".join(texts)}, name)
