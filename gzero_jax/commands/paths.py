"""`--input` and `--output`."""

from collections.abc import Collection, Iterator
from pathlib import Path

from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.files import as_path, check_writable
from gzero_jax.rows import Row, read_rows


def input_path(config: Config) -> Path:
    if not config.source.input:
        raise UserError("--input is missing: name the file of rows to read.")
    return as_path(config.source.input)


def input_rows(config: Config, keys: Collection[str], copy: Path | None = None) -> Iterator[Row]:
    """From `copy` if one was made, with errors that still name the user's file."""
    row, path = None, input_path(config)
    for row in read_rows(copy or path, keys, name=path):
        yield row
    if row is None:
        raise UserError(f"{config.source.input} has no rows.")


def output_path(config: Config) -> Path:
    if not config.sink.output:
        raise UserError("--output is missing: name the JSON Lines file to write.")
    path = as_path(config.sink.output)
    check_writable(path)
    return path
