"""Checks on a run's controls, plugin and validation that need no weights, and so come before those load."""

from collections.abc import Collection, Sequence

from gzero_jax.config import Config, PoolConfig, RolloutConfig, RoundsConfig
from gzero_jax.errors import UserError
from gzero_jax.method.pool.controls import NEEDS_OTHER_HINTS
from gzero_jax.monitor.probes import VALIDATION_PROMPTS
from gzero_jax.plugin import TRIAL_ANSWER, Plugin
from gzero_jax.runs.folder import RunFolder
from gzero_jax.session.data.material import UserRow
from gzero_jax.text.chat import Chat
from gzero_jax.upgrade.records import began_under_its_limit


def check_pool_size(pool: PoolConfig, rollouts: RolloutConfig) -> None:
    if not (pool.num_questions or rollouts.gives_hints):
        raise UserError(
            "--num_questions must be at least 1, unless a --hint_file or --documents_as_hints set the size."
        )


def check_controls(controls: Collection[str], config: Config, rows: Sequence[UserRow]) -> None:
    """Refuses a placebo that would not differ from the real thing, or from nothing."""
    rollouts, grpo, distills = config.rollouts, config.grpo, config.rounds.objective == "distill"
    hints = {each.hint for each in rows}
    if "mismatched_hint" in controls and rollouts.gives_hints and (rollouts.hint_file or len(rows) < 2):
        raise UserError(f"{NEEDS_OTHER_HINTS} A guide, or a single passage, is only one. Take --control=no_hint.")
    if "shuffled_labels" in controls and distills:
        raise UserError("--objective=distill has no labels to shuffle. Take the control mismatched_hint or no_hint.")
    if "mismatched_hint" in controls and len(hints) == 1 and all(hints):
        raise UserError(f"{NEEDS_OTHER_HINTS} All rows of --questions have the same. Choose another control.")
    if "no_hint" in controls and not (distills or rollouts.solver_sample_temperature):
        raise UserError("The control no_hint needs two answers that differ. Raise --solver_sample_temperature above 0.")
    if grpo.reward_over_placebo and rollouts.questions and grpo.challenger_batch_size < 2:
        raise UserError("--reward_over_placebo needs two of --questions in a step. Raise --challenger_batch_size.")


def try_out(plugin: Plugin, questions: Sequence[UserRow]) -> None:
    """Calls the functions once, on the user's own row if there is one."""
    question, hint = "Why is the sky blue?", "Think of scattering."
    if questions:
        question, hint = questions[0].text, questions[0].hint or hint
    if plugin.reward:
        plugin.reward([(question, hint, TRIAL_ANSWER, 0.1)])
    if plugin.keep:
        plugin.keep(question, hint, TRIAL_ANSWER, "I do not know.")


def check_validation_prompts(chat: Chat, config: RoundsConfig, run: RunFolder | None = None) -> None:
    """Refuses a limit under which `--keep_if_no_worse` could not ask all of its prompts."""
    if not config.keep_if_no_worse:
        return
    fitting = sum(map(chat.fits, VALIDATION_PROMPTS))
    began_so = run and run.recorded_inputs() and began_under_its_limit(run.recorded_config(), chat.max_prompt_tokens)
    if fitting < len(VALIDATION_PROMPTS) and not (began_so and (fitting or config.validation_tasks)):
        raise UserError(
            f"--keep_if_no_worse asks {len(VALIDATION_PROMPTS)} fixed prompts, and only {fitting} fit "
            f"--max_prompt_tokens={chat.max_prompt_tokens} and the model's context. Raise that flag."
        )
