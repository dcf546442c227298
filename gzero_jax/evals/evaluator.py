"""One model's evaluation, from responses to a summary, kept in one folder."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from gzero_jax.errors import UserError
from gzero_jax.evals.benchmarks.final_answer import answer_fields
from gzero_jax.evals.benchmarks.open_ended import by_grader
from gzero_jax.evals.judges.cached import CachedJudge
from gzero_jax.evals.judges.judge import Judge
from gzero_jax.evals.kept import GRADER, PROBLEMS, SEEN, Resamples, add_to_summary
from gzero_jax.evals.responses import ResponseSampler, Solver, prompted_name
from gzero_jax.evals.summary import HINT_TOKENS, PROMPTED, Evaluation, Graded, Scores, summarise
from gzero_jax.evals.task import UNFINISHED, WHOLE_TEXT, Grades, Problem, Responses, Sampling, Task
from gzero_jax.io.digest import digest
from gzero_jax.io.rows import Row
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.plugin import Grade
from gzero_jax.text.conversations import read_prompt
from gzero_jax.text.overlap import seen_among
from gzero_jax.text.thinking import is_marked, without_thinking


@dataclass(frozen=True)
class Grader:
    judge: Judge | None
    seed: int

    def grade(self, task: Task, responses: Responses, folder: SharedPath | None, unknown: int = 0) -> Graded:
        """Grades a task and counts its responses. Without a folder, nothing is kept and no judge is asked.

        The problems that were among the training questions are scored apart.
        """
        is_seen = [problem.number in task.seen for problem in task.problems]
        unseen, seen = (
            self.grades(task, responses, folder, [index for index, each in enumerate(is_seen) if each == side])
            for side in (False, True)
        )
        if folder:
            verdicts = iter(unseen.verdicts), ({**each, "seen_in_training": True} for each in seen.verdicts)
            in_order = (next(verdicts[side]) for side, rows in zip(is_seen, responses, strict=True) for _ in rows)
            (folder / f"{task.name}_verdicts.jsonl").write_rows(in_order)
        counted = [rows for rows, side in zip(responses, is_seen, strict=True) if not side]
        rows = list(itertools.chain(*counted))
        knows_ends = all(row.has("finish_reason") for row in rows)
        counts: dict[str, Any] = {
            "problems": len(counted),
            "responses": len(rows),
            "missing": sum(not each for each in counted),
            "unknown": unknown,
            "left_out": len(task.left_out),
            "cut_off": sum(row.text("finish_reason") == "length" for row in rows) if knows_ends else None,
        }
        if unfinished := sum(UNFINISHED in as_graded(row).fields for row in rows):
            counts["unfinished_thinking"] = unfinished
        if any(is_seen):
            counts["seen_in_training"] = sum(is_seen)
        return Graded(unseen.scores, counts | dict(unseen.notes), responses, seen.scores)

    def grades(self, task: Task, responses: Responses, folder: SharedPath | None, indices: Sequence[int]) -> Grades:
        """The grades of the task's problems at these indices."""
        if not any(responses[index] for index in indices):
            return Grades({}, [])
        part = dataclasses.replace(task, problems=[task.problems[index] for index in indices], seed=self.seed)
        judge = CachedJudge(self.judge, folder) if self.judge and folder else None
        return task.benchmark.grade(part, [list(map(as_graded, responses[index])) for index in indices], judge)


