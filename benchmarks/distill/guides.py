"""Guides that a small model can follow, and one that it cannot. The Proposer writes the questions.

    python -m benchmarks.distill.guides [NAME ...]

The test is 32 general prompts that no run trains on, graded by a rule. Answers are cut at 64 tokens, to be quick.
The runs are kept under `distill/`, and resume.
"""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gzero_jax
from benchmarks.distill.squad import MODEL, with_interval
from gzero_jax.api.calls import config_from
from gzero_jax.monitor.probes import VALIDATION_PROMPTS

GUIDES: dict[str, tuple[str, Callable[[str], object] | None]] = {
    "thanks": (
        'You work at a help desk. Begin every reply with "Thanks for asking!" and then answer the question.',
        lambda answer: answer.startswith("Thanks for asking!"),
    ),
    "list": (
        'Always answer with a numbered list of three short points. Start directly with "1." and write no introduction.',
        lambda answer: answer.startswith("1."),
    ),
    "brief": (
        "Be very brief. Answer in one short sentence, and then stop.",
        lambda answer: re.fullmatch(r'[^.!?\n]+[.!?]"?', answer.strip()),
    ),
    # It has no test, so the run has only its own held-out answers to stop by.
    "house": (
        'House style: use British spelling. Never use the words "very", "can" or "you". Write numbers as words. '
        "Do not use commas. Put the name of any thing that the reader needs between square brackets.",
        None,
    ),
}


def teach(name: str) -> str:
    guide, follows = GUIDES[name]
    files = Path(config_from({}).run.storage_path) / "distill/guides"
    files.mkdir(parents=True, exist_ok=True)
    (files / f"{name}.md").write_text(guide)
    (files / "general.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in VALIDATION_PROMPTS))
    flags: dict[str, Any] = {"solver_max_tokens": 64, "watch_prompts": 0, "tag": f"distill/guides/{name}"}
    if follows:
        flags["grade"] = lambda _, answer: float(bool(follows(answer)))
        flags |= {"eval_tasks": files / "general.jsonl", "eval_max_tokens": 64, "eval_cache": files.parent / "base"}
    try:
        result = gzero_jax.learn(model_name=MODEL, hint_file=files / f"{name}.md", **flags)
    except gzero_jax.UserError as error:
        return f"stopped. {error}"
    if not (entry := result["rounds"][-1]["eval"].get("general")):
        return "it trained."
    return (
        f"{entry['score']:.0f}%, {with_interval(entry['change']['score'])} from the base; "
        f"{entry['gap_closed']['score']['percent']:.0f}% of the gap to {entry['prompted']['score']:.0f}%"
    )


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= GUIDES.keys():
        sys.exit(f"{__doc__}\nThe guides are {', '.join(GUIDES)}.")
    for each in sys.argv[1:] or GUIDES:
        print(f"{each}: {teach(each)}", flush=True)
