"""The tokens that each stage should take, from the flags and the lengths that `prices.toml` assumes.

They size a stage that has yet to run: for a run's time left, and for `plan` and `cost`.
"""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.evals.loading import benchmark_for
from gzero_jax.io.files import as_path, is_stream
from gzero_jax.io.rows import Row, read_rows
from gzero_jax.method.objectives.dpo import count_steps, pairs_needed
from gzero_jax.method.placebo import PLACEBO_ROWS
from gzero_jax.method.pool.build import proposals_for
from gzero_jax.method.proposer.reward import needs_hinted_answers
from gzero_jax.policy import Role
from gzero_jax.runs.accounting.usage import Kind
from gzero_jax.runs.stages import EVAL, GRPO, PAIRS, POOL, SOLVER, WATCH

_PROBLEMS_OF_AN_ABSENT_FILE = 500
_VALIDATION_PROMPTS = 32


class ExpectedBatch(NamedTuple):
    """What a ledger's `Batch` should come to. Lengths are in tokens."""

    kind: Kind
    answers: int
    prompt: int
    mean_length: float
    limit: float
    role: Role = Role.SOLVER
    answers_per_prompt: int = 1
    overlaps: bool = False
    """Whether it shares one call of the sampler with the batch before."""
    follows: int = 0
    """If each of its answers waits for one of that batch's to end, how many that batch has."""
    looping_share: float = 0.0
    """The share of the answers that repeat themselves up to their limit, in a model that does so."""


class ExpectedWork(NamedTuple):
    stage: str
    batches: Sequence[ExpectedBatch]
    times: float = 1
    """How often the stage does its batches, one after the other."""


