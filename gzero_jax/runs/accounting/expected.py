"""The tokens that each stage should take, from the flags and the lengths that `prices.toml` assumes.

They size a stage that has yet to run: for a run's time left, and for `plan` and `cost`.
"""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from gzero_jax.config import Config, RolloutConfig
from gzero_jax.config.learning import needs_delta
from gzero_jax.errors import UserError
from gzero_jax.evals.loading import benchmark_for
from gzero_jax.io.documents import read_documents
from gzero_jax.io.files import as_path, is_stream, read_text
from gzero_jax.io.rows import Row, read_rows
from gzero_jax.io.rows.prose import Prose
from gzero_jax.method.material import Material
from gzero_jax.method.objectives import objective_of
from gzero_jax.method.objectives.distill import (
    REPLAY_TOKENS,
    REPLAYS_PER_PASSAGE,
    Distill,
    count_replays,
    passages_per_step,
)
from gzero_jax.method.objectives.dpo import count_steps
from gzero_jax.method.placebo import PLACEBO_ROWS
from gzero_jax.method.pool.build import proposals_for
from gzero_jax.method.proposer.reward import needs_hinted_answers
from gzero_jax.method.questions import questions_for_guide, questions_for_sentence
from gzero_jax.method.self_test import QUESTIONS
from gzero_jax.policy import Role
from gzero_jax.runs.accounting.usage import Kind
from gzero_jax.runs.stages import EVAL, GRPO, HELD_OUT, PAIRS, POOL, SOLVER, WATCH
from gzero_jax.text.passages import cut_into_passages, sentences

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
    answers_per_prompt: float = 1
    """By how much sharing cuts the tokens of the prompts."""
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
    material: Material | None = None
    """What the user's files hold, if a run has read them already."""

    def all_stages(self) -> list[ExpectedWork]:
        return [*self.grpo(), *self.pool(), *self.pairs(), *self.solver(), *self.probes(), *self.evaluation()]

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
        placebos = (
            [] if self.config.rollouts.hint_file else [scores._replace(answers=min(PLACEBO_ROWS, scores.answers))]
        )
        batches = [] if self._has_all_hints else [proposals]
        if needs_delta(self.config):
            batches += [answers, scores, *placebos]
        return [ExpectedWork(POOL.name, batches)] if batches else []

    def pairs(self) -> list[ExpectedWork]:
        if self.config.pool.full_pool:
            hinted = self._answers("sampled", self._proposals * self._valid_share, with_hint=True)
        else:
            hinted = self._answers("sampled", self._pairs / self._passing_share, with_hint=True)
            too_long = self.config.filter.chosen_max_chars / self.assumed["chars_per_token"]
            hinted = hinted._replace(limit=min(hinted.limit, too_long))
        return [ExpectedWork(PAIRS.name, [hinted, *(work.batches[0] for work in self.control())])]

    def control(self) -> list[ExpectedWork]:
        """The answers that a control samples in place of the chosen ones."""
        control = self.config.pool.control
        batch = self._answers("sampled", self._pairs / self._passing_share, control == "mismatched_hint")
        return [ExpectedWork(PAIRS.name, [batch])] if control in ("no_hint", "mismatched_hint") else []

    def solver(self) -> list[ExpectedWork]:
        parts = self._distill() if self.config.rounds.objective == "distill" else self._dpo()
        if self.config.rounds.keep_if_no_worse:
            held_out = _VALIDATION_PROMPTS + sum(map(_count_own, self.config.rounds.validation_tasks))
            parts.append(ExpectedWork(SOLVER.name, [self._answers("sampled", held_out)]))
        return parts

    def _distill(self) -> list[ExpectedWork]:
        config = self.config.distill
        size, steps = config.distill_batch_size, Distill(config, "none").count_steps(self._pairs)
        teacher, step = [self._answers("scored", self._pairs, with_hint=True)], self._answers("trained", size)
        if self._hints and self.config.rollouts.documents_as_hints:
            # The passages and the general prompts share the packs of the questions.
            passages = passages_per_step(config)
            replays = REPLAYS_PER_PASSAGE * passages
            tokens = size * min(step.mean_length, step.limit) + passages * self._hint_tokens + replays * REPLAY_TOKENS
            examples = size + passages + replays
            step = step._replace(answers=examples, mean_length=math.inf, limit=math.ceil(tokens / examples))
            replay = self._answers("sampled", count_replays(config, steps))._replace(limit=REPLAY_TOKENS)
            teacher += [replay, replay._replace(kind="scored")]
        return [ExpectedWork(SOLVER.name, teacher), ExpectedWork(SOLVER.name, [step], steps)]

    def _dpo(self) -> list[ExpectedWork]:
        size = min(self._pairs, self.config.dpo.dpo_batch_size)
        steps = count_steps(self._pairs, self.config.dpo)
        both = self._answers("trained", 2 * size)._replace(answers_per_prompt=2)
        reference = ExpectedWork(SOLVER.name, [both._replace(kind="scored")], min(steps, math.ceil(self._pairs / size)))
        return [reference, ExpectedWork(SOLVER.name, [both], steps)]

    def probes(self) -> list[ExpectedWork]:
        answers = self._answers("sampled", 2 * self.config.rounds.watch_prompts)
        answers = answers._replace(limit=self.config.rollouts.probe_max_tokens)
        return [ExpectedWork(WATCH.name, [answers, answers._replace(kind="scored")])] if answers.answers else []

    def self_test(self, number: int) -> list[ExpectedWork]:
        """That of the base model, which also writes the questions and answers them with their hints; or a later one."""
        if not self.config.rollouts.gives_hints:
            return []
        first = [self._rollouts(QUESTIONS)[0], self._answers("sampled", QUESTIONS, with_hint=True)] * (not number)
        return [
            ExpectedWork(HELD_OUT.name, [*first, *(self._answers(kind, QUESTIONS) for kind in ("sampled", "scored"))])
        ]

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
        rows = _rows_if_readable(name, "question", "hint", prose="questions") if name else []
        return [bool(self.config.rollouts.hint_file) or row.has("hint") for row in rows]

    @functools.cached_property
    def _hints(self) -> "_GivenHints | None":
        rollouts, material = self.config.rollouts, self.material
        if not rollouts.gives_hints:
            return None
        if material:
            return _GivenHints(list(map(len, material.hints)), len(material.sources))
        return _GivenHints.read(rollouts)

    @property
    def _hint_tokens(self) -> float:
        return (
            fmean(self._hints.characters) / self.assumed["chars_per_token"]
            if self._hints
            else self.assumed["hint_tokens"]
        )

    @property
    def _question_tokens(self) -> float:
        is_short = self._hints and not self.config.rollouts.questions
        return self.assumed["short_question_tokens" if is_short else "question_tokens"]

    @property
    def _has_all_hints(self) -> bool:
        return bool(self._has_hint) and all(self._has_hint)

    @property
    def _valid_share(self) -> float:
        return 1.0 if self._has_all_hints else self.assumed["valid_share"]

    @property
    def _passing_share(self) -> float:
        return 1.0 if self._hints else self.assumed["passing_share"]

    @property
    def _proposals(self) -> int:
        config = self.config
        wanted = config.pool.num_questions or len(self._has_hint) or (self._hints.questions if self._hints else 1)
        most = min(wanted, len(self._has_hint) or wanted)
        needed = config.pool.stop_pool_early and objective_of(config).pairs_needed
        if not needed:
            return most
        enough = max(proposals_for(needed, config.filter), needed / max(self._pairs_per_proposal, 1e-9))
        return min(most, math.ceil(enough))

    @property
    def _pairs_per_proposal(self) -> float:
        window = (self.config.filter.pct_high - self.config.filter.pct_low) / 100
        return self._valid_share * window * self._passing_share

    @property
    def _pairs(self) -> int:
        needed = objective_of(self.config).pairs_needed or math.inf
        return max(1, round(min(self._proposals * self._pairs_per_proposal, needed)))

    def _rollouts(self, count: int) -> tuple[ExpectedBatch, ExpectedBatch, ExpectedBatch]:
        """So many proposals, the unhinted answers to the valid ones, and the hinted half of their δ."""
        request = math.ceil(self.assumed["request_tokens"])
        length = self._question_tokens + (0 if self._hints else self._hint_tokens)
        limit = self.config.rollouts.challenger_max_tokens
        proposals = ExpectedBatch("sampled", count, request, length, limit, Role.PROPOSER, answers_per_prompt=count)
        valid = max(1, round(count * self._valid_share))
        return proposals, self._answers("sampled", valid), self._answers("scored", valid, with_hint=True)

    def _answers(self, kind: Kind, count: float, with_hint: bool = False) -> ExpectedBatch:
        hint = with_hint * self._hint_tokens
        prompt = math.ceil(min(self._question_tokens + hint, self.config.model.max_prompt_tokens))
        limit = self.config.rollouts.solver_max_tokens
        batch = ExpectedBatch(kind, math.ceil(count), prompt, self.assumed["answer_tokens"], limit)
        if not (with_hint and self._hints):
            return batch
        sharing = max(1, count / len(self._hints.characters))
        return batch._replace(answers_per_prompt=max(1, prompt / (self._question_tokens + hint / sharing)))


