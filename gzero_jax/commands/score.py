"""`score`: δ for given triples."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.io.digest import digest
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import counted
from gzero_jax.io.rows import Row
from gzero_jax.method.delta import score_deltas
from gzero_jax.method.proposals import Proposal
from gzero_jax.policy import Policy, SequenceGroup, TokenLimits
from gzero_jax.session.inference import load_policy
from gzero_jax.session.inputs import encode_answer, encode_prompt, input_rows, output_file
from gzero_jax.session.limits import limits_for
from gzero_jax.session.model import ModelSource, open_model

_KEYS = ("question", "hint", "a_hard")


def execute(config: Config, hosts: Hosts) -> Result:
    rows = list(input_rows(config.input, _KEYS))
    output = output_file(config.output, hosts)
    hosts.check_same({"--input": digest([row.text(key) for row in rows for key in _KEYS])})
    model = open_model(config)
    scored = score_rows(model, rows, functools.partial(load_policy, model, hosts))
    output.write_rows(scored)
    mean = statistics.fmean(row["delta"] for row in scored)
    return Result(
        {"output": str(output), "rows": len(rows), "delta_mean": mean},
        f"Wrote {counted(len(rows), 'scored row')} (mean delta {mean:.4f}) to {output}",
    )


def score_rows(model: ModelSource, rows: Sequence[Row], load: Callable[[TokenLimits], Policy]) -> list[dict[str, Any]]:
    """Each row with its δ. `load` is called once the rows are known to be sound."""
    halves = []
    for row in rows:
        proposal = Proposal(row.text("question"), row.text("hint"))
        hinted = encode_prompt(model, row, proposal.hinted_question)
        answers = (encode_answer(model.chat, row, "a_hard", hinted),)
        unhinted = encode_prompt(model, row, proposal.question)
        halves.append((SequenceGroup(unhinted, answers), SequenceGroup(hinted, answers)))
    scores = score_deltas(load(limits_for([hinted for _, hinted in halves])), halves)
    return [{**row.fields, **vars(score), "delta": score.delta} for row, score in zip(rows, scores, strict=True)]
