"""`sample`: answers to prompts."""

from gzero_jax.commands import Result
from gzero_jax.commands.paths import input_rows, output_path
from gzero_jax.commands.workbench import Workbench
from gzero_jax.config import Config
from gzero_jax.files import write_rows
from gzero_jax.policy import Key, Limits, Request, Role, sample_all
from gzero_jax.runs.summary import counted


def execute(config: Config) -> Result:
    rows, output = list(input_rows(config)), output_path(config)
    messages = [row.text("prompt") for row in rows]
    bench = Workbench(config)
    requests = [
        Request(
            Role.SOLVER,
            prompt,
            min(config.answers.solver_max_tokens, bench.chat.context - len(prompt)),
            config.answers.solver_sample_temperature,
            Key(config.model.seed, 0, "sample", item),
        )
        for item, prompt in enumerate(map(bench.prompt, rows, messages))
    ]
    # From the flags and not from the rows, so that the next file finds its programs compiled.
    longest = min(config.model.max_prompt_tokens + config.answers.solver_max_tokens, bench.chat.context)
    samples = sample_all(bench.policy(Limits(longest, longest)), requests)

    write_rows(
        output,
        (
            {
                **row.fields,
                "text": bench.chat.answer_text(sample.token_ids),
                "token_ids": sample.token_ids,
                "logprobs": sample.logprobs.tolist(),
                "finish_reason": sample.finish_reason,
            }
            for row, sample in zip(rows, samples, strict=True)
        ),
    )
    tokens = sum(len(sample.token_ids) for sample in samples)
    cut_off = sum(sample.finish_reason == "length" for sample in samples)
    return Result(
        {"output": str(output), "rows": len(rows), "tokens": tokens, "cut_off": cut_off},
        f"Wrote {counted(len(rows), 'answer')} ({counted(tokens, 'token')}, {cut_off} cut off) to {output}",
    )
