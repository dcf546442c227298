"""`filter`: a pool's preference pairs."""

from pathlib import Path

from gzero_jax.commands import Result
from gzero_jax.commands.paths import input_rows, output_path
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.files import write_rows
from gzero_jax.method.filter import select_pairs
from gzero_jax.method.records import PoolRow, as_json
from gzero_jax.runs.summary import describe_selection


def execute(config: Config) -> Result:
    pool, output = list(map(PoolRow.from_row, input_rows(config))), output_path(config)
    if output.is_file() and output.samefile(Path(config.source.input).expanduser()):
        raise UserError(f"--output={output} would replace the pool with its pairs. Name another file.")
    selection = select_pairs(pool, config.filter)
    write_rows(output, map(as_json, selection.pairs))
    outcome = f"Wrote them to {output}" if selection.pairs else f"No pair is left, so {output} is empty."
    counts = selection.counts()
    return Result({"output": str(output), **counts}, f"{describe_selection(counts)}\n{outcome}")
