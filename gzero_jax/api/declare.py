"""Writes `flags.py`, from which editors and type checkers know the keyword arguments."""

from gzero_jax.api.rows import ROW_FLAGS
from gzero_jax.config import Config
from gzero_jax.config.declare import declared
from gzero_jax.flags.parse import ALIASES

_HEAD = '''"""The flags as keyword arguments. `make docs` writes this file from `gzero_jax/config/`."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

Text = str | os.PathLike[str] | None
Items = Text | Sequence[str | int | os.PathLike[str]]
Rows = Text | Iterable[Any]


class ModelFlags(TypedDict, total=False):
    flagfile: Items
'''
_TAIL = """

class Flags(ModelFlags, total=False):
    model_name: Text"""
_TYPES = {bool: "bool | None", int: "int | None", float: "float | None", str: "Text", tuple: "Items"}
# A function that reads one of these names it itself. `json` is always on.
_PARAMETERS = ("round", "output", "merge", "compare", "json", "model_name")


def as_python() -> str:
    flags = ((name, default) for group in Config().groups().values() for name, default, _ in declared(group))
    types = {name: "Rows" if name in ROW_FLAGS else _TYPES[type(default)] for name, default in flags}
    types |= {alias: types[name] for alias, name in ALIASES.items()}
    return _HEAD + "".join(f"    {name}: {kind}\n" for name, kind in types.items() if name not in _PARAMETERS) + _TAIL
