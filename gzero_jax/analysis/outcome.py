"""The lines that end a command that trains: whether the model got better, by how much, and what to type next."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gzero_jax.analysis.seeds import over_seeds
from gzero_jax.config import Config
from gzero_jax.evals.intervals import BootstrapEstimate
from gzero_jax.evals.kept import Resamples
from gzero_jax.evals.summary import PAPER_FIGURES, SELF_TEST, Figure, as_change, average_label, main_figures, meaning_of
from gzero_jax.runs.collapse import result_of
from gzero_jax.runs.folder import RunFolder

# By whether any figure gained, and whether any lost.
_OUTCOMES = {
    (True, False): "The model got better",
    (False, True): "The model got worse",
    (True, True): "The model got better in some ways and worse in others",
    (False, False): "The model did not change by more than noise",
}
_Figures = Mapping[tuple[str, str], Figure]


class _Moved(NamedTuple):
    label: str
    level: float
    change: Mapping[str, Any]

    def __str__(self) -> str:
        points, (low, high) = self.change["points"], self.change["interval"]
        moved = f"{max(0.0, self.level - points):.1f} to {self.level:.1f}"
        return f"  {self.label}: {moved}, {points:+.1f} points [{low:+.1f}, {high:+.1f}], {meaning_of(self.change)}"


def describe_outcome(config: Config, runs: Sequence[RunFolder]) -> str:
    """`runs` has the command's run, or one for each of its seeds."""
    rounds = [result_of(run).round for run in runs]
    where = f"The run is in {config.run.folder}" if len(runs) == 1 else f"The runs are in {config.run.folder}"
    report = f"gzero report {_flags_for(config, config.run.tag)}"
    if not all(rounds):
        return f"{where}. To see what went wrong:\n  {report}"
    figures = [Resamples.read(run.evaluation(number)).figures for run, number in zip(runs, rounds, strict=True)]
    verdict, first = list(_verdict(figures)), _flags_for(config, runs[0].config.run.tag)
    commands = [
        *([] if verdict else [f"gzero eval {first} --eval_tasks=YOUR_TEST"]),
        report,
        f"gzero chat --model_name={shlex.quote(str(runs[0].path))} --show_base",
        f"gzero export {first} --output=adapter",
    ]
    verdict = verdict or ["No test was run, so nothing says whether the model got better."]
    return "\n".join([*verdict, f"{where}. Next:", *(f"  {command}" for command in commands)])


def _verdict(seeds: Sequence[_Figures]) -> Iterator[str]:
    """The paper's average stands for its benchmarks. The self-test counts only where there is no other."""
    keys = [key for key in main_figures(seeds[0]) if all(key in each and each[key].change for each in seeds)]
    of_the_paper = [key for key in PAPER_FIGURES if key in keys]
    groups = {average_label(len(of_the_paper)): of_the_paper} if len(of_the_paper) > 1 else {}
    left_out = {SELF_TEST, *(task for group in groups.values() for task, _ in group)}
    groups |= {" ".join(key): [key] for key in keys if key[0] not in left_out}
    moved = [_mean(*each, seeds) for each in (groups or {" ".join(key): [key] for key in keys}).items()]
    if moved:
        meanings = {meaning_of(each.change) for each in moved}
        over = f", over {len(seeds)} seeds" if len(seeds) > 1 else ""
        caveat = "" if groups else " That is on its self-test, which shows agreement with its teacher and not truth."
        yield f"{_OUTCOMES['a gain' in meanings, 'a loss' in meanings]}{over}.{caveat}"
        yield from map(str, moved)


def _mean(label: str, keys: Sequence[tuple[str, str]], seeds: Sequence[_Figures]) -> _Moved:
    level = BootstrapEstimate.mean([each[key].level for each in seeds for key in keys])
    changes = [BootstrapEstimate.mean([change for key in keys if (change := each[key].change)]) for each in seeds]
    return _Moved(label, 100 * level.value, as_change(*over_seeds(changes)))


def _flags_for(config: Config, tag: str) -> str:
    storage = f"--storage_path={shlex.quote(config.run.storage_path)} " * ("storage_path" in config.given)
    return f"{storage}--tag={shlex.quote(tag)}"
