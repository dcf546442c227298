"""Rows that Python holds in memory, where a flag takes a file.

They are written under `storage_path`, in a folder named after their content. So the same rows resume a run, from
Python or from its `config.flags`.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from gzero_jax.errors import UserError
from gzero_jax.io.digest import digest
from gzero_jax.io.files import exists, write_rows

ROW_FLAGS = {
    "questions": "question",
    "documents": "text",
    "input": "",
    "responses": "",
    "eval_tasks": "",
    "validation_tasks": "",
}
"""The flags that take rows, each with the field that a plain text stands for, if there is one."""
_LISTS_OF_FILES = {"eval_tasks": "test", "validation_tasks": "validation"}
"""Those that take several files, each with the name that a task gets if it has none."""


def with_files(flags: Mapping[str, Any], storage: Callable[[], Path]) -> dict[str, Any]:
    """The flags, with a file in the place of any rows."""

    def as_file(value: Any, flag: str, name: str) -> Any:
        if value is None or _is_name(value):
            return value
        rows = _as_rows(value, flag)
        if not exists(file := storage() / ".inputs" / digest(rows)[:16] / f"{name}.jsonl"):
            write_rows(file, rows)
        return file

    result = dict(flags)
    for flag in ROW_FLAGS.keys() & flags.keys():
        value, name = flags[flag], _LISTS_OF_FILES.get(flag)
        if name and isinstance(value, Mapping):
            result[flag] = [as_file(rows, flag, _task_name(task, flag)) for task, rows in value.items()]
        elif not (name and isinstance(value, list | tuple) and all(map(_is_name, value))):
            result[flag] = as_file(value, flag, name or flag)
    return result


def _is_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _task_name(name: Any, flag: str) -> str:
    if not str(name).replace("-", "_").isidentifier():
        raise UserError(f"{flag}: a task's name is one word of letters, digits, _ and -; not {name!r}.")
    return str(name)


def _as_rows(value: Any, flag: str) -> list[dict[str, Any]]:
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise UserError(f"{flag} takes a file, a list of rows, a pandas frame or one split of a dataset.")
    if hasattr(value, "iloc"):  # pandas, whose own JSON knows its dates and missing values.
        value = json.loads(value.to_json(orient="records", date_format="iso", double_precision=15))  # type: ignore[attr-defined]
    rows = [_as_row(item, flag, index) for index, item in enumerate(value)]
    if not rows:
        raise UserError(f"{flag} has no rows.")
    return rows


def _as_row(item: Any, flag: str, index: int) -> dict[str, Any]:
    field = ROW_FLAGS[flag]
    if field and isinstance(item, str) and not os.path.isfile(item):  # noqa: PTH113  (it takes any text)
        return {field: item}
    if not isinstance(item, Mapping):
        wanted = "a text or a dictionary, and no file's name" if field else "a dictionary"
        raise UserError(f"{flag}[{index}] must be {wanted}. It is {item!r:.60}.")
    try:
        return json.loads(json.dumps(dict(item), default=lambda array: array.tolist()))
    except (AttributeError, TypeError) as error:
        raise UserError(f"{flag}[{index}] holds a value that JSON cannot ({error}).") from None
