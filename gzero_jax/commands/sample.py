"""`sample`: answers to prompts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.io.digest import digest
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import counted
from gzero_jax.io.rows import Row
from gzero_jax.policy import Policy, Request, RngKey, Role, TokenLimits, sample_all
from gzero_jax.session.inference import load_policy
from gzero_jax.session.inputs import encode_prompt, input_rows, output_file
from gzero_jax.session.limits import answer_limits
from gzero_jax.session.model import ModelSource, open_model
from gzero_jax.text.pairs import PAIR_KEYS, read_prompt_or_pair


def execute(config: Config, hosts: Hosts) -> Result:
    rows = list(input_rows(config.input, PAIR_KEYS))
    output = output_file(config.output, hosts)
    hosts.check_same({"--input": digest(list(map(read_prompt_or_pair, rows)))})
    model = open_model(config)
    answered = answer_rows(model, rows, functools.partial(load_policy, model, hosts))
    output.write_rows(answered)
    tokens = sum(len(row["token_ids"]) for row in answered)
    cut_off = sum(row["finish_reason"] == "length" for row in answered)
    return Result(
        {"output": str(output), "rows": len(rows), "tokens": tokens, "cut_off": cut_off},
        f"Wrote {counted(len(rows), 'answer')} ({counted(tokens, 'token')}, {cut_off} cut off) to {output}",
    )


def answer_rows(model: ModelSource, rows: Sequence[Row], load: Callable[[TokenLimits], Policy]) -> list[dict[str, Any]]:
    """Each row with its answer. `load` is called once the rows are known to be sound."""
    config, chat = model.config, model.chat
    max_tokens = config.answers.solver_max_tokens
    requests = [
        Request(
            Role.SOLVER,
            prompt,
            min(max_tokens, chat.context_length - len(prompt)),
            config.answers.solver_sample_temperature,
            RngKey(config.model.seed, 0, "sample", item),
        )
        for item, prompt in enumerate(encode_prompt(model, row, read_prompt_or_pair(row)) for row in rows)
    ]
    policy = load(answer_limits(config.model, chat.context_length, max_tokens))
    return [
        {
            **row.fields,
            "text": chat.answer_text(sample.token_ids),
            "token_ids": list(sample.token_ids),
            "logprobs": sample.logprobs.tolist(),
            "finish_reason": sample.finish_reason,
            **chat.thinking_mark,
        }
        for row, sample in zip(rows, sample_all(policy, requests), strict=True)
    ]
