"""The defaults for teaching a guide or documents. Those in `Config` are the paper's, whose model writes the hints."""

import contextlib
import math
from typing import Any

from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.io.files import as_path, size_of

_TRAINS_OR_PRICES = ("learn", "run", "sweep", "plan", "cost")
_FOR_GIVEN_HINTS = {
    "run_phase1": False,
    "num_questions": 0,
    "challenger_max_tokens": 48,
    # The filter's lengths and its δ window were chosen for preference pairs of long answers.
    "pct_high": 100.0,
    "chosen_min_chars": 1,
    "chosen_rejected_ratio_max": 10000.0,
    "dpo_max_steps": 0,
    # A step has a few short answers, so a longer pack would be mostly padding.
    "micro_batch_tokens": 256,
    "watch_prompts": 8,
    "eval_tasks": (),
    "eval_max_tokens": 512,
}
_FOR_DOCUMENTS = {
    # A fact takes one sentence, which has to be right. It takes larger steps to learn than a manner does.
    "solver_max_tokens": 48,
    "solver_sample_temperature": 0.3,
    "distill_lr": 3e-3,
    # The later MLPs take in facts as well as the whole model does, and leave alone how it reads its prompt.
    "lora_targets": ("gate_proj", "up_proj", "down_proj"),
    "lora_layer_share": 0.5,
}
# A guide may say how an answer ends.
_FOR_A_GUIDE = {"solver_max_tokens": 256}
# Hardly any text has fewer, so a guide's size bounds its tokens before there is a tokenizer.
_BYTES_PER_TOKEN = 2


def with_defaults_for(command: str, config: Config) -> Config:
    """The config with the defaults that its command and its hints call for. A flag that was given stays as it is."""
    if command not in (*_TRAINS_OR_PRICES, "eval"):
        return config
    rollouts = config.rollouts
    if command == "learn":
        if not (rollouts.documents or rollouts.hint_file):
            raise UserError(
                "`learn` needs something to learn: name a folder in --documents, or a guide in --hint_file."
            )
        config = _with_defaults(config, objective="distill", documents_as_hints=bool(rollouts.documents))
    if rollouts.hint_file:
        config = _with_defaults(
            config, max_prompt_tokens=Config().model.max_prompt_tokens + _room_for(rollouts.hint_file)
        )
    if command == "eval" or not config.rollouts.gives_hints:
        return config
    return _with_defaults(config, **_FOR_GIVEN_HINTS, **(_FOR_A_GUIDE if rollouts.hint_file else _FOR_DOCUMENTS))


def needs_delta(config: Config) -> bool:
    """Whether anything may read a pool's unhinted answers and δ. Distilling a guide or documents does not."""
    distills_given_hints = config.rounds.objective == "distill" and config.rollouts.gives_hints
    return not distills_given_hints or config.pool.full_pool or config.filter.needs_delta


def _with_defaults(config: Config, **defaults: Any) -> Config:
    return config.with_flags(**{name: value for name, value in defaults.items() if name not in config.given})


def _room_for(guide: str) -> int:
    """The tokens to allow a guide, in whole thousands. A file that cannot be read is refused where it is needed."""
    with contextlib.suppress(UserError):
        return 1024 * math.floor(size_of(as_path(guide)) / _BYTES_PER_TOKEN / 1024)
    return 0
