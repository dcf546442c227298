"""`sample`: answers to prompts."""

from collections.abc import Sequence
from typing import Any

from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.io.digest import digest
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import counted
from gzero_jax.io.rows import Row
from gzero_jax.policy import Request, RngKey, Role, Sample, TokenLimits, Tokens, sample_all
from gzero_jax.session.data.rows import encode_prompt, input_rows, output_file
from gzero_jax.session.inference import load_policy
from gzero_jax.session.model import ModelSource, open_model_or_run
from gzero_jax.text.pairs import PAIR_KEYS, read_prompt_or_pair


def execute(config: Config, hosts: Hosts) -> Result:
    rows = list(input_rows(config.io, PAIR_KEYS))
    output = output_file(config.io, hosts)
    hosts.check_same({"--input": digest(list(map(read_prompt_or_pair, rows)))})
    model = open_model_or_run(config, hosts)
    requests = requests_for(model, rows)
    policy = load_policy(model, hosts, sampling_limits(model, len(requests)))
    answered = answer_rows(model, rows, sample_all(policy, requests))
    output.write_rows(answered)
    tokens = sum(len(row["token_ids"]) for row in answered)
    cut_off = sum(row["finish_reason"] == "length" for row in answered)
    counts = {"rows": len(rows), "tokens": tokens, "cut_off": cut_off, "decode_steps": policy.counters().decode_steps}
    return Result(
        {"output": str(output), **counts},
        f"Wrote {counted(len(rows), 'answer')} ({counted(tokens, 'token')}, {cut_off} cut off) to {output}",
    )


def sampling_limits(model: ModelSource, sequences: int) -> TokenLimits:
    return model.answer_limits(model.config.rollouts.solver_max_tokens, sequences)


def requests_for(model: ModelSource, rows: Sequence[Row], role: Role = Role.SOLVER) -> list[Request]:
    """A request for each row. It refuses a bad row, so it comes before the weights are loaded."""
    prompts = (encode_prompt(model.chat, row, read_prompt_or_pair(row)) for row in rows)
    return [request_for(model, role, prompt, item) for item, prompt in enumerate(prompts)]


def request_for(model: ModelSource, role: Role, prompt: Tokens, item: int) -> Request:
    rollouts, key = model.config.rollouts, RngKey(model.config.model.seed, 0, "sample", item)
    max_tokens = min(rollouts.solver_max_tokens, model.chat.context_length - len(prompt))
    return Request(role, prompt, max_tokens, rollouts.solver_sample_temperature, key)


def answer_rows(model: ModelSource, rows: Sequence[Row], samples: Sequence[Sample]) -> list[dict[str, Any]]:
    """Each row with its answer."""
    chat = model.chat
    return [
        {
            **row.fields,
            "text": chat.answer_text(sample.token_ids),
            "token_ids": list(sample.token_ids),
            "logprobs": sample.logprobs.tolist(),
            "finish_reason": sample.finish_reason,
            **chat.thinking_mark,
        }
        for row, sample in zip(rows, samples, strict=True)
    ]
