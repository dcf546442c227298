"""The failures that reach people as a message instead of a traceback."""

import contextlib
import re
from collections.abc import Iterator

STOPPED_STATUS = 75
_ADVICE_ON_MEMORY = "Try --quantize=int8, a lower --lora_rank or a smaller model. `gzero plan` says what fits."
# A terminal would obey these: control codes, marks that reverse text, and surrogates, which can stand for raw bytes.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with its terminal codes spelled out, as `\\x1b`. Any text may come from a file, a run or a model."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


class UserError(Exception):
    """Something the user can mend. The message names the cause and the fix; the exit status is 2."""

    def __str__(self) -> str:
        return printable(super().__str__())  # From Python, it reaches the terminal in a traceback.


class Outage(UserError):
    """A service that did not answer. It may pass by itself, so nothing may be taken for damaged because of it."""


class BadFile(UserError):
    """A file that is damaged, malformed or out of reach. Unlike an `Outage`, that will not pass by itself."""


class DamagedCheckpoint(UserError):
    """A checkpoint that cannot be read. A run answers this by going back to an earlier one."""


class PluginError(UserError):
    """A fault in the user's own code. All hosts raise it at the same point, so they can still save together."""


class Stopped(KeyboardInterrupt):
    """A stop that was asked for. All hosts raise it at the same point, so they can still save together."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return str(error).strip().partition("\n")[0][:150]


@contextlib.contextmanager
def explaining_memory_errors(advice: str = _ADVICE_ON_MEMORY) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"Out of memory. {advice}") from None


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory"))
