"""Cutting a document into passages: at its headings, then between paragraphs, and only then within one."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markdown_it import MarkdownIt

from gzero_jax.errors import UserError
from gzero_jax.io.documents import Document

LONGEST_PASSAGE = 1500
"""In characters. That is a few paragraphs, so one question can be about most of it."""
_LONGEST_HEADING = 200
"""A longer one is a paragraph that happens to have a rule under it."""

_MARKDOWN = MarkdownIt("commonmark").disable(["inline", "reference"])
_FRONT_MATTER = re.compile(r"---[ \t]*\n(?=[\w-]+:).*?\n---[ \t]*(\n|$)", re.DOTALL)
_TITLE_FIELD = re.compile(r"^title:[ \t]*(\w.*|\".*\"|'.*')", re.MULTILINE)
_CODE_LINE_END = "\r"
# Where a passage may end, best first.
_BREAKS = (
    re.compile(r"\n[ \t]*\n"),
    re.compile(rf"[.!?|。！？]\n|\n(?=[ \t]*([-*+]|\d+[.)]) )|{_CODE_LINE_END}"),
    re.compile(r"""(?<!\d)[.!?]["')”’]*\s|[。！？]"""),
    re.compile(r"\n"),
    re.compile(r"\s"),
)
_SENTENCE_END = re.compile(
    r"""(?<=[.!?]) (?<!\b[A-Z]\.) (?<!\b[A-Z][a-z]\.) \s+ (?![\sa-z])  # Not after an initial, or a word such as St.
      | (?<=[。！？]) | \n[ \t]*\n | \n (?=[ \t]*(?:[-*+|]|\d+[.)])\ )""",
    re.VERBOSE,
)
_SHORTEST_SENTENCE = 30


@dataclass(frozen=True, slots=True)
class Passage:
    text: str
    title: str
    """The document's title and the headings above the text, as `Handbook > Leave > Sick days`. It may be empty."""
    source: str
    """The file, and the line on which the text begins."""

    @property
    def titled_text(self) -> str:
        return f"{self.title}\n\n{self.text}" if self.title else self.text


class _Section(NamedTuple):
    """A heading, and the text up to the next one. The offsets count characters."""

    level: int
    heading: str
    start: int
    body: int


def cut_into_passages(document: Document, fits: Callable[[str], bool] = lambda _: True) -> Iterator[Passage]:
    """The passages in order, each with a `titled_text` that `fits`. A short document is one passage."""
    text = document.text
    sections, layout = _outline(document)
    end = len(text.rstrip())
    whole = Passage(text[sections[0].body :].strip(), sections[0].heading, "")
    if len(whole.text) <= LONGEST_PASSAGE and fits(whole.titled_text):
        sections = sections[:1]
    above: list[_Section] = []
    line, counted_to = 1, 0
    for section, following in itertools.pairwise([*sections, _Section(0, "", end, end)]):
        above = [*(each for each in above if each.level < section.level), section]
        title = _title([each.heading for each in above if each.heading], fits)
        # A heading with nothing under it is in no other passage's title, and so is kept as text.
        is_alone = following.level <= section.level and not text[section.body : following.start].strip()
        start = section.start if is_alone else section.body
        for at, piece in _pieces(text, layout, start, following.start, functools.partial(_fits_under, title, fits)):
            if not piece:
                raise UserError(f"{document.source}: the prompt has no room for a passage. Raise --max_prompt_tokens.")
            line, counted_to = line + text.count("\n", counted_to, at), at
            yield Passage(piece, title, document.source + ("" if document.kind == "row" else f", line {line}"))


def sentences(text: str) -> list[str]:
    """A passage's sentences, items and rows. A short one, such as a heading, stays with the next."""
    found, pending = [], ""
    for piece in _SENTENCE_END.split(text):
        if len(pending := " ".join([*pending.split(), *piece.split()])) >= _SHORTEST_SENTENCE:
            found.append(pending)
            pending = ""
    return [*found, pending] if pending else found


def _outline(document: Document) -> tuple[list[_Section], str]:
    """The sections, of which the first has the title. And the text with the line ends in its code told apart."""
    text, title = document.text, document.title
    if document.kind != "markdown":
        return [_Section(0, title, 0, 0)], text
    front = found[0] if (found := _FRONT_MATTER.match(text)) else ""
    named = found[1].strip().strip("\"'") if (found := _TITLE_FIELD.search(front)) else ""
    lines = [f"{line}\n" for line in text[len(front) :].split("\n")]
    offsets = list(itertools.accumulate(map(len, lines), initial=len(front)))
    sections = []
    for token, inner in itertools.pairwise([*_MARKDOWN.parse(text[len(front) :]), None]):
        assert token
        first, last = token.map or (0, 0)
        if token.type == "heading_open" and not token.level and inner and len(inner.content) <= _LONGEST_HEADING:
            sections.append(_Section(int(token.tag[1]), " ".join(inner.content.split()), offsets[first], offsets[last]))
        elif token.type == "fence":  # A blank line in code ends no paragraph.
            lines[first : last - 1] = [line[:-1] + _CODE_LINE_END for line in lines[first : last - 1]]
    top = _Section(0, named or title, len(front), len(front))
    opens_with_heading = sections and not text[len(front) : sections[0].start].strip()
    is_title = opens_with_heading and all(each.level > sections[0].level for each in sections[1:])
    if is_title and named in ("", sections[0].heading):
        top = sections.pop(0)._replace(level=0)
    return [top, *sections], front + "".join(lines)


def _title(headings: Sequence[str], fits: Callable[[str], bool]) -> str:
    """The headings as one line. The outer ones go if it would take over half of the prompt."""
    titles = (" > ".join(headings[first:]) for first in range(len(headings)))
    return next((title for title in titles if _fits_under(title, fits, title)), "")


def _fits_under(title: str, fits: Callable[[str], bool], text: str) -> bool:
    return fits(Passage(text, title, "").titled_text)


def _pieces(text: str, layout: str, start: int, end: int, fits: Callable[[str], bool]) -> Iterator[tuple[int, str]]:
    """Each piece of `text[start:end]` with its offset. It is empty if not even one character fits."""
    size = LONGEST_PASSAGE
    while start < end:
        stop = end if end - start <= size else _best_break(layout, start, size, end)
        taken = text[start:stop]
        margin = taken.rfind("\n", 0, len(taken) - len(taken.lstrip())) + 1  # Keeps the first line's indentation.
        piece = taken[margin:].rstrip()
        if piece and not fits(piece):
            if not (size := min(size, len(taken)) * 7 // 8):
                yield start, ""
                return
            continue
        if piece:
            yield start + margin, piece
        start, size = stop, min(2 * size, LONGEST_PASSAGE)


def _best_break(layout: str, start: int, size: int, end: int) -> int:
    for pattern in _BREAKS:
        stop = max((found.end() for found in pattern.finditer(layout, start, start + size)), default=0)
        # A scrap, such as "Do this:", stays with what follows it if that has to be cut anyway.
        if stop and (stop - start > size // 4 or end - stop <= size or pattern.search(layout, stop, stop + size)):
            return stop
    return start + size
