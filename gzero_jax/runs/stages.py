"""The table of stages: what each reads, trains and writes. `training/loop.py` plays them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gzero_jax.config import ANSWER_FLAGS, ROLLOUT_FLAGS, VALIDATION_FLAGS, Config
from gzero_jax.config.declare import spell
from gzero_jax.policy import Role
from gzero_jax.runs.describe import describe_pool, describe_selection, describe_training

Record = dict[str, Any]
"""What a finished stage says of itself, in its marker and in `rounds_summary.json`."""

# These name files, which may move. Their contents are compared instead.
_USERS_TEXTS = ("questions", "documents", "hint_file")
_PATH_FLAGS = ("model_name", "adapter", "challenger_prompt_file", *_USERS_TEXTS, "validation_tasks")


def _pairs_needed(config: Config) -> tuple[str, ...]:
    objective = config.rounds.objective
    return "objective", f"{objective}_max_steps", f"{objective}_batch_size"


@dataclass(frozen=True, eq=False)
class Stage:
    name: str
    """Its name in the run folder, which is part of the stored format."""
    title: str
    """What people call it."""
    flags: tuple[str, ...] = ()
    """The flags that it reads, by name or by group. The engine's are never listed, so a run can change hardware."""
    more_flags: Callable[[Config], tuple[str, ...]] = lambda _: ()
    """The flags that it reads only at some values of the others."""
    sample_flags: tuple[str, ...] = ()
    """For a stage that does not train, the flags that bear on all of its samples. Until it ends, others may change."""
    contents: tuple[str, ...] = ()
    """The keys of `RunFolder.contents` that it depends on."""
    role: Role | None = None
    """The role that it trains, if any. Such a stage also writes metrics and a checkpoint."""
    outputs: tuple[str, ...] = ()
    """The paths that are removed when it is redone. `{}` stands for the round."""
    followers: tuple["Stage", ...] = ()
    """The stages that only measure its result. They are discarded with it."""
    describe: Callable[[Record], str] = describe_training

    def flag_values(self, config: Config, contents: Mapping[str, str]) -> dict[str, str]:
        values = config.flags(*self.flags, *self.more_flags(config))
        spelled = {name: spell(value) for name, value in values.items() if name not in _PATH_FLAGS}
        return spelled | {name: contents.get(name, "") for name in self.contents}

    def sample_flag_values(self, config: Config) -> dict[str, str]:
        return {name: spell(value) for each in self.sample_flags for name, value in config.flags(each).items()}


WATCH = Stage("watch", "probes", outputs=("watch/stopped.json", "watch/round_{}.json"))
VALIDATION = Stage("validation", "validation")
EVAL = Stage("eval", "evaluation", outputs=("round_{}/eval",))
HELD_OUT = Stage("self_test", "self-test", outputs=("round_{}/self_test.json",))
# Its drawn pairs outlive a deleted marker, because they are the key to sheets that people may still be filling in.
CALIBRATION = Stage("calibration", "calibration", outputs=("calibration/round_{}/summary.json",))

GRPO = Stage(
    "challenger",
    "Proposer",
    flags=("model", "quantize", "lora", *ROLLOUT_FLAGS, "grpo"),
    contents=(*_USERS_TEXTS, "reward"),
    role=Role.PROPOSER,
)
POOL = Stage(
    "pool",
    "pool",
    flags=("model", "quantize", "lora", *ROLLOUT_FLAGS, "num_questions", "stop_pool_early", "run_phase1"),
    more_flags=lambda config: ("filter", *_pairs_needed(config)) if config.pool.stop_pool_early else (),
    sample_flags=(
        "renderer_name",
        "system_prompt",
        "seed",
        "quantize",
        "challenger_max_tokens",
        *ANSWER_FLAGS,
        "run_phase1",
    ),
    contents=_USERS_TEXTS,
    outputs=("calibration/round_{}", "round_{}/raw_pool.jsonl"),
    followers=(CALIBRATION,),
    describe=describe_pool,
)
PAIRS = Stage(
    "pairs",
    "pairs",
    flags=("pool", "filter"),
    more_flags=lambda config: () if config.pool.full_pool else _pairs_needed(config),
    outputs=("round_{}/dpo_data.jsonl",),
    describe=describe_selection,
)
SOLVER = Stage(
    "solver",
    "Solver",
    flags=("model", "quantize", "lora", "objective", *VALIDATION_FLAGS),
    more_flags=lambda config: (config.rounds.objective,),
    contents=("validation_tasks",),
    outputs=("round_{}/validation",),
    role=Role.SOLVER,
    followers=(WATCH, EVAL, HELD_OUT),
    describe=functools.partial(describe_training, untrained="NOT TRAINED: no pair is left"),
)

STAGES = {stage.name: stage for stage in (GRPO, POOL, PAIRS, SOLVER)}
"""A round's stages, in order. Each depends on all before it, so redoing one redoes the rest."""
TITLES = {stage.name: stage.title for stage in (*STAGES.values(), WATCH, EVAL, HELD_OUT)}
