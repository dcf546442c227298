"""How much of a run's update do other programs compute? Exports it with its own flags, and follows each card.

    python -m benchmarks.exports RUN_FOLDER [LLAMA_CPP_SOURCE_TREE]

The update is the change in the log-probabilities of the Solver's greedy answers, by gzero-jax in float32. A program's
update is its trained model's less its own base's, since programs differ a little on the base too. The error is the
norm of the two updates' difference, over the norm of ours. `llama-server` has to be on the path.
"""

import contextlib
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import gzero_jax
from benchmarks.speed.on_llama_cpp import post, serving
from gzero_jax.config import Config
from gzero_jax.io.hosts import Hosts
from gzero_jax.policy import Role, SequenceGroup, TokenLimits
from gzero_jax.session.card import CACHE_IN_FLOAT32
from gzero_jax.session.inference import BASE_ROLE, load_policy
from gzero_jax.session.model import open_model_or_run

QUESTIONS = [
    "How do I brew coffee?",
    "Why is the sea salty?",
    "Write a poem about moss.",
    "Explain what a list is in Python.",
]
ANSWER_TOKENS = 12
CACHES = {"the card's cache": CACHE_IN_FLOAT32.split(), "its default cache": []}


def blocks_under(heading: str, export: Path, base: Path) -> list[str]:
    """The blocks of code in a section of the card."""
    section = (export / "README.md").read_text().partition(f"### {heading}")[2].partition("\n##")[0]
    section = section.replace(f"path/to/{base.name}", str(base))
    return [textwrap.dedent(block) for block in re.findall(r"(?m)^    .*\n(?:\n?    .*\n)*", section)]


def by_torch(model: Any, groups: Sequence[SequenceGroup]) -> np.ndarray:
    scores = []
    for group in groups:
        prompt, (answer,) = group.prompt, group.answers
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].detach().float()
        scores.append(logits.log_softmax(-1)[range(len(answer)), answer].numpy())
    return np.concatenate(scores)


def by_llama_cpp(command: list[str], groups: Sequence[SequenceGroup], its_prompts: bool = False) -> np.ndarray:
    """With `its_prompts`, it also checks that the server makes our prompts of the questions."""
    scores = []
    with serving([*command, "--ctx-size", "512", "--log-disable"]) as address:
        for question, group in zip(QUESTIONS, groups, strict=True):
            prompt, (answer,) = group.prompt, group.answers
            text = post(address, "apply-template", {"messages": [{"role": "user", "content": question}]})["prompt"]
            tokens = post(address, "tokenize", {"content": text, "add_special": True})["tokens"]
            assert tokens == list(prompt) or not its_prompts, text
            for length, token in enumerate(answer):
                reply = post(address, "completion", {"prompt": prompt + answer[:length], "n_predict": 1, "n_probs": 20})
                likeliest = reply["completion_probabilities"][0]["top_logprobs"]
                scores.append(next(each["logprob"] for each in likeliest if each["id"] == token))
    return np.array(scores)


def main(run: Path, llama_cpp: Path | None) -> None:
    source = open_model_or_run(Config().with_flags(model_name=str(run), backend="numpy"), Hosts())
    base = source.pretrained.folder.resolve()
    rows = gzero_jax.load(run, backend="numpy").sample(QUESTIONS, max_tokens=ANSWER_TOKENS, temperature=0)
    groups = [SequenceGroup(source.chat.prompt(row["prompt"]), (tuple(row["token_ids"]),)) for row in rows]
    policy = load_policy(source, Hosts(), TokenLimits())
    trained, before = (
        np.concatenate([each for (each,) in policy.score(role, groups)]) for role in (Role.SOLVER, BASE_ROLE)
    )
    del policy
    update = trained - before
    print(f"The update's root mean square is {np.sqrt(np.mean(update**2)):.2g}, on {len(update)} tokens.")

    def report(name: str, theirs: np.ndarray, their_base: np.ndarray) -> None:
        error, apart = (
            np.linalg.norm(each) / np.linalg.norm(update) for each in (theirs - their_base - update, theirs - trained)
        )
        print(f"{error:8.2%}  {name} (its trained model is {apart:.2%} from ours)", flush=True)

    def convert(script: str, *arguments: object) -> None:
        command = [sys.executable, str(Path(llama_cpp or "", Path(script).name)), *map(str, arguments)]
        subprocess.run(command, check=True, capture_output=True)

    in_torch = by_torch(transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32"), groups)
    in_llama_cpp = {}
    with tempfile.TemporaryDirectory() as folder:
        if llama_cpp:
            convert("convert_hf_to_gguf.py", base, "--outtype=f32", f"--outfile={folder}/base.gguf")
            for name, options in CACHES.items():
                in_llama_cpp[name] = by_llama_cpp(["llama-server", "--model", f"{folder}/base.gguf", *options], groups)

    for kind, merge in (("adapter", False), ("merged", True)):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            exported = gzero_jax.export(run, output=folder, merge=merge, flagfile=run / "config.flags")
            if merge:
                print(f"{exported['rounding_error']:8.2%}  merged, in the weights")
            names: dict[str, Any] = {"print": lambda _: None}
            for step, code in zip(
                ("", ", merged there"), blocks_under("transformers", Path(folder), base), strict=False
            ):
                exec(code.replace("max_new_tokens=256", "max_new_tokens=1"), names)
                report(f"{kind}, transformers{step}", by_torch(names["model"], groups), in_torch)
            names.clear()
            for block in blocks_under("llama.cpp", Path(folder), base) if llama_cpp else ():
                *conversions, server = map(shlex.split, block.splitlines())
                Path("base").symlink_to(base)  # It stands for the card's download.
                for line in (line for line in conversions if line[0] == "python"):
                    convert(*line[1:])
                for name, options in CACHES.items():
                    command = [*server[: server.index("--cache-type-k")], *options]
                    report(
                        f"{kind}, llama.cpp with {name}",
                        by_llama_cpp(command, groups, its_prompts=True),
                        in_llama_cpp[name],
                    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve() if sys.argv[2:] else None)
