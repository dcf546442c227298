"""`score`: δ for given triples."""

import statistics

from gzero_jax.commands import Result
from gzero_jax.commands.paths import input_rows, output_path
from gzero_jax.commands.workbench import Workbench, limits_for
from gzero_jax.config import Config
from gzero_jax.files import write_rows
from gzero_jax.method.delta import Shift
from gzero_jax.method.proposals import Proposal
from gzero_jax.policy import Exchange, Role
from gzero_jax.runs.summary import counted


def execute(config: Config) -> Result:
    rows, output = list(input_rows(config)), output_path(config)
    proposals = [Proposal(row.text("question"), row.text("hint")) for row in rows]
    bench = Workbench(config)
    exchanges = []
    for row, proposal in zip(rows, proposals, strict=True):
        hinted = bench.prompt(row, proposal.hinted_question)
        answers = (bench.answer(row, "a_hard", hinted),)
        exchanges += [Exchange(bench.prompt(row, proposal.question), answers), Exchange(hinted, answers)]

    scores = [logprobs for (logprobs,) in bench.policy(limits_for(exchanges)).score(Role.SOLVER, exchanges)]
    shifts = list(map(Shift.between, scores[::2], scores[1::2]))

    write_rows(output, ({**row.fields, **vars(s), "delta": s.delta} for row, s in zip(rows, shifts, strict=True)))
    mean = statistics.fmean(shift.delta for shift in shifts)
    return Result(
        {"output": str(output), "rows": len(rows), "delta_mean": mean},
        f"Wrote {counted(len(rows), 'scored row')} (mean delta {mean:.4f}) to {output}",
    )
