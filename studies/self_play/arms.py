"""Runs one arm on one seed, and gives its row. A row holds no text."""

import shutil
from pathlib import Path
from typing import Any

import gzero_jax
from gzero_jax.api.calls import config_from
from gzero_jax.io.files import write_rows
from gzero_jax.io.rows import read_rows
from studies.self_play.passages import Split

FLAG_FILES = Path(__file__).with_name("flags")
BASELINE = "untrained"
# The first of these builds the pool, and the others start from a copy of it.
_SHARE_A_POOL = ("lower_half", BASELINE, "upper_half")
ARMS = (*_SHARE_A_POOL, "delta", "delta_over_placebo")


def play(arm: str, seed: int, split: Split) -> dict[str, Any]:
    folder = _train(arm, seed, split)
    run = gzero_jax.Run(folder)
    (summary,) = run.rounds()
    passage_of = {row["prompt"]: row["source_row"] for row in split.test}
    verdicts = list(read_rows(folder / "round_1/eval/test_verdicts.jsonl"))
    scores, against = summary["eval"]["test"], gzero_jax.compare(folder, _train(BASELINE, seed, split))["test"]
    return {
        "arm": arm,
        "seed": seed,
        "pairs": summary["pairs"]["pairs"],
        "steps": summary["solver"]["steps"],
        "delta_mean": summary["pool"]["delta_mean"],
        "from_the_base": scores["change"]["accuracy"],
        "from_the_baseline": against["change"]["accuracy"],
        "source_rows": [passage_of[row.text("prompt")] for row in verdicts],
        "correct": [int(row.fields["correct"]) for row in verdicts],
    }


def _train(arm: str, seed: int, split: Split) -> Path:
    """A finished run is left as it is, and an unfinished one goes on."""
    tag = f"self_play/seed_{seed}"
    home = Path(config_from({}).run.storage_path, tag)
    files = home / "passages.jsonl", home / "test.jsonl"
    for file, rows in zip(files, split, strict=True):
        write_rows(file, rows)
    is_a_copy = arm in _SHARE_A_POOL[1:]
    if is_a_copy and not (home / arm).exists():
        shutil.copytree(_train(_SHARE_A_POOL[0], seed, split), home / f"{arm}.partial", dirs_exist_ok=True)
        (home / f"{arm}.partial").rename(home / arm)
    flags: dict[str, Any] = {"documents": files[0], "eval_tasks": files[1], "seed": seed, "redo": is_a_copy}
    return Path(gzero_jax.learn(flagfile=FLAG_FILES / f"{arm}.flags", tag=f"{tag}/{arm}", **flags)["run_folder"])
