"""`--input` and `--output`."""

from collections.abc import Iterator
from pathlib import Path

from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.files import Row, check_writable, read_rows


def input_rows(config: Config) -> Iterator[Row]:
    if not config.source.input:
        raise UserError("--input is missing: name the JSON Lines file to read.")
    row = None
    for row in read_rows(Path(config.source.input).expanduser()):
        yield row
    if row is None:
        raise UserError(f"{config.source.input} has no rows.")


def output_path(config: Config) -> Path:
    if not config.sink.output:
        raise UserError("--output is missing: name the JSON Lines file to write.")
    path = Path(config.sink.output).expanduser()
    check_writable(path)
    return path
