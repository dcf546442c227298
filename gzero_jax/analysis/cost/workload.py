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
from gzero_jax.evals.loading import benchmark_for
from gzero_jax.io.files import as_path
from gzero_jax.io.rows import read_rows
from gzero_jax.method.dpo import count_steps, pairs_needed
from gzero_jax.method.penalties import needs_hinted_answers
from gzero_jax.policy import Role
from gzero_jax.runs.ledger import LedgerEntry
from gzero_jax.runs.stages import DPO, EVAL, GRPO, PAIRS, POOL, WATCH
from gzero_jax.runs.usage import Batch, Kind

_PROBLEMS_OF_AN_ABSENT_FILE = 500
# A stage of more answers is priced as several of this many, which bounds the memory that an estimate takes.
_MOST_ANSWERS = 100_000


class StageWork(NamedTuple):
    stage: str
    batches: Sequence[Batch]
    times: float = 1
    """How often the batches are done."""
    passes: float = 1
    """How many runs of the stage that makes."""
    entry: LedgerEntry | None = None
    """Its entry in the ledger, if it has been done."""


@dataclass(frozen=True)
class Workload:
    stages: Sequence[StageWork]
    rounds: int
    evaluations: int
    is_assumed: bool

    @classmethod
    def recorded(cls, entries: Sequence[LedgerEntry]) -> "Workload":
        parts = Counter((entry.round, entry.stage) for entry in entries if entry.stage != "start")
        stages = [
            StageWork(e.stage, e.usage.batches, 1, 1 / parts[e.round, e.stage], e)
            for e in entries
            if e.stage != "start"
        ]
        rounds = {number for number, stage in parts if number and stage != EVAL.name}
        return cls(stages, len(rounds), sum(stage == EVAL.name for _, stage in parts), is_assumed=False)

    @classmethod
    def assumed(cls, config: Config, assumed: Mapping[str, float], context_length: int) -> "Workload":
        rounds = config.rounds.num_rounds
        evaluations = rounds + 1 if config.eval.eval_tasks else 0
        stages = []
        for stage, batches, times, passes, _ in _Assumptions(config, assumed, context_length).stages():
            count = evaluations if stage == EVAL.name else rounds
            stages.append(StageWork(stage, batches, times * count, passes * count))
        return cls(stages, rounds, evaluations, is_assumed=True)

    def as_the_authors_code_does_it(self) -> "Workload":
        """This workload as the authors' code would do it.

        That code scores both halves of δ, answers every pool entry, shares no prompt and no wait, and does not monitor.
        """
        stages = []
        rows = 0.0
        for stage, batches, times, passes, _ in self.stages:
            if stage == WATCH.name:
                continue
            if stage == POOL.name:
                rows = times * sum(len(batch.answers) for batch in batches if batch.kind == "scored")
            if stage == PAIRS.name:
                count = max(round(rows / times), sum(len(batch.answers) for batch in batches))
                times *= max(1, count / _MOST_ANSWERS)
                batches = [_resized(batch, min(count, _MOST_ANSWERS)) for batch in batches]
            if stage in (GRPO.name, POOL.name):
                batches = [*batches, *_unhinted_halves(batches)]
            apart = [dataclasses.replace(b, prompt_tokens=int(np.sum(b.prompts)), overlaps=False) for b in batches]
            stages.append(StageWork(stage, apart, times, passes))
        return dataclasses.replace(self, stages=stages)


def _unhinted_halves(batches: Sequence[Batch]) -> Iterator[Batch]:
    """The unhinted half of δ for each hinted half that was scored. With some penalties, more answers are sampled."""
    sampled, scored = (
        [b for b in batches if (b.kind, b.role) == (kind, Role.SOLVER)] for kind in ("sampled", "scored")
    )
    for answers, hinted in zip(sampled, scored, strict=False):
        yield dataclasses.replace(_resized(answers, len(hinted.answers)), kind="scored")


