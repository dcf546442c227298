"""A run's self-test: kept in its folder, and entered among its evaluations."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from gzero_jax.evals.intervals import Bootstrap
from gzero_jax.evals.kept import PROBLEMS, add_to_summary
from gzero_jax.evals.summary import HINT_TOKENS, PROMPTED, SELF_TEST, Evaluation, Graded, summarise
from gzero_jax.io.digest import digest
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.method.proposals import Proposal
from gzero_jax.method.self_test import Attempt, HeldOut, attempt, hold_out, sources_to_hold_out
from gzero_jax.policy import Sample, logprobs_as_text, logprobs_from_text
from gzero_jax.runs.stages import HELD_OUT
from gzero_jax.training.job import TrainingRun


class SelfTest:
    """Making one chooses the held-out questions, unless the run has them. The Solver must still be the base model."""

    def __init__(self, run: TrainingRun) -> None:
        self._folder, self._runner = run.folder, run.runner
        self._context = context = run.context(0)
        sources = sources_to_hold_out(context)
        asked = [(each.prompt, each.question, each.hint) for each in sources]
        limits = context.rollouts.challenger_max_tokens, context.rollouts.solver_max_tokens
        self._key = digest((run.setup.model.weights, context.seed, asked, limits, context.chat.prompt("")))[:32]
        if (rows := self._kept(0)) is None:
            with self._runner.measuring(0, HELD_OUT, lambda _: hold_out(context, sources)) as held_out:
                rows = self._keep(0, map(_as_json, held_out))
        self.held_out = list(map(_from_json, rows))

    def is_missing(self, number: int) -> bool:
        return self._kept(number) is None

    def evaluate(self, number: int) -> Evaluation:
        """The Solver as this round left it, between the base model and the base model with the hints."""
        held_out, folder = self.held_out, self._folder.evaluation(0)
        prompted = self._grade(folder / PROMPTED, [Attempt(each.teacher, each.teacher.logprobs) for each in held_out])
        prompted = prompted._replace(counts={**prompted.counts, HINT_TOKENS: self._hint_tokens()})
        base = self._grade(folder, [each.base for each in held_out])
        evaluation = summarise({SELF_TEST: base}, prompted={SELF_TEST: prompted})
        if number:
            folder = self._folder.evaluation(number)
            evaluation = summarise({SELF_TEST: self._grade(folder, self._attempts(number))}, evaluation)
        add_to_summary(folder, evaluation, {SELF_TEST: {PROBLEMS: self._key}})
        return evaluation

    def _attempts(self, number: int) -> list[Attempt]:
        if (rows := self._kept(number)) is None:
            proposals, teachers = [each.proposal for each in self.held_out], [each.teacher for each in self.held_out]
            with self._runner.measuring(
                number, HELD_OUT, lambda _: attempt(self._context, proposals, teachers)
            ) as made:
                rows = self._keep(number, map(_attempt_as_json, made))
        return list(map(_attempt_from_json, rows))

    def _grade(self, folder: SharedPath, attempts: Sequence[Attempt]) -> Graded:
        """Scores the attempts, and writes them as a task's responses and verdicts are written."""
        sums = [each.agreement(made.logprobs) for each, made in zip(self.held_out, attempts, strict=True)]
        responses, verdicts = [], []
        for each, made, (won, out_of) in zip(self.held_out, attempts, sums, strict=True):
            asked, text = {"prompt": each.proposal.question}, self._context.chat.answer_text(made.answer.token_ids)
            responses.append(asked | {"response": text, "finish_reason": made.answer.finish_reason})
            verdicts.append({**asked, "score": won / out_of if out_of else None, "tokens": out_of})
        (folder / f"{SELF_TEST}_responses.jsonl").write_rows(responses)
        (folder / f"{SELF_TEST}_verdicts.jsonl").write_rows(verdicts)
        can_score = any(out_of for _, out_of in sums)
        scores = {"agreement": Bootstrap(SELF_TEST, len(sums)).mean(*zip(*sums, strict=True))} if can_score else {}
        counts = {"problems": len(sums), "responses": len(sums), "missing": 0, "unknown": 0, "left_out": 0}
        return Graded(scores, counts | {"cut_off": None})  # Its score does not depend on how an answer ends.

    def _hint_tokens(self) -> int:
        context, proposals = self._context, [each.proposal for each in self.held_out]
        added = [len(context.hinted_prompt(each)) - len(context.chat.prompt(each.question)) for each in proposals]
        return round(statistics.fmean(added or [0]))

    def _kept(self, number: int) -> list[Any] | None:
        record = self._folder.self_test_record(number)
        return record["rows"] if record and record["key"] == self._key else None

    def _keep(self, number: int, rows: Iterable[Any]) -> list[Any]:
        rows = list(rows)
        self._folder.self_test_file(number).write_json({"key": self._key, "rows": rows})
        return rows


def _as_json(held_out: HeldOut) -> dict[str, Any]:
    return {**vars(held_out.proposal), "teacher": held_out.teacher.as_json(), **_attempt_as_json(held_out.base)}


def _from_json(row: dict[str, Any]) -> HeldOut:
    return HeldOut(Proposal(row["question"], row["hint"]), Sample.from_json(row["teacher"]), _attempt_from_json(row))


def _attempt_as_json(made: Attempt) -> dict[str, Any]:
    return {"answer": made.answer.as_json(), "logprobs": logprobs_as_text(made.logprobs)}


def _attempt_from_json(row: dict[str, Any]) -> Attempt:
    return Attempt(Sample.from_json(row["answer"]), logprobs_from_text(row["logprobs"]))
