"""The commands. Each is a module with `execute(config, hosts) -> Result`, imported only when it is run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Result:
    """What a command prints: `data` with `--json`, else `text`."""

    data: Mapping[str, Any]
    text: str
    status: int = 0


@dataclass(frozen=True)
class Command:
    summary: str
    groups: tuple[str, ...]
    """The config groups that it reads, which its `--help` lists."""


_MODEL = ("model", "engine", "hosts", "printing")
_ROUND = ("lora", "proposals", "answers", "grpo", "pool", "filter", "dpo")
_METHOD = (*_ROUND, "eval", "judge")
_WORKLOAD = ("model", "engine", "rounds", *_ROUND, "watch", "eval", "printing")

COMMANDS = {
    "run": Command(
        "Run rounds of G-Zero: GRPO, pool, filter, DPO, evaluation. This is the default.",
        ("storage", "resume", "budget", "prices", "rounds", *_METHOD, "watch", "hosted", *_MODEL),
    ),
    "sample": Command("Answer rows of {prompt}.", ("source", "sink", "answers", *_MODEL)),
    "score": Command("Measure delta for rows of {question, hint, a_hard}.", ("source", "sink", *_MODEL)),
    "filter": Command(
        "Turn a raw pool into preference pairs. Loads no model.", ("source", "sink", "filter", "printing")
    ),
    "dpo": Command(
        "Train the Solver on rows of {prompt, chosen, rejected}.",
        ("source", "storage", "resume", "budget", "prices", "lora", "dpo", *_MODEL),
    ),
    "eval": Command(
        "Evaluate a model, a run or given responses, with intervals.",
        ("eval", "judge", "grading", "storage", "choice", "sink", *_MODEL),
    ),
    "export": Command(
        "Write a run's Solver as a PEFT adapter, or as a whole model.",
        ("storage", "choice", "export", "sink", "printing"),
    ),
    "check": Command("Check parity with NumPy and measure speed on the devices at hand.", ("storage", "lora", *_MODEL)),
    "plan": Command(
        "Compile a run for a TPU slice without having it, and say whether it fits, how long it takes and its price.",
        ("plan", "prices", *_WORKLOAD),
    ),
    "cost": Command(
        "Price a run, or flags, on TPUs, GPUs and the hosted service.",
        ("storage", "cost", "prices", "plan", *_WORKLOAD),
    ),
    "report": Command("Show a run, or several, on one HTML page.", ("storage", "report", "sink", "printing")),
    "sweep": Command(
        "Compare delta windows, pool sizes and seeds on one pool.",
        ("sweep", "storage", "resume", "budget", "prices", *_METHOD, *_MODEL),
    ),
    "calibrate": Command(
        "Check delta against the quality that a judge, or people, see.",
        ("calibration", "judge", "storage", "choice", "source", "sink", *_MODEL),
    ),
}