class _GivenHints(NamedTuple):
    """The length of the guide or of each passage, and the questions that they call for."""

    characters: Sequence[int]
    questions: int

    @classmethod
    def read(cls, config: RolloutConfig) -> "_GivenHints":
        """The work follows the text, so unlike other files these have to be here."""
        if config.hint_file:
            guide = read_text(as_path(config.hint_file))
            return cls([len(guide)], questions_for_guide(guide))
        passages = [
            passage for each in read_documents(as_path(config.documents)) for passage in cut_into_passages(each)
        ]
        if not passages:
            raise UserError(f"--documents: {config.documents} has no text.")
        questions = sum(questions_for_sentence(sentence) for each in passages for sentence in sentences(each.text))
        return cls([len(each.titled_text) for each in passages], questions)


def _count_own(file_name: str) -> int:
    """The number of problems in a user's own test."""
    return len(_rows_if_readable(file_name, "prompt")) or _PROBLEMS_OF_AN_ABSENT_FILE


def _rows_if_readable(file_name: str, *keys: str, prose: Prose | None = None) -> list[Row]:
    """A user's file need not be on the machine that plans, and a pipe can be read only once."""
    with contextlib.suppress(UserError):
        if not is_stream(path := as_path(file_name)):
            return list(read_rows(path, keys, prose=prose))
    return []
