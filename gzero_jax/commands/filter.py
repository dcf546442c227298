"""`filter`: a pool's preference pairs. It reads the pool twice instead of holding it."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gzero_jax.commands import Result
from gzero_jax.commands.paths import input_path, input_rows, output_path
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.files import in_bucket, is_stream, reading_bytes, write_rows
from gzero_jax.hosts import Hosts
from gzero_jax.method.filter import Sieve, with_length_floor
from gzero_jax.method.records import PoolRow, as_json
from gzero_jax.runs.summary import describe_families, describe_selection


def execute(config: Config, _: Hosts) -> Result:
    source, output = input_path(config), output_path(config)
    with _rereadable(source) as readable:

        def pool() -> Iterator[PoolRow]:
            return map(PoolRow.from_row, input_rows(config, PoolRow.keys(), readable))

        sieve = Sieve(pool(), with_length_floor(config.filter, (row.a_hard for row in pool())))
        if _same_file(source, output):
            raise UserError(f"--output={output} would replace the pool with its pairs. Name another file.")
        write_rows(output, map(as_json, sieve.sift(pool())))
    counts = sieve.counts()
    outcome = f"Wrote them to {output}" if counts["pairs"] else f"No pair is left, so {output} is empty."
    text = f"{describe_selection(counts)}\nFamilies: {describe_families(counts['families'])}\n{outcome}"
    return Result({"output": str(output), **counts}, text)


@contextlib.contextmanager
def _rereadable(source: Path) -> Iterator[Path]:
    if not is_stream(source):
        yield source
        return
    with tempfile.NamedTemporaryFile() as copy:
        with reading_bytes(source) as stream:
            shutil.copyfileobj(stream, copy)
            copy.flush()
        yield Path(copy.name)


def _same_file(a: Path, b: Path) -> bool:
    return str(a) == str(b) if in_bucket(a) or in_bucket(b) else b.is_file() and b.samefile(a)
