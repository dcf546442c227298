"""The entry point: `python -m gzero_jax.main`, or `gzero` once installed."""

import difflib
import io
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence

from gzero_jax import __version__
from gzero_jax.commands import COMMANDS, dispatch
from gzero_jax.errors import STOPPED_STATUS, Outage, UserError
from gzero_jax.flags.parse import parse
from gzero_jax.help import help_for, overview
from gzero_jax.io.progress import say, show

_MISTAKE = 2
_READER_GONE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal's encoding may lack δ, or a letter of a path.
    return exit_status(lambda: _execute(sys.argv[1:] if arguments is None else arguments))


def exit_status(program: Callable[[], int]) -> int:
    """Turns what can end a program into a message and a status."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = program()
        sys.stdout.flush()
    except UserError as error:
        say(f"Error: {error}")
        # A supervisor asks for a status of its own, so that it can wait and start the command again.
        asked = os.environ.get("G_ZERO_OUTAGE_STATUS", "")
        return int(asked) if isinstance(error, Outage) and asked.isdecimal() else _MISTAKE
    except KeyboardInterrupt as stop:
        say(f"Stopped. {str(stop) or 'In a run, the same command goes on from what was saved.'}")
        return STOPPED_STATUS
    except BrokenPipeError:  # As after `| head`. Python flushes again at exit, so give that somewhere to go.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _READER_GONE
    finally:
        signal.signal(signal.SIGTERM, previous)
    return status


def _execute(arguments: Sequence[str]) -> int:
    if not arguments or {"--help", "-h", "--helpfull", "--helpshort"} & set(arguments):
        named = next((word for word in arguments if word in COMMANDS), None)
        show(help_for(named, is_full="--helpfull" in arguments) if named else overview())
        return 0
    if "--version" in arguments:
        show(f"gzero-jax {__version__}")
        return 0
    config, words = parse(arguments)
    name, *stray = words or ["run"]
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"The commands are {', '.join(COMMANDS)}."
        raise UserError(f"There is no command {name!r}. {advice}")
    if stray:
        raise UserError(f"Unexpected argument {stray[0]!r}. Flags look like --name=value.")
    result = dispatch(name, config)
    write = say if result.data.get("output") == "/dev/stdout" else show  # Keeps piped rows clean.
    if text := json.dumps(result.data) if config.io.json else result.text:
        write(text)
    return result.status


if __name__ == "__main__":
    sys.exit(main())
