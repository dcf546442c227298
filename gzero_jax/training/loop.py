"""A run's rounds, with the probes and the evaluation of each Solver.

A Solver stays as it is until the next round's DPO. So its samples wait for the slots that GRPO and the pool leave
idle, and what is left of them is sampled just before that.
"""

import functools
from collections.abc import Callable

from gzero_jax.evals.summary import Evaluation, describe_evaluation
from gzero_jax.monitor.monitor import Monitor
from gzero_jax.runs.stages import EVAL, PAIRS, WATCH
from gzero_jax.runs.summary import describe_round, summarise_rounds
from gzero_jax.training.self_play import SelfPlaySession


class Rounds:
    def __init__(self, session: SelfPlaySession, report: Callable[[str], None]) -> None:
        self._session = session
        self._report = report
        self._folder = folder = session.training.folder
        self._runner = session.training.runner
        self._monitor = Monitor(folder, self._runner, session.training.model.chat, session.training.model.weights)
        self._base: Evaluation | None = None
        self._unmeasured: int | None = None
        """The round whose Solver has yet to be measured. Round 0 is the base model."""

    def play(self) -> str | None:
        """Returns the reason for which the run ended itself, if it did."""
        return self._runner.run_rounds(self._folder.config.rounds.num_rounds, self._play_round)

    def _play_round(self, number: int) -> str:
        if number == 1:
            self._queue_measurement(0)
        # A finished stage has no slots to offer, and the checkpoint that it left need not be read.
        if self._folder.stage(number, PAIRS).record():
            self._measure()
        self._session.play_round(number, self._runner, before_dpo=self._measure)
        summarise_rounds(self._folder)
        self._queue_measurement(number)
        reason = ""
        if self._monitor.may_stop(number):
            self._monitor.observe(number)
            reason = self._monitor.reason_to_stop(number)
        if reason or number == self._folder.config.rounds.num_rounds:
            self._measure()
        return reason

    def _queue_measurement(self, number: int) -> None:
        folder, evaluator = self._folder, self._session.evaluator
        self._unmeasured = number
        # What shares a batch with a sample would vary from try to try, and so would its rounding.
        if not folder.config.rounds.fill_tails or folder.config.run.deterministic:
            self._measure()
            return
        missing = {
            WATCH: self._monitor.missing_requests(number),
            EVAL: evaluator.sampler.missing(folder.evaluation(number), is_base=not number) if evaluator else [],
        }
        stages = {folder.stage(number, stage).unfinished: requests for stage, requests in missing.items() if requests}
        self._runner.policy.set_background(stages)

    def _measure(self) -> None:
        number, self._unmeasured = self._unmeasured, None
        if number is None:
            return
        folder, evaluator = self._folder, self._session.evaluator
        self._monitor.observe(number)
        if number:
            self._report(folder.labelled(describe_round(summarise_rounds(folder)[number - 1])))
        if evaluator:
            solver = functools.partial(self._runner.sampling, number, EVAL)
            evaluation = evaluator.evaluate(
                folder.evaluation(number), solver, self._base if number else None, folder.trained_prompts(number)
            )
            if not number:
                self._base = evaluation
            title = "" if number else "Base model\n"
            self._report(folder.labelled(title + describe_evaluation(evaluation.summary)))
            summarise_rounds(folder)
        self._runner.end_round(number)
        self._runner.policy.discard_background()  # Another run may have put in --eval_cache what was left there.
