"""`sample`: answers to prompts."""

from collections.abc import Sequence
from typing import Any

from gzero_jax.commands import Result
from gzero_jax.commands.limits import answer_limits
from gzero_jax.commands.paths import input_rows, output_path
from gzero_jax.commands.workbench import Workbench
from gzero_jax.config import Config
from gzero_jax.digest import digest
from gzero_jax.files import write_rows
from gzero_jax.hosts import Hosts
from gzero_jax.policy import Key, Request, Role, sample_all
from gzero_jax.progress import counted
from gzero_jax.rows import Row


def execute(config: Config, hosts: Hosts) -> Result:
    rows, output = list(input_rows(config, ["prompt"])), output_path(config)
    hosts.check_same({"--input": digest([row.text("prompt") for row in rows])})
    answered = answer(Workbench(config, hosts), rows, config)
    hosts.write(write_rows, output, answered)
    tokens = sum(len(row["token_ids"]) for row in answered)
    cut_off = sum(row["finish_reason"] == "length" for row in answered)
    return Result(
        {"output": str(output), "rows": len(rows), "tokens": tokens, "cut_off": cut_off},
        f"Wrote {counted(len(rows), 'answer')} ({counted(tokens, 'token')}, {cut_off} cut off) to {output}",
    )


def answer(bench: Workbench, rows: Sequence[Row], config: Config) -> list[dict[str, Any]]:
    requests = [
        Request(
            Role.SOLVER,
            prompt,
            min(config.answers.solver_max_tokens, bench.chat.context - len(prompt)),
            config.answers.solver_sample_temperature,
            Key(config.model.seed, 0, "sample", item),
        )
        for item, prompt in enumerate(bench.prompt(row, row.text("prompt")) for row in rows)
    ]
    policy = bench.policy(answer_limits(config, bench.chat.context, config.answers.solver_max_tokens))
    return [
        {
            **row.fields,
            "text": bench.chat.answer_text(sample.token_ids),
            "token_ids": list(sample.token_ids),
            "logprobs": sample.logprobs.tolist(),
            "finish_reason": sample.finish_reason,
        }
        for row, sample in zip(rows, sample_all(policy, requests), strict=True)
    ]