@dataclass(frozen=True)
class Evaluator:
    tasks: Sequence[Task]
    sampler: ResponseSampler
    grader: Grader

    def evaluate(
        self, folder: SharedPath, solver: Solver, base: Evaluation | None = None, trained_on: Collection[str] = ()
    ) -> Evaluation:
        """Evaluates the base model, or a later Solver against that `base`. It was `trained_on` these prompts.

        Responses and the judge's replies are reused, but grading is cheap and is done anew.
        """
        responses = self.sampler.responses(folder, solver, is_base=base is None)
        if base and base.folder and any(task.benchmark.calls_a_plugin for task in self.tasks):
            # What the user's function reads may have changed in the hours since it graded the base.
            base = self._grade(base.folder, self.sampler.responses(base.folder, solver, is_base=True), None, ())
        return self._grade(folder, responses, base, trained_on)

    def regrade(self, folder: SharedPath, base: Evaluation, trained_on: Collection[str]) -> None:
        """Grades another Solver as `base` was graded, on the tasks that it has answered and that need no judge."""
        unjudged = {task.name for task in self.tasks if not task.benchmark.needs_judge}
        if responses := {name: each for name, each in self.sampler.current(folder).items() if name in unjudged}:
            self._grade(folder, responses, base, trained_on)

    def halves(self, folder: SharedPath, solver: Solver, base: Evaluation | None = None) -> list[Scores]:
        """The scores on two fixed halves of the problems that count in each task."""
        responses = self.sampler.responses(folder, solver)
        halves = [Scores(), Scores()]
        for task in self._against(base):
            hashes = {i: digest(("half", p.prompt)) for i, p in enumerate(task.problems) if p.number not in task.seen}
            shuffled = sorted(hashes, key=hashes.__getitem__)
            for scores, taken in zip(halves, (shuffled[::2], shuffled[1::2]), strict=True):
                grades = self.grader.grades(task, responses[task.name], folder, taken)
                scores |= {(task.name, name): score for name, score in grades.scores.items()}
        return halves

    def _grade(
        self,
        folder: SharedPath,
        responses: Mapping[str, Responses],
        base: Evaluation | None,
        trained_on: Collection[str],
    ) -> Evaluation:
        tasks = [task for task in self._against(base) if task.name in responses]
        graded = {}
        for task in tasks:
            graded[task.name] = own = self.grader.grade(task, responses[task.name], folder)
            # Which prompts a Proposer hits on differs from model to model, so these stay in the score.
            if proposed := seen_among(
                (each.prompt for each in task.problems if each.number not in task.seen), trained_on
            ):
                graded[task.name] = own._replace(counts={**own.counts, "proposed_in_training": len(proposed)})
        evaluation = summarise(graded, base)
        if not base and (prompted := dict(self._grade_prompted(folder, responses, evaluation))):
            evaluation = summarise(graded, prompted=prompted)
        add_to_summary(folder, evaluation, {task.name: self.test_of(task) for task in tasks})
        return evaluation._replace(folder=folder)

    def _grade_prompted(
        self, folder: SharedPath, responses: Mapping[str, Responses], base: Evaluation
    ) -> Iterator[tuple[str, Graded]]:
        """The base model with the hints in its prompts, graded as a trained Solver is."""
        for task in (task for task in self._against(base) if task.prompted):
            graded = self.grader.grade(task, responses[prompted_name(task)], folder / PROMPTED)
            added = (len(a.token_ids) - len(b.token_ids) for a, b in zip(task.prompted, task.problems, strict=True))
            yield task.name, graded._replace(counts={**graded.counts, HINT_TOKENS: round(fmean(added))})

    def _against(self, base: Evaluation | None) -> Iterator[Task]:
        """The tasks, with the base model's responses where they are graded against those."""
        for task in self.tasks:
            if base and task.benchmark.needs_base:
                both = zip(task.problems, base.tasks[task.name].responses, strict=True)
                texts = {problem.number: as_graded(row).text("response") for problem, (row,) in both}
                task = dataclasses.replace(task, base_responses=texts)
            yield task

    def test_of(self, task: Task) -> dict[str, str]:
        """Digests of all that two models' scores on a task must share, to be compared."""
        benchmark = task.benchmark
        judge = self.grader.judge if benchmark.takes_a_judge else None
        columns = benchmark.source.columns if benchmark.source else None
        parts: dict[str, object] = {
            PROBLEMS: [(each.turns, answer_fields(each.row, columns)) for each in task.problems],
            "token limit, number of samples or temperature": tuple(task.sampling),
            GRADER: (benchmark.graded_by, judge and (judge.name, judge.reading)),
        }
        if seen := [each.number for each in task.problems if each.number in task.seen]:
            parts[SEEN] = seen
        return {name: digest(part)[:16] for name, part in parts.items()}


def regraded(resamples: Resamples, name: str, folder: SharedPath, grade: Grade) -> Resamples:
    """The figures, with a task's kept responses scored by the plugin's `grade` as it is now. Nothing is written."""
    rows, verdicts = (list((folder / f"{name}_{kind}.jsonl").read_rows()) for kind in ("responses", "verdicts"))
    if not rows or len(rows) != len(verdicts):
        raise UserError(f"{folder} lacks responses to {name}. Run `gzero eval` on that run first.")
    problems = [Problem(number, read_prompt(row), row) for number, row in enumerate(rows)]
    seen = frozenset(number for number, verdict in enumerate(verdicts) if verdict.has("seen_in_training"))
    task = Task(name, by_grader(grade, ""), problems, Sampling(0), seen=seen)
    figures = summarise({name: Grader(None, 0).grade(task, [[row] for row in rows], None)}).figures
    others = {key: figure for key, figure in resamples.figures.items() if key[0] != name}
    return Resamples({**others, **figures}, {**resamples.tests, name: {**resamples.tests[name], GRADER: ""}})


def as_graded(row: Row) -> Row:
    """The row as every grader sees it: without the response's thinking."""
    text = row.fields.get("response")
    if not isinstance(text, str):  # It brings its verdict instead, or its grader will ask for the field.
        return row
    answer = without_thinking(text, is_marked(row.fields))
    if answer is None:
        return row.with_fields(response="", **{UNFINISHED: True})
    return row.with_fields(response=answer, **{WHOLE_TEXT: text})
