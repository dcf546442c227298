"""Whether the hints help the base model. If they do not, it has nothing to teach itself."""

from collections.abc import Mapping, Sequence
from typing import Any

from gzero_jax.errors import UserError
from gzero_jax.evals.summary import PROMPTED, SELF_TEST
from gzero_jax.method.context import RoundContext
from gzero_jax.method.self_test import HeldOut
from gzero_jax.monitor.metrics import count_recited
from gzero_jax.runs.describe import FOR_VALID_PROPOSALS

# A small test has a wide interval, so a gain of this many points counts even within it.
_ENOUGH_POINTS = 15
# A model that follows a hint writes something that it would hardly write otherwise. Any text moves it a little.
_SURPRISE = 5.0
_MOST = 0.5


def check_teacher(context: RoundContext, held_out: Sequence[HeldOut], base_summary: Mapping[str, Any]) -> None:
    """Stops the run unless the hints help. The user's own tests decide that, and without any the held-out answers."""
    if not held_out:
        raise UserError(f"The Proposer wrote no question that can be used. {FOR_VALID_PROPOSALS}")
    tests = {task: entry for task, entry in base_summary.items() if task != SELF_TEST and PROMPTED in entry}
    if not (reason := _fails_the_tests(tests) if tests else _fails_by_its_answers(context, held_out)):
        return
    what, or_else = ("guide does", " or a shorter, plainer guide") if context.material.guide else ("passages do", "")
    raise UserError(
        f"The {what} not help this model, so nothing was trained: {reason}. Take a larger model{or_else}. "
        "--check_teacher=false trains all the same."
    )


def _fails_the_tests(tests: Mapping[str, Any]) -> str:
    changes = [
        (change["points"], change["within_noise"], task, metric)
        for task, entry in tests.items()
        for metric, change in entry[PROMPTED].get("change", {}).items()
    ]
    if not changes or any(points >= _ENOUGH_POINTS or (points > 0 and not noise) for points, noise, *_ in changes):
        return ""
    *_, task, metric = max(changes)
    prompted, plain = tests[task][PROMPTED][metric], tests[task][metric]
    return f"on {task} it scores {prompted:.1f} with the hint in its prompt, and {plain:.1f} without"


def _fails_by_its_answers(context: RoundContext, held_out: Sequence[HeldOut]) -> str:
    count = len(held_out)
    usual = sum(each.gains.max() < _SURPRISE for each in held_out)
    if usual > _MOST * count:
        return f"{usual} of its {count} answers with the hint are much as they would be without"
    answers = [context.chat.answer_text(each.teacher.token_ids) for each in held_out]
    if (recited := count_recited(answers, [context.material.guide])) > _MOST * count:
        return f"{recited} of its {count} answers recite the guide"
    return ""
