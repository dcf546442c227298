"""The work to be priced: from a ledger, or from flags and assumed lengths."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.files import as_path
from gzero_jax.method.dpo import count_steps, pairs_needed
from gzero_jax.method.remedies import needs_hinted_answers
from gzero_jax.policy import Role
from gzero_jax.rows import read_rows
from gzero_jax.runs.ledger import Entry
from gzero_jax.runs.tally import Batch, Kind

_PROBLEMS = {"aime24": 30, "aime25": 30, "ifeval": 541, "alpaca": 805}
_PROBLEMS_OF_AN_ABSENT_FILE = 500
# A stage of more answers is priced as several of this many, which bounds the memory that an estimate takes.
_MOST_ANSWERS = 100_000


class Work(NamedTuple):
    stage: str
    batches: Sequence[Batch]
    times: float = 1
    """How often the batches are done."""
    passes: float = 1
    """How many rounds' stage, or how many evaluations, that makes."""
    entry: Entry | None = None
    """Its account in the ledger, if it has been done."""


@dataclass(frozen=True)
class Workload:
    works: Sequence[Work]
    rounds: int
    evaluations: int
    is_assumed: bool

    @classmethod
    def recorded(cls, entries: Sequence[Entry]) -> "Workload":
        parts = Counter((entry.round, entry.stage) for entry in entries if entry.stage != "start")
        works = [
            Work(e.stage, e.tally.batches, 1, 1 / parts[e.round, e.stage], e) for e in entries if e.stage != "start"
        ]
        rounds = {number for number, stage in parts if number and stage != "eval"}
        return cls(works, len(rounds), sum(stage == "eval" for _, stage in parts), is_assumed=False)

    @classmethod
    def assumed(cls, config: Config, assumed: Mapping[str, float], context: int) -> "Workload":
        rounds = config.rounds.num_rounds
        evaluations = rounds + 1 if config.eval.eval_tasks else 0
        works = []
        for stage, batches, times, passes, _ in _Assumptions(config, assumed, context).works():
            count = evaluations if stage == "eval" else rounds
            works.append(Work(stage, batches, times * count, passes * count))
        return cls(works, rounds, evaluations, is_assumed=True)

    def as_the_reference_does_it(self) -> "Workload":
        """It scores both halves of δ, answers every row, shares no prompt and no wait, and has no watch."""
        works, rows = [], 0.0
        for stage, batches, times, passes, _ in self.works:
            if stage == "watch":
                continue
            if stage == "pool":
                rows = times * sum(len(batch.answers) for batch in batches if batch.kind == "scored")
            if stage == "pairs":
                count = max(round(rows / times), sum(len(batch.answers) for batch in batches))
                times *= max(1, count / _MOST_ANSWERS)
                batches = [_resized(batch, min(count, _MOST_ANSWERS)) for batch in batches]
            if stage in ("challenger", "pool"):
                batches = [*batches, *_unhinted_halves(batches)]
            apart = [dataclasses.replace(b, prompt_tokens=int(np.sum(b.prompts)), overlaps=False) for b in batches]
            works.append(Work(stage, apart, times, passes))
        return dataclasses.replace(self, works=works)


def _unhinted_halves(batches: Sequence[Batch]) -> Iterator[Batch]:
    """One for each hinted half that was scored. With a remedy on, more answers than that are sampled."""
    sampled, scored = (
        [b for b in batches if (b.kind, b.role) == (kind, Role.SOLVER)] for kind in ("sampled", "scored")
    )
    for answers, hinted in zip(sampled, scored, strict=False):
        yield dataclasses.replace(_resized(answers, len(hinted.answers)), kind="scored")


def _count_own(file_name: str) -> int:
    """The file need not be on the machine that plans."""
    try:
        return sum(1 for _ in read_rows(as_path(file_name), ["prompt"]))
    except UserError:
        return _PROBLEMS_OF_AN_ABSENT_FILE


def _resized(batch: Batch, count: int) -> Batch:
    spread = np.linspace(0, len(batch.answers), count, endpoint=False).astype(int)
    return dataclasses.replace(batch, prompts=np.take(batch.prompts, spread), answers=np.take(batch.answers, spread))


