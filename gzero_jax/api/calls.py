"""What all calls from Python share: flags from keyword arguments, and a process that is left as it was found."""

import contextlib
import dataclasses
import os
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gzero_jax.api.rows import ROW_FLAGS, with_files
from gzero_jax.commands import COMMANDS, dispatch
from gzero_jax.config import Config
from gzero_jax.config.declare import spell
from gzero_jax.dependencies import explaining_import_errors
from gzero_jax.errors import UserError, explaining_memory_errors
from gzero_jax.flags.parse import parse
from gzero_jax.io import process
from gzero_jax.io.files import as_path, in_bucket
from gzero_jax.policy import Backend, TokenLimits
from gzero_jax.session.inference import give_memory_back

PathLike = str | os.PathLike[str]

kept_policies = weakref.WeakKeyDictionary[object, tuple[TokenLimits, Backend]]()
"""The weights that each `Model` has loaded. They give way to other work, which plans for all of a chip's memory."""


@contextlib.contextmanager
def from_python() -> Iterator[None]:
    with process.borrowed(), explaining_import_errors(), explaining_memory_errors():
        try:
            yield
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # A notebook keeps its last exception, and so their arrays.
            raise


def call(command: str, flags: Mapping[str, Any], **functions: Callable[..., Any] | None) -> Any:
    """Runs a command, and returns what it prints with `--json`."""
    given = {name: function for name, function in functions.items() if function is not None}
    try:
        with from_python():
            config = dataclasses.replace(config_from({"json": True, **flags}), functions=given)
            if COMMANDS[command].uses_devices:
                kept_policies.clear()
            return dict(dispatch(command, config).data)
    except (UserError, KeyboardInterrupt) as error:
        # Even a cleared frame keeps its function's closure, and these need no traceback.
        error.__traceback__ = error.__context__ = None
        raise
    finally:
        if COMMANDS[command].uses_devices:
            give_memory_back()


def config_from(flags: Mapping[str, Any]) -> Config:
    """Keyword arguments as a config, checked by the command line's parser. Flag files are read first."""
    others = {name: value for name, value in flags.items() if name not in ROW_FLAGS}
    return _parsed(with_files(flags, storage=lambda: as_path(_parsed(others).run.storage_path)))


def _parsed(flags: Mapping[str, Any]) -> Config:
    files = flags.get("flagfile") or ()
    arguments = [f"--flagfile={file}" for file in (files if isinstance(files, list | tuple) else [files])]
    for name, value in flags.items():
        if callable(value):
            raise UserError(f"{name} is a flag, and takes no function. Those go in reward=, keep= and grade=.")
        if name != "flagfile" and value is not None:
            value = tuple(map(_as_text, value)) if isinstance(value, list | tuple) else _as_text(value)
            arguments.append(f"--{name}={spell(value)}")
    return parse(arguments)[0]


def _as_text(value: Any) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else spell(value)


def absolute(folder: PathLike) -> str:
    path = as_path(os.fspath(folder))
    return str(path if in_bucket(path) else path.resolve())


def flags_for(run: PathLike | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags, with the two that name a run's folder if one is given."""
    if run is None:
        return dict(flags)
    if flags.keys() & {"storage_path", "tag"}:
        raise UserError("Name the run by its folder, or by storage_path and tag, but not by both.")
    storage_path, _, tag = absolute(run).rpartition("/")
    return {**flags, "storage_path": storage_path or "/", "tag": tag}
