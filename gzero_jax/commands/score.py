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
from gzero_jax.session.data.rows import check_answer_ids, check_answer_text, encode_prompt, input_rows, output_file
from gzero_jax.session.inference import load_policy
from gzero_jax.session.limits import limits_for
from gzero_jax.session.model import ModelSource, open_model_or_run
from gzero_jax.text.conversations import PROMPT_KEYS, read_prompt
from gzero_jax.text.turns import Turn, Turns


def execute(config: Config, hosts: Hosts) -> Result:
    rows = list(input_rows(config.io, ("question", "hint", "a_hard", *PROMPT_KEYS)))
    output = output_file(config.io, hosts)
    hosts.check_same({"--input": digest(list(map(read_triple, rows)))})
    model = open_model_or_run(config, hosts)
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
        turns, hint, text = read_triple(row)
        with_hint = Turn("user", Proposal(turns[-1].content, hint).hinted_question)
        hinted = encode_prompt(model.chat, row, (*turns[:-1], with_hint))
        check_answer_text(model.chat, row, "a_hard", text)
        answers = (model.chat.answer_ids(text, row.token_ids("a_hard_ids") if row.has("a_hard_ids") else None),)
        check_answer_ids(model.chat, row, "a_hard", hinted, answers[0])
        unhinted = encode_prompt(model.chat, row, turns)
        halves.append((SequenceGroup(unhinted, answers), SequenceGroup(hinted, answers)))
    scores = score_deltas(load(limits_for([hinted for _, hinted in halves])), halves)
    return [{**row.fields, **vars(score), "delta": score.delta} for row, score in zip(rows, scores, strict=True)]


def read_triple(row: Row) -> tuple[Turns, str, str]:
    return read_prompt(row, "question"), row.text("hint"), row.text("a_hard")
