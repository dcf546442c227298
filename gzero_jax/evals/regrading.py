"""A folder's kept responses, scored by the plugin's `grade` as it is now."""

from gzero_jax.errors import UserError
from gzero_jax.evals.benchmarks.open_ended import by_grader
from gzero_jax.evals.evaluator import Grader
from gzero_jax.evals.kept import GRADER, Resamples
from gzero_jax.evals.summary import summarise
from gzero_jax.evals.task import Problem, Sampling, Task
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.plugin import Grade
from gzero_jax.text.conversations import read_prompt


def regraded(resamples: Resamples, name: str, folder: SharedPath, grade: Grade) -> Resamples:
    """The resampled figures, with those of one task made anew. Nothing is written."""
    rows, verdicts = (list((folder / f"{name}_{kind}.jsonl").read_rows()) for kind in ("responses", "verdicts"))
    if not rows or len(rows) != len(verdicts):
        raise UserError(f"{folder} lacks responses to {name}. Run `gzero eval` on that run first.")
    problems = [Problem(number, read_prompt(row), row) for number, row in enumerate(rows)]
    seen = frozenset(number for number, verdict in enumerate(verdicts) if verdict.has("seen_in_training"))
    task = Task(name, by_grader(grade, ""), problems, Sampling(0), seen=seen)
    figures = summarise({name: Grader(None, 0).grade(task, [[row] for row in rows], None)}).figures
    return Resamples({**resamples.figures, **figures}, {**resamples.tests, name: {**resamples.tests[name], GRADER: ""}})
