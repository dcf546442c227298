"""`compare`: paired differences between two runs, or two groups of seeds."""

from collections.abc import Sequence
from typing import Any

from gzero_jax.analysis.compare import ABOUT, Contender, compare, comparison_cells, comparison_remarks, describe_flags
from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import as_table
from gzero_jax.plugin import Plugin
from gzero_jax.runs.opening import runs_named, tags_in


def execute(config: Config, hosts: Hosts) -> Result:
    tags = tags_in(config, hosts)
    comparison = compare_runs(tags, config.io.compare, config, hosts)
    title = f"{', '.join(tags)} against {', '.join(config.io.compare)}"
    lines = [
        title,
        describe_flags(comparison[ABOUT]["flags"]),
        as_table(comparison_cells(comparison)),
        *comparison_remarks(comparison),
    ]
    return Result(comparison, "\n".join(lines))


def compare_runs(names: Sequence[str], others: Sequence[str], config: Config, hosts: Hosts) -> dict[str, Any]:
    """Compares the runs of these tags or folders with the others."""
    if not (names and others):
        raise UserError("A comparison needs two sides. Name a run, or its seeds, in both --tag and --compare.")
    sides = (runs_named(*side, config, hosts) for side in ((names, "--tag"), (others, "--compare")))
    ours, theirs = ([Contender.read(run, config.io.round) for run in side] for side in sides)
    return compare(ours, theirs, Plugin.load(config.rollouts.plugin, config.functions, hosts).grade)
