"""`--keep_if_no_worse`: the Solver on held-out prompts, against the base model and the last round that was kept."""

import contextlib
import functools
import itertools
import statistics
from collections.abc import Sequence
from typing import NoReturn

from gzero_jax.errors import UserError
from gzero_jax.evals.evaluator import Evaluator
from gzero_jax.evals.summary import Evaluation, main_figures
from gzero_jax.io.digest import digest
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.method.trainer import Metrics
from gzero_jax.monitor.metrics import answer_metrics, fixed_requests, length_ratio
from gzero_jax.monitor.probes import VALIDATION_PROMPTS
from gzero_jax.monitor.warnings import length_drift, repetition_rise
from gzero_jax.policy import Request, Sample, sample_all
from gzero_jax.runs.stages import SOLVER, VALIDATION, Record
from gzero_jax.training.job import TrainingRun

# It is measured from the base, so that small rises cannot add up.
_MORE_REPETITION = 0.03


class Validator:
    def __init__(self, run: TrainingRun) -> None:
        context = run.context(0)
        self._folder, self._runner, self._chat = run.folder, run.runner, context.chat
        self._weights = run.setup.model.weights
        self._evaluator = run.setup.tests.validation
        texts = list(filter(context.chat.fits, VALIDATION_PROMPTS))
        self._requests = fixed_requests(context, texts, "validation", context.rollouts.solver_sample_temperature)
        self._base_file = self._place(0) / "figures.json"

    def measure_base(self) -> None:
        """Comes before round 1 trains the Solver. All that it depends on would redo that training."""
        if self._folder.stage(1, SOLVER).record():
            return
        solver = functools.partial(self._runner.sampling, 0, VALIDATION)
        key = digest((self._weights, [request.digest() for request in self._requests]))[:32]
        if (self._base_file.read_object("Delete it.") or {}).get("key") != key:
            with solver(self._requests) as samples:
                answers = self._texts(samples)
                metrics = answer_metrics(answers) if answers else {}
                self._base_file.write_json({"key": key, **metrics, "lengths": list(map(len, answers))})
        if self._evaluator:
            self._evaluator.evaluate(self._place(0), solver)

    def validate(self, number: int) -> Record:
        """The figures, and the ways in which the Solver got worse. Its training stage saves the samples."""
        answers = self._texts(self._sample(self._requests))
        base = self._base_file.read_object() or self._refuse()
        now, worse = _against_the_base(answers, base) if answers else ({}, [])
        if self._evaluator:
            now["score"], before = self._scores(self._evaluator, number)
            if now["score"] < before:
                worse.append(f"the score on --validation_tasks fell from {before:.2f} to {now['score']:.2f}")
        return {**now, "kept": not worse, "worse": worse}

    def _scores(self, evaluator: Evaluator, number: int) -> tuple[float, float]:
        """This round's and the last kept one's. That one is graded anew, in case the grader has changed."""
        records = {each: self._folder.records(each)[SOLVER.name] for each in range(1, number)}
        last = max((each for each, record in records.items() if record.get("validation", {}).get("kept")), default=0)
        base = evaluator.evaluate(self._place(0), self._refuse)
        before = evaluator.evaluate(self._place(last), self._refuse, base) if last else base
        self._place(number).remove()  # What an earlier try sampled is in the stage's own saved work.
        now = evaluator.evaluate(self._place(number), lambda each: contextlib.nullcontext(self._sample(each)), base)
        return _mean_score(now), _mean_score(before)

    def _sample(self, requests: Sequence[Request]) -> list[Sample]:
        return sample_all(self._runner.policy, requests)

    def _texts(self, samples: Sequence[Sample]) -> list[str]:
        return [self._chat.answer_text(sample.token_ids) for sample in samples]

    def _place(self, number: int) -> SharedPath:
        return self._folder.round(number) / VALIDATION.name

    def _refuse(self, *_: object) -> NoReturn:
        raise UserError(
            f"An earlier round's folder `{VALIDATION.name}` in {self._folder.path} has lost files. "
            "Restore them, or choose another --tag."
        )


def _against_the_base(answers: Sequence[str], base: Record) -> tuple[Metrics, list[str]]:
    """The answers' metrics, and the ways in which they got worse."""
    base_lengths = base.get("lengths") or itertools.repeat(base["answer_chars"])  # A stored run may have only that.
    now = answer_metrics(answers) | {"length_ratio": length_ratio(answers, base_lengths)}
    return now, list(filter(None, [length_drift(now), repetition_rise(now, base, _MORE_REPETITION)]))


def _mean_score(evaluation: Evaluation) -> float:
    if not all(graded.scores for graded in evaluation.tasks.values()):
        raise UserError("None of the judge's verdicts on one of --validation_tasks could be read. Name another judge.")
    return 100 * statistics.fmean(evaluation.figures[key].level.value for key in main_figures(evaluation.figures))
