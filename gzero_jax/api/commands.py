"""The commands as functions. Each takes any further flags as keyword arguments."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from gzero_jax.api.calls import PathLike, absolute, call, config_from, flags_for, from_python
from gzero_jax.api.flags import Flags
from gzero_jax.api.results import CostResult, ExportResult, PlanResult, ReportResult, RunResult, SweepResult, TaskResult
from gzero_jax.io.hosts import Hosts

Runs = PathLike | Sequence[PathLike]
Grade = Callable[[str, str], float | Mapping[str, float | None]]


def run(
    *,
    reward: Callable[[str, str, str, float], float] | None = None,
    keep: Callable[[str, str, str, str], bool] | None = None,
    grade: Grade | None = None,
    **flags: Unpack[Flags],
) -> RunResult:
    """Runs or resumes rounds of G-Zero.

    Args:
        reward: Takes a question, its hint, the unhinted answer and δ. Its result is added to the Proposer's reward.
        keep: Takes a question, its hint, and the chosen and rejected answers. It says whether to train on that pair.
        grade: Takes a prompt and a response, and gives a score from 0 to 1, or a dictionary of named ones.
            It grades the tests that have no answers.
        **flags: The flags of `gzero run`, such as `flagfile`, `model_name`, `tag` or `questions`.

    Returns:
        The `run_folder`, which the other functions take, and a summary of each of the `rounds`.
    """
    return call("run", flags, reward=reward, keep=keep, grade=grade)


def learn(
    *,
    keep: Callable[[str, str, str, str], bool] | None = None,
    grade: Grade | None = None,
    **flags: Unpack[Flags],
) -> RunResult:
    """Teaches a model your documents or your guide, or resumes doing so.

    Args:
        keep: As in `run`.
        grade: As in `run`.
        **flags: The flags of `gzero learn`: `model_name`, and `documents` or `hint_file`, among others.

    Returns:
        What `run` does. Each round's `eval` has the self-test, and your own tests.
    """
    return call("learn", flags, keep=keep, grade=grade)


def dpo(**flags: Unpack[Flags]) -> RunResult:
    """Trains a model on the preference pairs in `input`, or resumes doing so.

    Returns:
        What `run` does, with one round.
    """
    return call("dpo", flags)


def sweep(
    *,
    reward: Callable[[str, str, str, float], float] | None = None,
    keep: Callable[[str, str, str, str], bool] | None = None,
    grade: Grade | None = None,
    **flags: Unpack[Flags],
) -> SweepResult:
    """Compares δ windows, pool sizes, seeds and controls on one pool. The functions are as in `run`.

    Returns:
        A row for each setting, with its change from the base, and which is the `winner`.
    """
    return call("sweep", flags, reward=reward, keep=keep, grade=grade)


def plan(**flags: Unpack[Flags]) -> PlanResult:
    """Says whether a run of `model_name` fits an `accelerator`, without having either.

    Returns:
        Whether it `fits`, with `advice` and each program's `peak_gib`; and if so, its `hours` and `dollars`.
    """
    return call("plan", flags)


def cost(run: PathLike | None = None, **flags: Unpack[Flags]) -> CostResult:
    """Prices the run in a folder, or else the one that the flags describe, on TPUs, GPUs and the hosted service.

    Returns:
        The machines as `options`, cheapest first, each with its `hours` and `dollars`.
    """
    return call("cost", flags_for(run, flags))


def evaluate(
    run: PathLike | None = None,
    *,
    round: int | None = None,
    grade: Grade | None = None,
    **flags: Unpack[Flags],
) -> dict[str, TaskResult]:
    """Evaluates a run's Solver against its base model. Responses that the run already has are used again.

    Args:
        run: The run's folder. Without one, name a `tag`, a `model_name` or `responses`.
        round: The round to evaluate, by default the last.
        grade: As in `run`.
        **flags: The flags of `gzero eval`, such as `eval_tasks`.

    Returns:
        For each task, its figures in percent, their `intervals`, and their `change` from the base.
    """
    return call("eval", flags_for(run, {"round": round, **flags}), grade=grade)


def export(
    run: PathLike | None = None,
    *,
    output: PathLike,
    merge: bool = False,
    round: int | None = None,
    **flags: Unpack[Flags],
) -> ExportResult:
    """Writes a run's Solver for other programs.

    Args:
        run: The run's folder. Without one, name a `tag`.
        output: The folder to write.
        merge: Whether to write a whole model, instead of a PEFT adapter.
        round: The round to export, by default the last.
        **flags: The flags of `gzero export`.

    Returns:
        The `output`, the `round`, and whether it was `merged`.
    """
    return call("export", flags_for(run, {"output": output, "merge": merge, "round": round, **flags}))


def report(
    run: PathLike | None = None,
    *,
    compare: Runs = (),
    grade: Grade | None = None,
    output: PathLike | None = None,
    **flags: Unpack[Flags],
) -> ReportResult:
    """Writes one HTML page about a run, which may still be going on.

    Args:
        run: The run's folder. Without one, name a `tag`.
        compare: The folders of other runs to show beside it.
        grade: As in `compare`.
        output: The file to write, by default `report.html` in the run's folder.
        **flags: The flags of `gzero report`.

    Returns:
        The page's path, as `output`.
    """
    return call("report", flags_for(run, {"compare": _listed(compare), "output": output, **flags}), grade=grade)


def compare(
    runs: Runs,
    others: Runs,
    *,
    round: int | None = None,
    grade: Grade | None = None,
    plugin: PathLike | None = None,
) -> dict[str, Any]:
    """Gives the paired difference between two runs, or two groups of seeds, that were evaluated alike.

    Args:
        runs: A run's folder, the folder of a job with `seeds`, or a list of those.
        others: The same, for the side that is subtracted.
        round: The round to compare, by default each run's last.
        grade: As in `run`. Where a function scored a test, it is needed here too, and grades both sides now.
        plugin: A file that defines `grade`, instead.

    Returns:
        For each task, the figures of `runs`, those of the `other` side, and the `change` with its interval.
        `summary` has the flags that differ.
    """
    from gzero_jax.commands.compare import compare_runs  # Its statistics would slow every other call's start.

    with from_python():
        config = config_from({"round": round, "plugin": plugin})
        config = dataclasses.replace(config, functions={"grade": grade} if grade else {})
        return compare_runs(_listed(runs), _listed(others), config, Hosts())


def _listed(runs: Runs) -> list[str]:
    return [absolute(runs)] if isinstance(runs, str | os.PathLike) else list(map(absolute, runs))
