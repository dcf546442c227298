"""`filter`: a pool's preference pairs. It reads the pool twice instead of holding it."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.io.files import exists, in_bucket, is_stream, reading_bytes
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.rows import read_rows
from gzero_jax.method.pool.filter import PairFilter, with_length_floor
from gzero_jax.method.records import PoolEntry, as_json
from gzero_jax.plugin import Plugin
from gzero_jax.runs.describe import describe_families, describe_selection
from gzero_jax.session.data.rows import input_path, input_rows, output_file


def execute(config: Config, hosts: Hosts) -> Result:
    source = input_path(config.io)
    output = output_file(config.io, hosts)
    keep = Plugin.load(config.rollouts.plugin, config.functions, hosts).keep
    with _rereadable(source) as readable:

        def pool() -> Iterator[PoolEntry]:
            return map(PoolEntry.from_row, input_rows(config.io, PoolEntry.keys(), readable))

        first_pool = _first_pool_of_its_run(source)
        base_pool = map(PoolEntry.from_row, read_rows(first_pool)) if first_pool else pool()
        pair_filter = PairFilter(pool(), with_length_floor(config.filter, (entry.a_hard for entry in base_pool)))
        if _same_file(source, output.path):
            raise UserError(f"--output={output} would replace the pool with its pairs. Name another file.")
        judged = (pair_filter.with_verdict(entry, keep) for entry in pool())
        output.write_rows(map(as_json, pair_filter.pairs(judged)))
    counts = pair_filter.counts()
    outcome = f"Wrote them to {output}" if counts["pairs"] else f"No pair is left, so {output} is empty."
    text = f"{describe_selection(counts)}\nFamilies: {describe_families(counts['families'])}\n{outcome}"
    return Result({"output": str(output), **counts}, text)


def _first_pool_of_its_run(source: Path) -> Path | None:
    """A run takes the length floor of every round from round 1, whose answers are the base model's."""
    path = source if in_bucket(source) else source.absolute()
    first = path.parent.parent / "round_1" / path.name
    return first if path.match("round_*/raw_pool.jsonl") and exists(first) else None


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
