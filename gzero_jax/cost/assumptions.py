"""Each stage's work, from the flags and assumed lengths."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import special

from gzero_jax.config import Config
from gzero_jax.cost.waves import spread
from gzero_jax.cost.work import AssumedBatch, StageWork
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
from gzero_jax.runs.stages import DPO, EVAL, GRPO, PAIRS, POOL, WATCH

MOST_ANSWERS = 20_000
"""A stage of more answers is priced as several of this many, which bounds the time that an estimate takes."""

_PROBLEMS_OF_AN_ABSENT_FILE = 500
_VALIDATION_PROMPTS = 32
# An answer that loops has some text of its own first.
_HIT_RATE_OF_A_LOOP = 0.97


def log_normal(count: int, mean: float, log_deviation: float, limit: float) -> np.ndarray:
    """Lengths at evenly spaced quantiles, in ascending order."""
    logs = np.exp(log_deviation * special.ndtri((np.arange(count) + 0.5) / count))
    return (mean * logs / logs.mean()).clip(1, limit).round().astype(int)


@dataclass(frozen=True)
class Assumptions:
    config: Config
    assumed: Mapping[str, float]
    context_length: int
    with_loops: bool = False

    def grpo(self) -> list[StageWork]:
        config = self.config.grpo
        if not config.run_phase1 or self._has_all_hints:
            return []
        count = config.challenger_batch_size * config.challenger_group_size
        proposals, answers, scores = self._rollouts(min(count, MOST_ANSWERS))
        if needs_hinted_answers(config):
            answers = self._answers("sampled", 2 * len(answers.answers), with_hint=False)
        step = [proposals, dataclasses.replace(answers, overlaps=True), scores]
        step += [scores] * config.reward_over_placebo
        step.append(dataclasses.replace(proposals, kind="trained"))
        return [StageWork(GRPO.name, step, config.challenger_steps * max(1, count / MOST_ANSWERS))]

    def pool(self) -> list[StageWork]:
        proposals, *answered = self._rollouts(min(self._proposals, MOST_ANSWERS))
        batches = answered if self._has_all_hints else [proposals, *answered]
        batches.append(self._answers("scored", min(PLACEBO_ROWS, len(answered[0].answers)), with_hint=True))
        return [StageWork(POOL.name, batches, max(1, self._proposals / MOST_ANSWERS))]

    def pairs(self) -> list[StageWork]:
        config, assumed = self.config, self.assumed
        if config.pool.full_pool:
            count, limit = math.ceil(self._proposals * self._valid_share), math.inf
        else:
            count = math.ceil(self._pairs / assumed["passing_share"])
            limit = config.filter.chosen_max_chars / assumed["chars_per_token"]
        batch = self._answers("sampled", min(count, MOST_ANSWERS), with_hint=True, limit=limit)
        batches = [batch, *(work.batches[0] for work in self.control())]
        return [StageWork(PAIRS.name, batches, max(1, count / MOST_ANSWERS))]

    def control(self) -> list[StageWork]:
        """The answers that a control samples in place of the chosen ones."""
        control = self.config.pool.control
        if control not in ("no_hint", "mismatched_hint"):
            return []
        count = math.ceil(self._pairs / self.assumed["passing_share"])
        batch = self._answers("sampled", min(count, MOST_ANSWERS), with_hint=control == "mismatched_hint")
        return [StageWork(PAIRS.name, [batch], max(1, count / MOST_ANSWERS))]

    def dpo(self) -> list[StageWork]:
        size = min(self._pairs, self.config.dpo.dpo_batch_size, MOST_ANSWERS)
        steps = count_steps(self._pairs, self.config.dpo)
        both = self._answers("trained", 2 * size, with_hint=False)
        both = dataclasses.replace(both, prompt_tokens=both.prompt_tokens // 2)
        reference = dataclasses.replace(both, kind="scored")
        parts = [([reference], min(steps, math.ceil(self._pairs / size))), ([both], steps)]
        if (validation := self.config.rounds).keep_if_no_worse:
            held_out = _VALIDATION_PROMPTS + sum(map(_count_own, validation.validation_tasks))
            parts.append(([self._answers("sampled", min(held_out, MOST_ANSWERS), with_hint=False)], 1))
        # The parts repeat differently, so each counts as a share of the stage.
        return [StageWork(DPO.name, batches, times, passes=1 / len(parts)) for batches, times in parts]

    def probes(self) -> list[StageWork]:
        count = 2 * self.config.rounds.watch_prompts
        kinds: tuple[Kind, ...] = "sampled", "scored"
        return [StageWork(WATCH.name, [self._answers(kind, count, with_hint=False) for kind in kinds])] if count else []

    def evaluation(self) -> list[StageWork]:
        """One evaluation of the tasks that will run. They share one queue, one after the other."""
        config = self.config.eval
        tasks = [(name, benchmark_for(name)) for name in dict.fromkeys(config.eval_tasks)]
        lengths, hit_rates = [], []
        for salt, (name, benchmark) in enumerate(tasks):
            if benchmark.needs_judge and not self.config.judge.is_set:
                continue
            sampling = benchmark.sampling(config)
            problems = benchmark.source.size if benchmark.source else _count_own(name)
            count = min(MOST_ANSWERS, max(1, min(problems, config.eval_limit or problems) * sampling.samples))
            share = self.assumed["aime_looping_share" if sampling.temperature else "greedy_looping_share"]
            loops = np.diff(np.floor(np.arange(count + 1) * share * self.with_loops + 0.5)) > 0
            own = self._lengths(count, self.assumed[benchmark.assumed_length], sampling.max_tokens)[spread(count, salt)]
            lengths.append(np.where(loops, min(sampling.max_tokens, self.context_length), own))
            hit_rates.append(np.where(loops, _HIT_RATE_OF_A_LOOP, self.assumed["draft_hit_share"]))
        if not lengths:
            return []
        batch = self._batch("sampled", np.concatenate(lengths), self.assumed["question_tokens"])
        in_order = np.full(len(batch.answers), -1)
        return [StageWork(EVAL.name, [dataclasses.replace(batch, after=in_order, hit_rates=np.concatenate(hit_rates))])]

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

    def _rollouts(self, count: int) -> list[AssumedBatch]:
        assumed = self.assumed
        valid = max(1, round(count * self._valid_share))
        mean = assumed["question_tokens"] + assumed["hint_tokens"]
        request = math.ceil(assumed["request_tokens"])
        lengths = self._lengths(count, mean, self.config.rollouts.challenger_max_tokens)
        proposals = dataclasses.replace(
            self._batch("sampled", lengths, request),
            role=Role.PROPOSER,
            prompts=np.full(count, request),
            prompt_tokens=request,
        )
        return [
            proposals,
            self._answers("sampled", valid, with_hint=False),
            self._answers("scored", valid, with_hint=True),
        ]

    def _answers(self, kind: Kind, count: int, *, with_hint: bool, limit: float = math.inf) -> AssumedBatch:
        lengths = self._lengths(
            count, self.assumed["answer_tokens"], min(limit, self.config.rollouts.solver_max_tokens)
        )
        return self._batch(kind, lengths, self.assumed["question_tokens"] + with_hint * self.assumed["hint_tokens"])

    def _batch(self, kind: Kind, lengths: np.ndarray, prompt: float) -> AssumedBatch:
        prompts = np.full(len(lengths), math.ceil(min(prompt, self.config.model.max_prompt_tokens)))
        hit_rate = self.assumed["draft_hit_share"]
        return AssumedBatch(kind, Role.SOLVER, prompts, lengths, int(prompts.sum()), hit_rates=hit_rate)

    def _lengths(self, count: int, mean: float, limit: float) -> np.ndarray:
        return log_normal(count, mean, self.assumed["log_deviation"], max(1, min(limit, self.context_length)))


def _count_own(file_name: str) -> int:
    """The number of problems in a user's own test."""
    return len(_rows_if_readable(file_name, "prompt")) or _PROBLEMS_OF_AN_ABSENT_FILE


def _rows_if_readable(file_name: str, *keys: str) -> list[Row]:
    """A user's file need not be on the machine that plans, and a pipe can be read only once."""
    with contextlib.suppress(UserError):
        if not is_stream(path := as_path(file_name)):
            return list(read_rows(path, keys))
    return []
