"""Flag files: one flag a line, comments after `#`, and `--flagfile` lines that nest."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gzero_jax.config import Config
from gzero_jax.config.declare import spell
from gzero_jax.errors import UserError
from gzero_jax.io.files import as_path, in_bucket, read_text

_PACKAGE = Path(__file__).resolve().parents[1]
_SHIPPED_IN = (_PACKAGE, _PACKAGE.parent)
"""A wheel keeps `configs/` and `examples/` inside the package, and a checkout keeps them beside it."""
_LINE = re.compile(r"(--?[^\s=]+)(.*)")
_OPENS_QUOTE = re.compile(r"""\$?"|'""")
_QUOTED = re.compile(
    r"""(?P<quoted>
        '[^']*' (?: (?:"'"|\\') '[^']*' )*                         # As a shell has it, with its ways to write a '.
      | "(?:[^"\\]|\\.)*"
      | \$"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"   # A JSON string, which can hold a line break.
    )(?P<comment>\s+\#.*|\s*)""",
    re.VERBOSE,
)
_HOW_TO_QUOTE = """Put a text in single quotes, or write it as $"a JSON string"."""
_PROSE = ("system_prompt", "judge_rubric", "chosen_role_marker_prefixes")
"""The flags whose text a model or the filter reads, so that a part that is lost would go unnoticed."""
_NAMES = {name for name, default in Config().flags().items() if isinstance(default, str | tuple)}
"""The flags that are no number, and so may hold something like `draft #2`."""


def expand(arguments: Iterable[str], within: tuple[Path, ...] = ()) -> Iterator[str]:
    """The arguments, with each `--flagfile=FILE` replaced by its flags. `within` is the chain of open files."""
    for argument in arguments:
        if not is_flag_file(argument):
            yield argument
            continue
        path = _locate(argument.partition("=")[2], within)
        if path in within:
            raise UserError(f"{path} includes itself through --flagfile.")
        yield from expand(_read(path), (*within, path))


def is_flag_file(argument: str) -> bool:
    return argument.partition("=")[0] in ("--flagfile", "-flagfile")


def render(groups: Iterable[Any]) -> str:
    """A flag file that gives these groups back."""
    return "\n".join(f"# {group.__doc__}\n{render_values(vars(group))}" for group in groups)


def render_values(values: Mapping[str, Any]) -> str:
    return "".join(f"--{name}={_quote(spell(value))}\n" for name, value in values.items())


def _quote(value: str) -> str:
    if re.search(r"[\r\n\ud800-\udfff]", value):
        return "$" + json.dumps(value)
    return shlex.quote(value) if re.search(r"""[\s"'#]""", value) else value


def or_shipped_example(name: str) -> str:
    """A path under `examples/` that the working directory lacks stands for the example that ships with the package."""
    if not name.startswith("examples/") or os.path.lexists(name):
        return name
    return next((str(folder / name) for folder in _SHIPPED_IN if os.path.lexists(folder / name)), name)


def _locate(name: str, within: tuple[Path, ...]) -> Path:
    path = as_path(name)
    if in_bucket(path):
        return path
    if within and in_bucket(within[-1]) and not path.is_absolute() and path.parts[:1] != ("configs",):
        return within[-1].parent / name
    shipped = _SHIPPED_IN if Path(name).parts[:1] == ("configs",) else ()
    for folder in [*(path.parent for path in within[-1:] if not in_bucket(path)), Path.cwd(), *shipped]:
        path = folder / as_path(name)
        if path.exists() and not path.is_dir():
            return path.absolute() if path.is_fifo() else path.resolve()
    raise UserError(f"--flagfile: there is no file {name!r}" + (f" (named in {within[-1]})." if within else "."))


def _read(path: Path) -> Iterator[str]:
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        line = line.lstrip()
        if not line or line.startswith(("#", "//")):
            continue
        try:
            yield _argument(line)
        except ValueError as problem:
            raise UserError(f"{path}, line {number}: {problem}") from None


def _argument(line: str) -> str:
    """A line as the command line would take it. Where a text could be read in two ways, it is refused."""
    match = _LINE.fullmatch(line)
    if not match:
        raise ValueError(f"expected --flag=value, found {line[:60]!r}.")
    name, rest = match.groups()
    has_equals = rest.startswith("=")
    typed = rest[1:] if has_equals else rest.lstrip()
    value = _unquoted(typed, name.lstrip("-")) if _OPENS_QUOTE.match(typed) else _bare(rest, name.lstrip("-"))
    if value or has_equals or _OPENS_QUOTE.match(typed):
        return f"{name}={value}"
    if name.lstrip("-") in _NAMES:  # It would take the next line for its text.
        raise ValueError(f"{name} has no text. Write {name}=text on one line.")
    return name


def _unquoted(typed: str, name: str) -> str:
    match = _QUOTED.fullmatch(typed)
    if not match or (name in _PROSE and re.match(r"\s+#\S", match["comment"])):
        raise ValueError(f"a quote is not closed, or more text follows it. {_HOW_TO_QUOTE}")
    quoted = match["quoted"]
    if quoted.startswith("$"):
        return json.loads(quoted[1:])
    if quoted.startswith('"') and "\\\\" in quoted:
        raise ValueError(f"within double quotes, \\\\ may be one backslash or two. {_HOW_TO_QUOTE}")
    return shlex.split(quoted)[0]


def _bare(rest: str, name: str) -> str:
    """The value in what follows a flag's name, up to a comment."""
    comment = re.search(r"(?<!\s)\s+#.*", rest)
    value = rest[: comment.start() if comment else None]
    value = value[1:] if value.startswith("=") else value.lstrip()
    if name in _PROSE:
        may_be_text = comment and not re.match(r"(\t|\s\s+)#(\s|$)", comment[0])
    else:
        may_be_text = comment and name in _NAMES and bool(re.match(r" #\S", comment[0]))
    if may_be_text:
        raise ValueError(f"this # may be text or a comment. Write a comment as `  # ...`. {_HOW_TO_QUOTE}")
    if name in _PROSE and value != value.strip():
        raise ValueError(f"the text begins or ends with white space. Remove it, or keep it in quotes. {_HOW_TO_QUOTE}")
    return value.strip()
