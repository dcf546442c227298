"""Finding the final answer in a response."""

import re

_BRACES = re.compile(r"\\(?:boxed|fbox)\s*\{|[{}]")
_INTEGER = re.compile(r"(?:(?<![\w)}\]])[-−])?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)")
_MARKER = re.compile(
    r"""(?<!if\ the\ )(?<!whether\ the\ ) \banswer (?:\ to\ [^.\n:]{1,60}?)? [*_]*
        (?: \ (?:is|would\ be|should\ be)\b[*_]*:? | \s*[:=：] )
    | ^\#+\ *(?:final\ )?answer\b:?
    | 答案[是为]?[:：]?""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_GSM8K = re.compile(r"^####[ \t]*(\S.*)\s*\Z", re.MULTILINE)
_DISPLAY_MATHS = re.compile(r"\\\[(.*?)\\\]|\$\$(.*?)\$\$", re.DOTALL)
_FINAL_MATHS = re.compile(r"(?:\$([^$]+)\$|\\\((.+?)\\\))[\s.*]*$")


def last_boxed(text: str) -> str | None:
    """The contents of the last box that is closed and not empty. An answer that was cut off may end inside one."""
    found = None
    opened = []
    for brace in _BRACES.finditer(text):
        if brace[0] != "}":
            opened.append(brace)
        elif opened:
            start = opened.pop()
            if start[0] != "{" and brace.start() > start.end():
                found = slice(start.end(), brace.start())
    return None if found is None else text[found]


def last_integer(text: str) -> str | None:
    integers = _INTEGER.findall(text)
    return integers[-1] if integers else None


def stated_answer(text: str) -> str | None:
    """What a text declares to be its answer: after a final `####`, in its last box, or after its last `Answer:`."""
    if (gsm8k := _GSM8K.search(text)) and not _MARKER.search(gsm8k[0]) and last_boxed(gsm8k[0]) is None:
        return gsm8k[1]
    if (boxed := last_boxed(text)) is not None:
        return boxed
    *earlier, rest = _MARKER.split(text)
    return next(iter(lines_of(rest)), None) if earlier else None


def final_maths(line: str) -> str | None:
    """The inline maths that a line ends with."""
    found = _FINAL_MATHS.search(line)
    return found and (found[1] or found[2]).rpartition("\\(")[2]


def lines_of(text: str) -> list[str]:
    """The lines that say something. Displayed maths is one line."""
    text = _DISPLAY_MATHS.sub(lambda maths: " ".join((maths[1] or maths[2] or "").split()), text)
    return [line.strip().removeprefix("- ") for line in text.splitlines() if line.strip(" \t*_#`:-")]
