"""A folder's `summary.json`, to which each evaluation of the same model adds its tasks."""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gzero_jax.errors import BadFile
from gzero_jax.evals.intervals import BootstrapEstimate
from gzero_jax.evals.summary import PAPER_FIGURES, SELF_TEST, Evaluation, Figure, average_of
from gzero_jax.io.progress import say
from gzero_jax.io.shared_path import SharedPath

# Parts of how a task was tested. Their names are in stored files.
PROBLEMS = "problems"
GRADER = "grader, judge or rubric"
SEEN = "prompts that were among the training questions"


class Resamples(NamedTuple):
    """The resampled values of each figure. They are kept because no interval can be made from other intervals."""

    figures: Mapping[tuple[str, str], Figure]
    tests: Mapping[str, Mapping[str, str]]
    """For each task, digests of how it was tested."""

    @classmethod
    def read(cls, folder: SharedPath) -> "Resamples":
        stored = _unless_damaged(folder / "resamples.json")
        tests = stored.pop("tests", {})
        return cls({(key.rpartition(" ")[0], key.split()[-1]): _from_json(stored[key]) for key in stored}, tests)

    def write(self, folder: SharedPath) -> None:
        figures = {" ".join(key): _as_json(figure) for key, figure in self.figures.items()}
        (folder / "resamples.json").write_json({"tests": self.tests, **figures})


def add_to_summary(folder: SharedPath, evaluation: Evaluation, tests: Mapping[str, Mapping[str, str]]) -> None:
    """Writes an evaluation's entries over those of the same tasks, and takes the average over old and new.

    `tests` has the digests of how each task was tested.
    """
    summary_file = folder / "summary.json"
    earlier = _unless_damaged(summary_file)
    others = {task: entry for task, entry in earlier.items() if task not in (*evaluation.tasks, "average")}
    kept = Resamples.read(folder)
    figures = {key: figure for key, figure in kept.figures.items() if key[0] in others} | dict(evaluation.figures)
    average = average_of(figures)
    averaged_before = earlier.get("average", {}).get("figures", ())
    has_fewer = len(averaged_before) > len(figures.keys() & PAPER_FIGURES)
    if has_fewer and all(name.split()[0] in others for name in averaged_before):
        average = {"average": earlier["average"]}  # It cannot be taken anew without their resampled values.
    Resamples(figures, {task: test for task, test in kept.tests.items() if task in others} | dict(tests)).write(folder)
    entries = average | others | {task: evaluation.summary[task] for task in evaluation.tasks}
    summary_file.write_json(dict(sorted(entries.items(), key=lambda entry: entry[0] == SELF_TEST)))  # The first leads.


def _unless_damaged(file: SharedPath) -> dict[str, Any]:
    try:
        return file.read_object() or {}
    except BadFile as error:
        say(f"Note: {error} It is written anew, from this evaluation's tasks alone.")
        return {}


def _as_json(figure: Figure) -> dict[str, str]:
    parts = {name: np.hstack([each.value, each.lows, each.highs]) for name, each in figure._asdict().items() if each}
    return {name: base64.b64encode(values.astype("<f8").tobytes()).decode() for name, values in parts.items()}


def _from_json(parts: Mapping[str, Any]) -> Figure:
    arrays = {name: np.frombuffer(base64.b64decode(text), "<f8") for name, text in parts.items()}
    return Figure(**{name: BootstrapEstimate(float(each[0]), *np.split(each[1:], 2)) for name, each in arrays.items()})
