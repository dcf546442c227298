"""The self-test: questions that are held out of training, with the answers that the base model gives with their hints.

It needs no right answers. It finds the tokens that a hint decides, such as a date or a greeting, and asks how likely a
model finds them without the hint. So it measures agreement with the teacher, whether or not the teacher is right.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gzero_jax.method.context import RoundContext
from gzero_jax.method.material import Source
from gzero_jax.method.proposals import Proposal
from gzero_jax.method.rollouts import with_questions
from gzero_jax.policy import LogProbs, Role, Sample, SequenceGroup, sample_all

QUESTIONS = 24
_LARGEST_SHARE_OF_THE_USERS = 0.2
_DECIDED = 2.0
"""A hint decides a token if it raises its log-probability by this much, which is a factor of 7."""


@dataclass(frozen=True)
class Attempt:
    """What a model makes of a held-out question."""

    answer: Sample
    logprobs: LogProbs
    """Its log-probabilities of the teacher's answer."""


@dataclass(frozen=True)
class HeldOut:
    proposal: Proposal
    teacher: Sample
    """The base model's greedy answer with the hint."""
    base: Attempt

    @property
    def gains(self) -> LogProbs:
        """How much the hint raises the log-probability of each token of the teacher's answer."""
        return self.teacher.logprobs - self.base.logprobs

    def agreement(self, logprobs: LogProbs) -> tuple[float, int]:
        """The sum of a model's probabilities for the tokens that the hint decides, and how many there are."""
        decided = self.gains >= _DECIDED
        return float(np.exp(logprobs[decided]).sum()), int(decided.sum())


def sources_to_hold_out(context: RoundContext) -> list[Source]:
    material, count = context.material, QUESTIONS
    if material.has_questions:
        count = min(count, math.ceil(_LARGEST_SHARE_OF_THE_USERS * len(material.sources)))
    return material.for_self_test(count, context.seed)


def hold_out(context: RoundContext, sources: Sequence[Source]) -> list[HeldOut]:
    """Has the base model write the questions, and answer them with their hints and without."""
    written = with_questions(context, "self_test", dict(enumerate(sources))).values()
    proposals = [Proposal(each.question, each.hint) for each in written]
    teachers = _greedy(context, proposals, with_hint=True)
    return list(map(HeldOut, proposals, teachers, attempt(context, proposals, teachers)))


def attempt(context: RoundContext, proposals: Sequence[Proposal], teachers: Sequence[Sample]) -> list[Attempt]:
    """The Solver, as it is now and without the hints."""
    groups = [
        SequenceGroup(context.chat.prompt(proposal.question), (teacher.token_ids,))
        for proposal, teacher in zip(proposals, teachers, strict=True)
    ]
    scores = (logprobs for (logprobs,) in context.policy.score(Role.SOLVER, groups, for_delta=True))
    return list(map(Attempt, _greedy(context, proposals, with_hint=False), scores))


def _greedy(context: RoundContext, proposals: Iterable[Proposal], with_hint: bool) -> list[Sample]:
    stage = "self_test/a_assisted" if with_hint else "self_test/a_hard"
    requests = (context.solver_request(each, stage, item, with_hint=with_hint) for item, each in enumerate(proposals))
    return sample_all(context.policy, (dataclasses.replace(each, temperature=0.0) for each in requests))
