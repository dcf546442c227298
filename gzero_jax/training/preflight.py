"""Checks on a run's controls and plugin that need no weights, and so come before those load."""

from collections.abc import Collection, Sequence

from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.method.pool.controls import NEEDS_OTHER_HINTS
from gzero_jax.plugin import TRIAL_ANSWER, Plugin
from gzero_jax.session.data.material import UserRow


def check_controls(config: Config, controls: Collection[str], rows: Sequence[UserRow]) -> None:
    """Refuses a placebo that would not differ from the real thing, or from nothing."""
    hints = {each.hint for each in rows}
    if "mismatched_hint" in controls and len(hints) == 1 and all(hints):
        raise UserError(f"{NEEDS_OTHER_HINTS} All rows of --questions have the same. Choose another control.")
    if "no_hint" in controls and not config.rollouts.solver_sample_temperature:
        raise UserError("The control no_hint needs two answers that differ. Raise --solver_sample_temperature above 0.")
    if config.grpo.reward_over_placebo and config.rollouts.questions and config.grpo.challenger_batch_size < 2:
        raise UserError("--reward_over_placebo needs two of --questions in a step. Raise --challenger_batch_size.")


def try_out(plugin: Plugin, config: Config, rows: Sequence[UserRow]) -> None:
    """Calls the functions once, on the user's own row if there is one."""
    question, hint = "Why is the sky blue?", "Think of scattering."
    if config.rollouts.questions:
        question, hint = rows[0].text, rows[0].hint or hint
    if plugin.reward:
        plugin.reward([(question, hint, TRIAL_ANSWER, 0.1)])
    if plugin.keep:
        plugin.keep(question, hint, TRIAL_ANSWER, "I do not know.")
