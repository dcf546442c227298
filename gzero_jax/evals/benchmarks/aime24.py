"""AIME 2024: competition problems with whole numbers as answers."""

import dataclasses

from gzero_jax.evals.benchmarks.final_answer import ANSWER_KEYS, BY_FINAL_ANSWER, grade_as_aime
from gzero_jax.evals.task import Sampling, Source

_THINK_AND_BOX = "Work through the problem one step at a time, then give the final answer inside \\boxed{}."

BENCHMARK = dataclasses.replace(
    BY_FINAL_ANSWER,
    title="AIME 2024",
    source=Source(
        "Maxwell-Jia/AIME_2024",
        size=30,
        columns=ANSWER_KEYS,
        local_names=("aime24", "aime_2024"),
        file="aime_2024_problems.parquet",
    ),
    grade=grade_as_aime,
    system_prompt=lambda problem: "" if "\\boxed" in problem.prompt else _THINK_AND_BOX,
    sampling=lambda config: Sampling(config.eval_max_tokens, config.aime_samples, config.aime_temperature),
    assumed_length="aime_answer_tokens",
)
