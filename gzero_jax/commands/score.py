"""`score`: δ for given triples."""

import statistics
from collections.abc import Sequence
from typing import Any

from gzero_jax.commands import Result
from gzero_jax.commands.limits import limits_for
from gzero_jax.commands.paths import input_rows, output_path
from gzero_jax.commands.workbench import Workbench
from gzero_jax.config import Config
from gzero_jax.digest import digest
from gzero_jax.files import write_rows
from gzero_jax.hosts import Hosts
from gzero_jax.method.delta import measure_shifts
from gzero_jax.method.proposals import Proposal
from gzero_jax.policy import Exchange
from gzero_jax.progress import counted
from gzero_jax.rows import Row

KEYS = ("question", "hint", "a_hard")


def execute(config: Config, hosts: Hosts) -> Result:
    rows, output = list(input_rows(config, KEYS)), output_path(config)
    hosts.check_same({"--input": digest([row.text(key) for row in rows for key in KEYS])})
    scored = score(Workbench(config, hosts), rows)
    hosts.write(write_rows, output, scored)
    mean = statistics.fmean(row["delta"] for row in scored)
    return Result(
        {"output": str(output), "rows": len(rows), "delta_mean": mean},
        f"Wrote {counted(len(rows), 'scored row')} (mean delta {mean:.4f}) to {output}",
    )


def score(bench: Workbench, rows: Sequence[Row]) -> list[dict[str, Any]]:
    halves = []
    for row in rows:
        proposal = Proposal(row.text("question"), row.text("hint"))
        hinted = bench.prompt(row, proposal.hinted_question)
        answers = (bench.answer(row, "a_hard", hinted),)
        halves.append((Exchange(bench.prompt(row, proposal.question), answers), Exchange(hinted, answers)))
    shifts = measure_shifts(bench.policy(limits_for([hinted for _, hinted in halves])), halves)
    return [{**row.fields, **vars(shift), "delta": shift.delta} for row, shift in zip(rows, shifts, strict=True)]
