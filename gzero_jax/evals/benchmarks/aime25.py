"""AIME 2025, which is asked and graded as AIME 2024 is."""

import dataclasses

from gzero_jax.evals.benchmarks import aime24
from gzero_jax.evals.benchmarks.final_answer import ANSWER_KEYS
from gzero_jax.evals.task import Source

BENCHMARK = dataclasses.replace(
    aime24.BENCHMARK,
    title="AIME 2025",
    source=Source(
        "yentinglin/aime_2025",
        size=30,
        columns=ANSWER_KEYS,
        local_names=("aime25", "aime_2025"),
        file="data/train-00000-of-00001-243207c6c994e1bd.parquet",
    ),
)
