"""One row, with checked access to its fields. A bad one is named by file, line and field."""

import ast
import contextlib
import dataclasses
import json
import re
import sys
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from gzero_jax.errors import BadFile

LONGEST_ROW = 16_000_000
"""The most characters in a row."""
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|\}\s+\{""")


def too_long(origin: str) -> BadFile:
    return BadFile(f"{origin}: a row may have at most {LONGEST_ROW:,} characters. Put each row on its own line.")


def _from_python(spelling: str) -> Any:
    # NumPy, whose arrays pandas makes of Parquet's lists, puts no comma between objects.
    spelling = _STRING_OR_GAP.sub(lambda found: found[1] or "}, {", spelling)
    with warnings.catch_warnings(action="ignore"):  # Any text may come here, and Python would remark on its syntax.
        value = ast.literal_eval(spelling)
    return json.loads(json.dumps(value))


def plain_key(key: str) -> str:
    return key.strip().lower().replace(" ", "_")


@dataclass(frozen=True)
class Row:
    fields: Mapping[str, Any]
    origin: str
    from_sheet: bool = False
    """Whether it comes from CSV or TSV, whose cells are all text, and where an empty one stands for null."""

    def with_keys(self, keys: Collection[str]) -> "Row":
        """Spells these keys as the caller does. The user's own keys stay as they are."""
        missing = {key for key in keys if key not in self.fields}
        fields = {plain_key(key) if plain_key(key) in missing else key: value for key, value in self.fields.items()}
        if len(fields) < len(self.fields):
            raise self.error("two fields have the same name but for its letter case. Remove one.")
        return dataclasses.replace(self, fields=fields)

    def with_defaults(self, **fields: object) -> "Row":
        spelled = {key: str(value) if self.from_sheet else value for key, value in fields.items()}
        return dataclasses.replace(self, fields={**spelled, **self.fields})

    def with_fields(self, **fields: object) -> "Row":
        return dataclasses.replace(self, fields={**self.fields, **fields})

    def error(self, problem: str) -> BadFile:
        return BadFile(f"{self.origin}: {problem}")

    def has(self, key: str) -> bool:
        value = self.fields.get(key)
        return value is not None and not (self.from_sheet and value == "")

    def text(self, key: str) -> str:
        value = self._required(key)
        if not isinstance(value, str):
            raise self.wrong(key, "text")
        return value

    def number(self, key: str) -> float:
        value = self._required(key)
        if self.from_sheet:
            with contextlib.suppress(ValueError):
                value = float(value.replace(",", ".").replace("−", "-"))
        if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
            raise self.wrong(key, "a finite number")
        return value

    def nested(self, key: str) -> Any:
        """A field that may be a list or an object. A sheet spells those as JSON, or as pandas does."""
        value = self._required(key)
        if self.from_sheet and value.startswith(("[", "{")):
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(value)
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return _from_python(value)
        return value

    def token_ids(self, key: str) -> tuple[int, ...]:
        value = self.nested(key)
        if not isinstance(value, list) or not all(type(token) is int and token >= 0 for token in value):
            raise self.wrong(key, "a list of token ids")
        return tuple(value)

    def wrong(self, key: str, expected: str) -> BadFile:
        return self.error(f"the field {key!r} must be {expected}, not {json.dumps(self.fields[key])[:60]}.")

    def _required(self, key: str) -> Any:
        if key not in self.fields:
            raise self.error(f"the field {key!r} is missing; the row has {', '.join(self.fields)[:200] or 'none'}.")
        return self.fields[key]
