"""Runs one arm on one seed, and gives its row. A row holds no text."""

import functools
import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

import gzero_jax
from gzero_jax.api.calls import config_from
from gzero_jax.io.files import write_rows
from gzero_jax.io.rows import read_rows
from studies.self_play.passages import Split, first_half, for_seed

FLAG_FILES = Path(__file__).with_name("flags")
BASELINE = "untrained"
# The first of these builds the pool, and the others start from a copy of it.
_SHARE_A_POOL = ("lower_half", BASELINE, "upper_half")
ARMS = (*_SHARE_A_POOL, "delta", "delta_over_placebo")
LARGER_MODEL = "larger_model"
"""It runs on seed 0 alone, and is compared only with its own base."""

Data = tuple[Path, Path]
"""The files of all passages and all questions."""


def play(arm: str, seed: int, data: Data) -> dict[str, Any]:
    folder = _train(arm, seed, data)
    run = gzero_jax.Run(folder)
    (summary,), flags = run.rounds(), run.flags()
    trained_on = run.pairs()[: flags["distill_max_steps"] * flags["distill_batch_size"] or None]
    scores = summary["eval"]["test"]
    passage_of = {row["prompt"]: row["source_row"] for row in _split(arm, seed, data).test}
    verdicts = list(read_rows(folder / "round_1/eval/test_verdicts.jsonl"))
    row = {
        "arm": arm,
        "seed": seed,
        "pairs": len(trained_on),
        "steps": summary["solver"]["steps"],
        "from_the_base": scores["change"]["accuracy"],
        "prompted": scores["prompted"]["accuracy"],
        "source_rows": [passage_of[verdict.text("prompt")] for verdict in verdicts],
        "correct": [int(verdict.fields["correct"]) for verdict in verdicts],
    }
    if arm == LARGER_MODEL:
        return row
    return row | {
        "pool_delta": summary["pool"]["delta_mean"],
        "pairs_delta": fmean(pair["delta"] for pair in trained_on),
        "placebo": summary["pool"]["placebo"],
        "from_the_baseline": gzero_jax.compare(folder, _train(BASELINE, seed, data))["test"]["change"]["accuracy"],
    }


def _split(arm: str, seed: int, data: Data) -> Split:
    split = for_seed(seed, *data)
    return first_half(split) if arm == LARGER_MODEL else split


@functools.cache
def _train(arm: str, seed: int, data: Data) -> Path:
    """A finished run is left as it is, and an unfinished one goes on."""
    tag = "self_play/size" if arm == LARGER_MODEL else f"self_play/seed_{seed}"
    home = Path(config_from({}).run.storage_path, tag)
    files = home / "passages.jsonl", home / "test.jsonl"
    split = _split(arm, seed, data)
    write_rows(files[0], split.passages)
    write_rows(files[1], split.test)
    is_a_copy = arm in _SHARE_A_POOL[1:]
    if is_a_copy and not (home / arm).exists():
        shutil.copytree(_train(_SHARE_A_POOL[0], seed, data), home / f"{arm}.partial", dirs_exist_ok=True)
        (home / f"{arm}.partial").rename(home / arm)
    flags: dict[str, Any] = {"documents": files[0], "eval_tasks": files[1], "seed": seed, "redo": is_a_copy}
    return Path(gzero_jax.learn(flagfile=FLAG_FILES / f"{arm}.flags", tag=f"{tag}/{arm}", **flags)["run_folder"])