@dataclass(frozen=True)
class ExpectedRound:
    """Each method gives the parts of one stage, or none if the flags leave that stage out."""

    config: Config
    assumed: Mapping[str, float]

    def all_stages(self) -> list[ExpectedWork]:
        return [*self.grpo(), *self.pool(), *self.pairs(), *self.dpo(), *self.probes(), *self.evaluation()]

    def grpo(self) -> list[ExpectedWork]:
        config = self.config.grpo
        if not config.run_phase1 or self._has_all_hints:
            return []
        proposals, answers, scores = self._rollouts(config.challenger_batch_size * config.challenger_group_size)
        count = answers.answers * (1 + needs_hinted_answers(config))
        answers = answers._replace(answers=count, overlaps=True, follows=proposals.answers)
        step = [proposals, answers, *[scores] * (1 + config.reward_over_placebo), proposals._replace(kind="trained")]
        return [ExpectedWork(GRPO.name, step, config.challenger_steps)]

    def pool(self) -> list[ExpectedWork]:
        proposals, answers, scores = self._rollouts(self._proposals)
        batches = [answers, scores, scores._replace(answers=min(PLACEBO_ROWS, scores.answers))]
        return [ExpectedWork(POOL.name, batches if self._has_all_hints else [proposals, *batches])]

    def pairs(self) -> list[ExpectedWork]:
        if self.config.pool.full_pool:
            hinted = self._answers("sampled", self._proposals * self._valid_share, with_hint=True)
        else:
            hinted = self._answers("sampled", self._pairs / self.assumed["passing_share"], with_hint=True)
            too_long = self.config.filter.chosen_max_chars / self.assumed["chars_per_token"]
            hinted = hinted._replace(limit=min(hinted.limit, too_long))
        return [ExpectedWork(PAIRS.name, [hinted, *(work.batches[0] for work in self.control())])]

    def control(self) -> list[ExpectedWork]:
        """The answers that a control samples in place of the chosen ones."""
        control = self.config.pool.control
        batch = self._answers("sampled", self._pairs / self.assumed["passing_share"], control == "mismatched_hint")
        return [ExpectedWork(PAIRS.name, [batch])] if control in ("no_hint", "mismatched_hint") else []

    def dpo(self) -> list[ExpectedWork]:
        size = min(self._pairs, self.config.dpo.dpo_batch_size)
        steps = count_steps(self._pairs, self.config.dpo)
        both = self._answers("trained", 2 * size)._replace(answers_per_prompt=2)
        reference = ExpectedWork(SOLVER.name, [both._replace(kind="scored")], min(steps, math.ceil(self._pairs / size)))
        parts = [reference, ExpectedWork(SOLVER.name, [both], steps)]
        if self.config.rounds.keep_if_no_worse:
            held_out = _VALIDATION_PROMPTS + sum(map(_count_own, self.config.rounds.validation_tasks))
            parts.append(ExpectedWork(SOLVER.name, [self._answers("sampled", held_out)]))
        return parts

    def probes(self) -> list[ExpectedWork]:
        answers = self._answers("sampled", 2 * self.config.rounds.watch_prompts)
        return [ExpectedWork(WATCH.name, [answers, answers._replace(kind="scored")])] if answers.answers else []

    def evaluation(self) -> list[ExpectedWork]:
        """One evaluation of the tasks that will run. They share one queue, one after the other."""
        config = self.config.eval
        batches = []
        for name in dict.fromkeys(config.eval_tasks):
            benchmark = benchmark_for(name)
            if benchmark.needs_judge and not self.config.judge.is_set:
                continue
            sampling = benchmark.sampling(config)
            problems = benchmark.source.size if benchmark.source else _count_own(name)
            batch = self._answers("sampled", min(problems, config.eval_limit or problems) * sampling.samples)
            batch = batch._replace(mean_length=self.assumed[benchmark.assumed_length], limit=sampling.max_tokens)
            looping = self.assumed["aime_looping_share" if sampling.temperature else "greedy_looping_share"]
            batches.append(batch._replace(overlaps=True, looping_share=looping))
        return [ExpectedWork(EVAL.name, batches)] if batches else []

    @functools.cached_property
    def _has_hint(self) -> list[bool]:
        """Whether each row of `--questions` has one."""
        name = self.config.rollouts.questions
        return [row.has("hint") for row in _rows_if_readable(name, "question", "hint")] if name else []

    @property
    def _has_all_hints(self) -> bool:
        return bool(self._has_hint) and all(self._has_hint)

    @property
    def _valid_share(self) -> float:
        return 1.0 if self._has_all_hints else self.assumed["valid_share"]

    @property
    def _proposals(self) -> int:
        config = self.config
        most = min(config.pool.num_questions, len(self._has_hint) or config.pool.num_questions)
        needed = config.pool.stop_pool_early and pairs_needed(config.dpo)
        if not needed:
            return most
        enough = max(proposals_for(needed, config.filter), needed / max(self._pairs_per_proposal, 1e-9))
        return min(most, math.ceil(enough))

    @property
    def _pairs_per_proposal(self) -> float:
        window = (self.config.filter.pct_high - self.config.filter.pct_low) / 100
        return self._valid_share * window * self.assumed["passing_share"]

    @property
    def _pairs(self) -> int:
        return max(1, round(min(self._proposals * self._pairs_per_proposal, pairs_needed(self.config.dpo) or math.inf)))

    def _rollouts(self, count: int) -> tuple[ExpectedBatch, ExpectedBatch, ExpectedBatch]:
        """So many proposals, the unhinted answers to the valid ones, and the hinted half of their δ."""
        request = math.ceil(self.assumed["request_tokens"])
        length = self.assumed["question_tokens"] + self.assumed["hint_tokens"]
        limit = self.config.rollouts.challenger_max_tokens
        proposals = ExpectedBatch("sampled", count, request, length, limit, Role.PROPOSER, answers_per_prompt=count)
        valid = max(1, round(count * self._valid_share))
        return proposals, self._answers("sampled", valid), self._answers("scored", valid, with_hint=True)

    def _answers(self, kind: Kind, count: float, with_hint: bool = False) -> ExpectedBatch:
        prompt = self.assumed["question_tokens"] + with_hint * self.assumed["hint_tokens"]
        prompt = math.ceil(min(prompt, self.config.model.max_prompt_tokens))
        limit = self.config.rollouts.solver_max_tokens
        return ExpectedBatch(kind, math.ceil(count), prompt, self.assumed["answer_tokens"], limit)


def _count_own(file_name: str) -> int:
    """The number of problems in a user's own test."""
    return len(_rows_if_readable(file_name, "prompt")) or _PROBLEMS_OF_AN_ABSENT_FILE


def _rows_if_readable(file_name: str, *keys: str) -> list[Row]:
    """A user's file need not be on the machine that plans, and a pipe can be read only once."""
    with contextlib.suppress(UserError):
        if not is_stream(path := as_path(file_name)):
            return list(read_rows(path, keys))
    return []
