"""Do documents and a plugin's reward steer the real model's Proposer? Each is measured against a run without it.

    python -m benchmarks.own_work documents|reward

The runs are kept under `own_work/`, and resume.
"""

import re
import sys
from collections.abc import Sequence
from typing import Any

from scipy import stats

import gzero_jax

SMALL: dict[str, Any] = {
    "flagfile": "configs/quickstart.flags",
    "system_prompt": "",
    "num_rounds": 1,
    "num_questions": 100,
    "solver_max_tokens": 16,
    "chosen_min_chars": 0,
    "dpo_max_steps": 1,
    "watch_prompts": 0,
}
ABOUT_BEES = re.compile(r"(?i)\b(bees?\b|bee(keep|hive|swax)|hive|honey|queen|varroa|foulbrood|propolis|pollen)")
KEYWORD = re.compile(r"(?i)\bexplain")


def pool_of(tag: str, **flags: Any) -> list[dict[str, Any]]:
    return gzero_jax.Run(gzero_jax.run(**SMALL, tag=f"own_work/{tag}", **flags)["run_folder"]).pool()


def report(name: str, pattern: re.Pattern[str], texts: Sequence[str]) -> None:
    hits = sum(bool(pattern.search(text)) for text in texts)
    low, high = stats.binomtest(hits, len(texts)).proportion_ci()
    print(
        f"{name}: {hits} of {len(texts)} valid proposals, {hits / len(texts):.0%} [{low:.0%}, {high:.0%}]", flush=True
    )


def documents() -> None:
    for name, file in (("grounded", "examples/beekeeping/documents.jsonl"), ("ungrounded", None)):
        report(name, ABOUT_BEES, [row["question"] for row in pool_of(name, documents=file, run_phase1=False)])


def reward() -> None:
    def for_the_keyword(question: str, hint: str, answer: str, delta: float) -> float:
        return 3.0 * bool(KEYWORD.search(question))

    grpo = {"challenger_steps": 20, "challenger_batch_size": 2, "challenger_group_size": 8, "challenger_lr": 3e-4}
    for name, function in (("rewarded", for_the_keyword), ("unrewarded", None)):
        report(name, KEYWORD, [row["question"] for row in pool_of(name, reward=function, **grpo)])


if __name__ == "__main__":
    if sys.argv[1:] not in (["documents"], ["reward"]):
        sys.exit(__doc__)
    {"documents": documents, "reward": reward}[sys.argv[1]]()
