"""Whether a plugin outdates a stage. It does if it gives another result for anything that it was asked there.

So a mended error, a comment or a new grader redoes nothing, while a change in a module or a data file is noticed.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gzero_jax.io.shared_path import SharedPath
from gzero_jax.method.pool.filter import PairFilter
from gzero_jax.plugin import Plugin, Reward, RewardCall
from gzero_jax.runs.folder import StageFolder
from gzero_jax.runs.stages import GRPO, PAIRS, POOL

_ARGUMENTS = ("question", "hint", "answer", "delta")
_CALLS_REPEATED = 8
_REPEATS = 8


def logging_rewards(reward: Reward, stage: StageFolder) -> Reward:
    """Keeps each result, and gives it again in a later try: the samples that were saved after it depend on it."""

    def logged(calls: Sequence[RewardCall]) -> list[float]:
        known = _read_log(stage)
        if new := [call for call in dict.fromkeys(calls) if call not in known]:
            known |= zip(new, reward(new), strict=True)
            rows = ({**dict(zip(_ARGUMENTS, call, strict=True)), "reward": value} for call, value in known.items())
            _log_of(stage).write_rows(rows)
        return [known[call] for call in calls]

    return logged


def changed_function(stage: StageFolder, plugin: Plugin, was_edited: bool) -> str:
    """The function that now decides otherwise than it did in this stage, if one does."""
    if stage.stage is GRPO and plugin.reward:
        return "reward" if _has_changed(plugin.reward, _read_log(stage), was_edited) else ""
    run, keep = stage.run, plugin.keep
    filters = stage.stage is PAIRS or (stage.stage is POOL and run.config.pool.stop_pool_early)
    if not (filters and (keep or was_edited) and stage.record()):
        return ""
    pool = run.whole_pool(stage.round)
    if keep and not was_edited:
        asked = (each for each in pool if each.kept_by_plugin is not None)
        then = {(each.question, each.hint, each.a_assisted, each.a_hard): bool(each.kept_by_plugin) for each in asked}
        return "keep" if _has_changed(lambda calls: [keep(*call) for call in calls], then, was_edited) else ""
    # An edit may also have added the function, or removed it.
    if keep and any(entry.delta is None for entry in pool):  # There was none, or it would have had both answers.
        return "keep"
    pair_filter = PairFilter(pool, run.filter_config(stage.round))
    dropped_now = [pair_filter.with_verdict(entry, keep).kept_by_plugin is False for entry in pool]
    return "keep" if dropped_now != [entry.kept_by_plugin is False for entry in pool] else ""


def _has_changed(ask: Callable[[list[Any]], Sequence[float]], then: Mapping[Any, float], was_edited: bool) -> bool:
    """A function whose results vary, as a judge's do, differs from itself too. Only an edit shows a change in that."""

    def differing(results: Mapping[Any, float]) -> dict[Any, float]:
        now = zip(results, ask(list(results)), strict=True)
        return {call: new for call, new in now if not math.isclose(new, results[call], rel_tol=1e-6, abs_tol=1e-9)}

    changed = differing(then)
    if was_edited or not changed:
        return bool(changed)
    some = dict(itertools.islice(changed.items(), _CALLS_REPEATED))
    return not any(differing(some) for _ in range(_REPEATS))


def _log_of(stage: StageFolder) -> SharedPath:
    return stage.logs / "plugin_rewards.jsonl"


def _read_log(stage: StageFolder) -> dict[RewardCall, float]:
    return {
        (row.text("question"), row.text("hint"), row.text("answer"), row.number("delta")): row.number("reward")
        for row in _log_of(stage).read_rows()
    }
