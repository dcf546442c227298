"""The commands. Each is a module with `execute(config, hosts) -> Result`, imported only when it is run."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gzero_jax.config import ANSWER_FLAGS, HINT_FLAGS, ROUND_FLAGS, Config
from gzero_jax.config.learning import with_defaults_for
from gzero_jax.dependencies import explaining_import_errors
from gzero_jax.errors import explaining_memory_errors
from gzero_jax.evals.judges.keys import refuse_key_in
from gzero_jax.flags.unread import note_unread_by
from gzero_jax.session.processes import start_alone, start_processes


@dataclass(frozen=True)
class Result:
    """What a command prints: `data` with `--json`, else `text`."""

    data: Mapping[str, Any]
    text: str
    status: int = 0


@dataclass(frozen=True)
class Command:
    summary: str
    flags: tuple[str, ...]
    """The flags that it reads, by name or by group. Its `--helpfull` lists them."""

    @property
    def uses_devices(self) -> bool:
        return "hosts" in self.flags


_FOLDER = ("storage_path", "tag")
_PRICES = ("prices", "price_per_hour")
_ON_DEVICES = ("model", "engine", "lora_rank", "deterministic", *_FOLDER, "hosts", "json")
_TRAINING = (*_FOLDER, "redo", "deterministic", "save_seconds", "max_hours", "max_cost", *_PRICES)
_SELF_PLAY = (*_TRAINING, *ROUND_FLAGS, "plugin", "eval", "judge")
_A_JUDGE = ("judge_url", "judge_model")
_WORKLOAD = (
    "model",
    "engine",
    "rounds",
    *ROUND_FLAGS,
    "eval",
    *_A_JUDGE,
    "sweep",
    "deterministic",
    "json",
)
_TOKEN_LIMITS = ("challenger_max_tokens", "solver_max_tokens", "eval_tasks", "validation_tasks", "eval_max_tokens")

_A_RUN = ("rounds", *_SELF_PLAY, "wandb_project", "hosted", *_ON_DEVICES)

COMMANDS = {
    "learn": Command("Teach a model your --documents, or the guide in a --hint_file.", ("documents", "model", *_A_RUN)),
    "run": Command("Run rounds of G-Zero: GRPO, pool, filter, DPO, evaluation. This is the default.", _A_RUN),
    "sample": Command("Answer rows of {prompt}.", ("input", "output", *ANSWER_FLAGS, "round", *_ON_DEVICES)),
    "score": Command("Measure delta for rows of {question, hint, a_hard}.", ("input", "output", "round", *_ON_DEVICES)),
    "chat": Command(
        "Talk to a model, or to a run's trained Solver.",
        ("show_base", *ANSWER_FLAGS, "round", "model", "engine", "lora_rank", *_FOLDER, "json"),
    ),
    "status": Command("Say where a run stands, its time left, and its cost so far.", (*_FOLDER, "json")),
    "filter": Command(
        "Turn a raw pool into preference pairs. Loads no model.", ("input", "output", "filter", "plugin", "json")
    ),
    "dpo": Command(
        "Train the Solver on rows of {prompt, chosen, rejected}.",
        ("input", *_TRAINING, "lora", "dpo", "wandb_project", *_ON_DEVICES),
    ),
    "eval": Command(
        "Evaluate a model, a run or given responses, with intervals.",
        (
            "eval",
            "judge",
            "plugin",
            "questions",
            "hint_file",
            "responses",
            "round",
            "output",
            "save_seconds",
            *_ON_DEVICES,
        ),
    ),
    "export": Command(
        "Write a run's Solver as a PEFT adapter, or as a whole model.",
        (*_FOLDER, "round", "merge", "merge_dtype", "output", "model_name", "backend", "json"),
    ),
    "check": Command(
        "Check parity with NumPy and measure speed on the devices at hand.",
        (*_ON_DEVICES, *_TOKEN_LIMITS, "objective", "lora_layer_share", *HINT_FLAGS),
    ),
    "plan": Command(
        "Compile a run for a TPU slice without having it, and say whether it fits, how long it takes and its price.",
        ("accelerator", "estimate", *_PRICES, *_WORKLOAD),
    ),
    "cost": Command(
        "Price a run, or flags, on TPUs, GPUs and the hosted service.",
        (*_FOLDER, "from_flags", "pilot", *_PRICES, "accelerator", *_WORKLOAD),
    ),
    "report": Command("Show a run, or several, on one HTML page.", (*_FOLDER, "compare", "plugin", "output", "json")),
    "compare": Command(
        "Give the paired difference between two runs, or two groups of seeds.",
        (*_FOLDER, "compare", "plugin", "round", "json"),
    ),
    "sweep": Command(
        "Compare delta windows, pool sizes, seeds and controls.", ("sweep", "num_rounds", *_SELF_PLAY, *_ON_DEVICES)
    ),
    "calibrate": Command(
        "Check delta against the quality that a judge, or people, see.",
        ("calibration", "judge", *_FOLDER, "round", "input", "output", *ANSWER_FLAGS, "save_seconds", *_ON_DEVICES),
    ),
}


def dispatch(name: str, config: Config) -> Result:
    """Runs a command, on one host or on many."""
    refuse_key_in(config.judge.judge_url)
    config = with_defaults_for(name, config)
    note_unread_by(name, config, {other: config.flags(*command.flags) for other, command in COMMANDS.items()})
    uses_devices = COMMANDS[name].uses_devices
    processes = start_processes(name, config) if uses_devices else start_alone(name, config.hosts, config.engine)
    with explaining_import_errors(), processes as hosts, explaining_memory_errors():
        return importlib.import_module(f"{__name__}.{name}").execute(config, hosts)
