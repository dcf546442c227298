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
from gzero_jax.method.objectives import objective_of
from studies.self_play.passages import Split, first_half, for_seed

FLAG_FILES = Path(__file__).with_name("flags")
BASELINE = "untrained"
# The first of these builds the pool, and the others start from a copy of it.
_SHARE_A_POOL = ("lower_half", BASELINE, "upper_half")
ARMS = (*_SHARE_A_POOL, "delta", "delta_over_placebo")
LARGER_MODEL = "larger_model"

Data = tuple[Path, Path]
"""The files of all passages and all questions."""


def play(arm: str, seed: int, data: Data) -> dict[str, Any]:
    folder = _train(arm, seed, data)
    run, config = gzero_jax.Run(folder), config_from({"flagfile": folder / "config.flags"})
    (summary,), trained_on = run.rounds(), run.pairs()[: objective_of(config).pairs_needed]
    return _row(arm, seed, folder, for_seed(seed, *data)) | {
        "pairs": len(trained_on),
        "pool_delta": summary["pool"]["delta_mean"],
        "pairs_delta": fmean(pair["delta"] for pair in trained_on),
        "question_chars": fmean(len(pair["prompt"]) for pair in trained_on),
        "placebo": summary["pool"]["placebo"],
        "from_the_baseline": gzero_jax.compare(folder, _train(BASELINE, seed, data))["test"]["change"]["accuracy"],
    }


def play_larger_model(seed: int, data: Data) -> dict[str, Any]:
    """It learns half of the seed's passages, for time, and is compared only with its own base."""
    split = first_half(for_seed(seed, *data))
    return _row(LARGER_MODEL, seed, _learn(LARGER_MODEL, "self_play/size", split, seed=seed), split)


def _row(arm: str, seed: int, folder: Path, split: Split) -> dict[str, Any]:
    (summary,) = gzero_jax.Run(folder).rounds()
    scores = summary["eval"]["test"]
    passage_of = {row["prompt"]: row["source_row"] for row in split.test}
    verdicts = list(read_rows(folder / "round_1/eval/test_verdicts.jsonl"))
    return {
        "arm": arm,
        "seed": seed,
        "steps": summary["solver"]["steps"],
        "from_the_base": scores["change"]["accuracy"],
        "prompted": scores["prompted"]["accuracy"],
        "source_rows": [passage_of[verdict.text("prompt")] for verdict in verdicts],
        "correct": [int(verdict.fields["correct"]) for verdict in verdicts],
    }


@functools.cache
def _train(arm: str, seed: int, data: Data) -> Path:
    group = f"self_play/seed_{seed}"
    folder, is_a_copy = _stored(group) / arm, arm in _SHARE_A_POOL[1:]
    if is_a_copy and not folder.exists():
        partial = folder.with_suffix(".partial")
        shutil.copytree(_train(_SHARE_A_POOL[0], seed, data), partial, dirs_exist_ok=True)
        partial.rename(folder)
    return _learn(arm, group, for_seed(seed, *data), seed=seed, redo=is_a_copy)


def _learn(arm: str, group: str, split: Split, **flags: Any) -> Path:
    """A finished run is left as it is, and an unfinished one goes on."""
    documents, test = _stored(group) / "passages.jsonl", _stored(group) / "test.jsonl"
    write_rows(documents, split.passages)
    write_rows(test, split.test)
    flags |= {"flagfile": FLAG_FILES / f"{arm}.flags", "tag": f"{group}/{arm}"}
    return Path(gzero_jax.learn(documents=documents, eval_tasks=test, **flags)["run_folder"])


def _stored(tag: str) -> Path:
    return Path(config_from({}).run.storage_path, tag)
