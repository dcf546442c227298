"""Closed-book questions on passages: `gzero learn` with its default flags, against its controls.

An answer is right if its first 32 tokens contain the expected one. All arms of a seed train on one pool of questions.
The runs are kept under `distill/`, so the same command goes on where it stopped.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import gzero_jax
from gzero_jax.api.calls import config_from
from gzero_jax.api.results import Change

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ARMS: dict[str, dict[str, Any]] = {
    "learn": {},
    "mismatched_hint": {"control": "mismatched_hint"},
    "no_hint": {"control": "no_hint"},
    "reading": {"reading_share": 1},
    **{
        f"dpo_{rate}": {"objective": "dpo", "dpo_batch_size": 4, "dpo_lr": float(rate)}
        for rate in ("3e-5", "1e-4", "3e-4", "1e-3")
    },
}


def play(arm: str, seed: int, passages: Path, test: Path) -> Path:
    storage = Path(config_from({}).run.storage_path)
    tags = {name: f"distill/{passages.stem}/{name}/seed_{seed}" for name in ARMS}
    if arm != "learn" and not (storage / tags[arm]).exists():
        # `redo` keeps the copy's pool. That of another DPO arm has its unhinted answers too.
        alike = [storage / tag for name, tag in tags.items() if name.startswith("dpo") and arm.startswith("dpo")]
        shutil.copytree(
            next(filter(Path.exists, alike), None) or play("learn", seed, passages, test), storage / tags[arm]
        )
    flags: dict[str, Any] = {"eval_tasks": test, "eval_match": "contains", "eval_max_tokens": 32, "watch_prompts": 0}
    flags |= {"tag": tags[arm], "seed": seed, "redo": arm != "learn", "eval_cache": storage / "distill/base"}
    return Path(gzero_jax.learn(model_name=MODEL, documents=passages, **flags, **ARMS[arm])["run_folder"])


def with_interval(change: Change) -> str:
    return "{points:+.1f} [{interval[0]:+.1f}, {interval[1]:+.1f}]".format_map(change)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distill.squad", description=__doc__)
    parser.add_argument("passages", type=Path, help="rows of {title, text}")
    parser.add_argument("test", type=Path, help="rows of {prompt, answer}")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=["learn", "mismatched_hint", "reading"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    given = parser.parse_args()
    arms, task = dict.fromkeys(["learn", *given.arms]), given.test.stem
    runs = {arm: [play(arm, seed, given.passages, given.test) for seed in given.seeds] for arm in arms}
    for arm, folders in runs.items():
        for seed, folder in zip(given.seeds, folders, strict=True):
            entry = gzero_jax.Run(folder).rounds()[-1]["eval"][task]
            closed, prompted = entry["gap_closed"]["accuracy"]["percent"], entry["prompted"]["accuracy"]
            print(
                f"{arm}, seed {seed}: {entry['accuracy']:.1f}%, {with_interval(entry['change']['accuracy'])} from the "
                f"base; {closed:.0f}% of the gap to {prompted:.1f}%"
            )
        if arm != "learn":
            change = gzero_jax.compare(runs["learn"], folders)[task]["change"]["accuracy"]
            print(f"learn less {arm}, over the seeds: {with_interval(change)}")


if __name__ == "__main__":
    main()
