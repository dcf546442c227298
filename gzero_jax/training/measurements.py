"""The probes, the evaluation and the self-test of each Solver. Round 0 is the base model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gzero_jax.config import RoundsConfig
from gzero_jax.evals.summary import Evaluation, describe_evaluation
from gzero_jax.monitor.monitor import Monitor
from gzero_jax.policy import Request
from gzero_jax.runs.stages import EVAL, PAIRS, SOLVER, WATCH, Stage
from gzero_jax.runs.summary import describe_round, summarise_rounds
from gzero_jax.training.job import TrainingRun
from gzero_jax.training.self_test import SelfTest
from gzero_jax.training.teacher_check import check_teacher


class Measurements:
    def __init__(
        self, run: TrainingRun, config: RoundsConfig, deterministic: bool, report: Callable[[str], None]
    ) -> None:
        self._folder, self._runner, self._evaluator = run.folder, run.runner, run.evaluator
        self._context = run.context(0)
        self._monitor = Monitor(run.folder, run.runner, self._context, config, run.setup.model.weights)
        self._config = config
        # What shares a batch with a sample would vary from try to try, and so would its rounding.
        self._fills_tails = config.fill_tails and not deterministic
        self._report = report
        self._base: Evaluation | None = None
        self._finished: set[int] = set()
        self._self_test = SelfTest(run) if run.setup.material.hints else None

    def check_teacher(self) -> None:
        """Where the hints are the user's, evaluates the base model at once, and stops if they do not help it."""
        if self._self_test:
            summary = self._evaluate(0)
            if self._config.check_teacher and not self._folder.stage(1, SOLVER).record():
                check_teacher(self._context, self._self_test.held_out, summary)

    def begin(self, number: int) -> None:
        """Submits a round's samples to the idle slots. If the next round will have none, it finishes at once."""
        for stage, requests in self._missing(number).items() if self._fills_tails else ():
            self._runner.policy.submit(self._folder.stage(number, stage).unfinished, requests)
        if not self._can_wait(number):
            self.finish(number)

    def finish(self, number: int) -> None:
        """Samples what is left, and reports on the round. The Solver must still be as that round left it."""
        if number in self._finished:
            return
        self._finished.add(number)
        folder = self._folder
        self._monitor.observe(number)
        if number:
            self._report(folder.labelled(describe_round(summarise_rounds(folder)[number - 1])))
        if number or not self._self_test:  # Otherwise `check_teacher` has done it.
            self._evaluate(number)
        self._runner.end_round(number)
        self._runner.policy.discard_background()  # Another run may have put in --eval_cache what was left there.

    def reason_to_stop(self, number: int) -> str:
        return self._monitor.reason_to_stop(number)

    def overdue(self) -> list[int]:
        """The rounds whose measurement lacks samples, and will take them from the round's own checkpoint."""
        numbers = range(1, self._config.num_rounds + 1)
        at_once = (number for number in numbers if self._config.stop_on_warning or not self._can_wait(number))
        return [
            number
            for number in at_once
            if self._missing(number) or (self._self_test and self._self_test.is_missing(number))
        ]

    def _evaluate(self, number: int) -> dict[str, Any]:
        folder, summary = self._folder, {}
        self_test = self._self_test.evaluate(number).summary if self._self_test else {}
        if self._evaluator:
            solver = functools.partial(self._runner.sampling, number, EVAL)
            trained_on = folder.trained_prompts(number)
            evaluation = self._evaluator.evaluate(folder.evaluation(number), solver, self._base, trained_on)
            summary = evaluation.summary
            if not number:
                self._base = evaluation
        if summary := summary | self_test:
            self._report(folder.labelled(("" if number else "Base model\n") + describe_evaluation(summary)))
            summarise_rounds(folder)
        return summary

    def _can_wait(self, number: int) -> bool:
        """Whether the next round will have idle slots to offer."""
        return self._fills_tails and not self._folder.stage(number + 1, PAIRS).record()

    def _missing(self, number: int) -> dict[Stage, Sequence[Request]]:
        missing = {WATCH: self._monitor.missing_requests(number)}
        if self._evaluator:
            missing[EVAL] = self._evaluator.sampler.missing(self._folder.evaluation(number), is_base=not number)
        return {stage: requests for stage, requests in missing.items() if requests}