def _count_own(file_name: str) -> int:
    """The number of problems in a user's own test. Its file need not be on the machine that plans."""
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
    context_length: int

    def stages(self) -> Iterator[StageWork]:
        config, assumed = self.config, self.assumed
        if config.grpo.run_phase1:
            count = config.grpo.challenger_batch_size * config.grpo.challenger_group_size
            proposals, answers, scores = self._rollouts(min(count, _MOST_ANSWERS))
            step = [proposals, dataclasses.replace(answers, overlaps=True), scores]
            if needs_hinted_answers(config.grpo):
                step[1] = dataclasses.replace(
                    _resized(step[1], 2 * len(answers.answers)), prompt_tokens=2 * answers.prompt_tokens
                )
            step.append(dataclasses.replace(proposals, kind="trained"))
            yield StageWork(GRPO.name, step, config.grpo.challenger_steps * max(1, count / _MOST_ANSWERS))

        count = config.pool.num_questions
        yield StageWork(POOL.name, self._rollouts(min(count, _MOST_ANSWERS)), max(1, count / _MOST_ANSWERS))

        rows = count * assumed["valid_share"]
        passing = rows * (config.filter.pct_high - config.filter.pct_low) / 100 * assumed["passing_share"]
        pairs = max(1, round(min(passing, pairs_needed(config.dpo) or math.inf)))
        hinted = math.ceil(rows if config.pool.full_pool else pairs / assumed["passing_share"])
        batch = self._answers("sampled", min(hinted, _MOST_ANSWERS), with_hint=True)
        yield StageWork(PAIRS.name, [batch], max(1, hinted / _MOST_ANSWERS))

        size = min(pairs, config.dpo.dpo_batch_size, _MOST_ANSWERS)
        steps = count_steps(pairs, config.dpo)
        both = self._answers("trained", 2 * size, with_hint=False)
        both = dataclasses.replace(both, prompt_tokens=both.prompt_tokens // 2)
        # The reference pass and the updates repeat differently, so each counts as half of the stage.
        yield StageWork(DPO.name, [dataclasses.replace(both, kind="scored")], min(steps, math.ceil(pairs / size)), 0.5)
        yield StageWork(DPO.name, [both], steps, 0.5)

        if probes := config.watch.watch_prompts:
            yield StageWork(
                WATCH.name, [self._answers(kind, 2 * probes, with_hint=False) for kind in ("sampled", "scored")]
            )
        if config.eval.eval_tasks:
            yield StageWork(EVAL.name, [self._evaluation()])

    def _rollouts(self, count: int) -> list[Batch]:
        assumed = self.assumed
        valid = max(1, round(count * self.assumed["valid_share"]))
        mean = assumed["question_tokens"] + assumed["hint_tokens"]
        request = math.ceil(assumed["request_tokens"])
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
        """One evaluation, in which all tasks share one queue."""
        config = self.config.eval
        lengths = []
        for name in dict.fromkeys(config.eval_tasks):
            benchmark = benchmark_for(name)
            problems = benchmark.source.size if benchmark.source else _count_own(name)
            count = min(problems, config.eval_limit or problems) * benchmark.sampling(config).samples
            lengths.append(self._lengths(max(1, count), self.assumed[benchmark.assumed_length], config.eval_max_tokens))
        return self._batch("sampled", np.concatenate(lengths), self.assumed["question_tokens"])

    def _batch(self, kind: Kind, lengths: np.ndarray, prompt: float) -> Batch:
        prompts = np.full(len(lengths), math.ceil(min(prompt, self.config.model.max_prompt_tokens)))
        return Batch(kind, Role.SOLVER, prompts, lengths, int(prompts.sum()))

    def _lengths(self, count: int, mean: float, limit: int) -> np.ndarray:
        """Evenly spaced quantiles of a log-normal."""
        logs = np.exp(self.assumed["log_deviation"] * special.ndtri((np.arange(count) + 0.5) / count))
        return (mean * logs / logs.mean()).clip(1, min(limit, self.context_length)).round().astype(int)
