"""The commands. Each is a module with `execute(config) -> Result`, imported only when it is run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Result:
    """What a command prints: `data` with `--json`, else `text`."""

    data: Mapping[str, Any]
    text: str


@dataclass(frozen=True)
class Command:
    summary: str
    groups: tuple[str, ...]
    """The config groups that it reads, which its `--help` lists."""


_MODEL = ("model", "engine", "printing")
_METHOD = ("rounds", "lora", "proposals", "answers", "grpo", "pool", "filter", "dpo", "eval", "hosted")

COMMANDS = {
    "run": Command(
        "Run rounds of G-Zero: GRPO, pool, filter, DPO. This is the default.", ("storage", *_METHOD, *_MODEL)
    ),
    "sample": Command("Answer rows of {prompt}.", ("source", "sink", "answers", *_MODEL)),
    "score": Command("Measure delta for rows of {question, hint, a_hard}.", ("source", "sink", *_MODEL)),
    "filter": Command(
        "Turn a raw pool into preference pairs. Loads no model.", ("source", "sink", "filter", "printing")
    ),
    "dpo": Command(
        "Train the Solver on rows of {prompt, chosen, rejected}.", ("source", "storage", "lora", "dpo", *_MODEL)
    ),
}