@dataclass(frozen=True)
class _Assumptions:
    config: Config
    assumed: Mapping[str, float]
    context: int

    def works(self) -> Iterator[Work]:
        config, assumed = self.config, self.assumed
        if config.grpo.run_phase1:
            count = config.grpo.challenger_batch_size * config.grpo.challenger_group_size
            proposals, answers, scores = self._play(min(count, _MOST_ANSWERS))
            step = [proposals, dataclasses.replace(answers, overlaps=True), scores]
            if needs_hinted_answers(config.grpo):
                step[1] = dataclasses.replace(
                    _resized(step[1], 2 * len(answers.answers)), prompt_tokens=2 * answers.prompt_tokens
                )
            step.append(dataclasses.replace(proposals, kind="trained"))
            yield Work("challenger", step, config.grpo.challenger_steps * max(1, count / _MOST_ANSWERS))

        count = config.pool.num_questions
        yield Work("pool", self._play(min(count, _MOST_ANSWERS)), max(1, count / _MOST_ANSWERS))

        rows = count * assumed["valid_share"]
        passing = rows * (config.filter.pct_high - config.filter.pct_low) / 100 * assumed["passing_share"]
        pairs = max(1, round(min(passing, pairs_needed(config.dpo) or math.inf)))
        hinted = math.ceil(rows if config.pool.full_pool else pairs / assumed["passing_share"])
        batch = self._answers("sampled", min(hinted, _MOST_ANSWERS), with_hint=True)
        yield Work("pairs", [batch], max(1, hinted / _MOST_ANSWERS))

        size, steps = min(pairs, config.dpo.dpo_batch_size, _MOST_ANSWERS), count_steps(pairs, config.dpo)
        both = self._answers("trained", 2 * size, with_hint=False)
        both = dataclasses.replace(both, prompt_tokens=both.prompt_tokens // 2)
        # The reference pass and the updates repeat differently, so each counts as half of the stage.
        yield Work("solver", [dataclasses.replace(both, kind="scored")], min(steps, math.ceil(pairs / size)), 0.5)
        yield Work("solver", [both], steps, 0.5)

        if probes := config.watch.watch_prompts:
            yield Work("watch", [self._answers(kind, 2 * probes, with_hint=False) for kind in ("sampled", "scored")])
        if config.eval.eval_tasks:
            yield Work("eval", [self._evaluation()])

    def _play(self, count: int) -> list[Batch]:
        assumed, valid = self.assumed, max(1, round(count * self.assumed["valid_share"]))
        mean, request = assumed["question_tokens"] + assumed["hint_tokens"], math.ceil(assumed["request_tokens"])
        lengths = self._lengths(count, mean, self.config.proposals.challenger_max_tokens)
        proposals = Batch("sampled", Role.PROPOSER, np.full(count, request), lengths, request)
        return [
            proposals,
            self._answers("sampled", valid, with_hint=False),
            self._answers("scored", valid, with_hint=True),
        ]

    def _answers(self, kind: Kind, count: int, *, with_hint: bool) -> Batch:
        lengths = self._lengths(count, self.assumed["answer_tokens"], self.config.answers.solver_max_tokens)
        return self._batch(kind, lengths, self.assumed["question_tokens"] + with_hint * self.assumed["hint_tokens"])

    def _evaluation(self) -> Batch:
        """All tasks share one queue."""
        config, lengths = self.config.eval, []
        for task in dict.fromkeys(config.eval_tasks):
            problems, is_aime = _PROBLEMS.get(task) or _count_own(task), task in ("aime24", "aime25")
            count = min(problems, config.eval_limit or problems) * (config.aime_samples if is_aime else 1)
            mean = self.assumed["aime_answer_tokens" if is_aime else "other_eval_answer_tokens"]
            lengths.append(self._lengths(max(1, count), mean, config.eval_max_tokens))
        return self._batch("sampled", np.concatenate(lengths), self.assumed["question_tokens"])

    def _batch(self, kind: Kind, lengths: np.ndarray, prompt: float) -> Batch:
        prompts = np.full(len(lengths), math.ceil(min(prompt, self.config.model.max_prompt_tokens)))
        return Batch(kind, Role.SOLVER, prompts, lengths, int(prompts.sum()))

    def _lengths(self, count: int, mean: float, limit: int) -> np.ndarray:
        """Evenly spaced quantiles of a log-normal."""
        logs = np.exp(self.assumed["log_deviation"] * special.ndtri((np.arange(count) + 0.5) / count))
        return (mean * logs / logs.mean()).clip(1, min(limit, self.context)).round().astype(int)
