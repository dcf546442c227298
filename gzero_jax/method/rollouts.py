"""What Phases 1 and 2 share: the Proposer proposes, the Solver answers, and δ is measured."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from gzero_jax.method.context import RoundContext
from gzero_jax.method.delta import DeltaScore, score_halves
from gzero_jax.method.material import Source
from gzero_jax.method.proposals import Proposal
from gzero_jax.policy import LogProbs, Request, Role, Sample, SequenceGroup, Tokens, sample_all
from gzero_jax.text.overlap import seen_among

# At 1, about half of a small model's questions make no sense.
_QUESTION_TEMPERATURE = 0.8


@dataclass(frozen=True)
class ScoredProposal:
    """A valid proposal, with the Solver's unhinted answer and its δ."""

    proposal: Proposal
    a_hard: Sample
    hinted_logprobs: LogProbs
    """log p(a_t | q, h, a_<t) for the tokens of `a_hard`."""
    a_hard_text: str = ""
    a_assisted_text: str = ""
    """The hinted answer, if those were asked for."""
    placebo: float = 0.0
    """What is taken off δ in the reward: δ under another question's hint, if that was asked for."""

    @property
    def score(self) -> DeltaScore:
        return DeltaScore.between(self.a_hard.logprobs, self.hinted_logprobs)


@dataclass(frozen=True)
class Rollout:
    sample: Sample | None
    """What the Proposer wrote, unless the user gave both the question and the hint."""
    scored: ScoredProposal | None
    """None if the proposal is not valid."""


def with_questions(context: RoundContext, stage: str, sources: Mapping[int, Source]) -> dict[int, Source]:
    """Completes sources that have their hint. A question that is invalid, held out or asked before is dropped.

    They come back with those of one hint together, which lets an engine compute that hint once.
    """
    unwritten = sorted(
        (item for item, source in sources.items() if source.prompt), key=lambda item: sources[item].prompt
    )
    requests = (
        context.proposer_request(sources[item], f"{stage}/proposal", item, _QUESTION_TEMPERATURE) for item in unwritten
    )
    samples = dict(zip(unwritten, sample_all(context.policy, requests), strict=True))
    first_with: dict[Proposal, int] = {}
    for item, source in sources.items():
        proposal = (
            context.read_proposal(source, samples[item]) if source.prompt else Proposal(source.question, source.hint)
        )
        if proposal:
            first_with.setdefault(proposal, item)
    held_out = set(seen_among((each.question for each in first_with), context.held_out))
    return {
        item: dataclasses.replace(sources[item], prompt=(), question=proposal.question)
        for proposal, item in sorted(first_with.items(), key=lambda each: each[0].hint)
        if proposal.question not in held_out
    }


def collect_rollouts(
    context: RoundContext, stage: str, sources: Mapping[int, Source], *, overlap: bool, also_hinted: bool = False
) -> list[Rollout]:
    """Samples a proposal for each item's source, and answers and scores the valid ones.

    With `overlap`, each answer starts as its proposal ends. A small batch then waits for one long tail
    instead of two, at the price of decoding with both adapters at once. The samples are the same.
    """
    policy, chat = context.policy, context.chat

    def answer_requests(item: int, proposal: Proposal) -> list[Request]:
        kinds = {"a_hard": False, "a_assisted": True} if also_hinted else {"a_hard": False}
        return [context.solver_request(proposal, f"{stage}/{k}", item, with_hint=hinted) for k, hinted in kinds.items()]

    proposals = {item: Proposal(source.question, source.hint) for item, source in sources.items() if not source.prompt}
    proposer_queue = deque(
        context.proposer_request(source, f"{stage}/proposal", item)
        for item, source in sources.items()
        if item not in proposals
    )
    if overlap:
        solver_queue = proposer_queue
        passes = [(proposer_queue, set(Role))]
    else:
        solver_queue = deque()
        passes = [(proposer_queue, {Role.PROPOSER}), (solver_queue, {Role.SOLVER})]
    for item, given in proposals.items():
        solver_queue.extend(answer_requests(item, given))

    samples: dict[int, Sample] = {}
    a_hard: dict[int, Sample] = {}
    a_assisted: dict[int, str] = {}
    for queue, roles in passes:
        for request, sample in policy.sample(queue, roles):
            item = request.key.item
            if request.key.stage == f"{stage}/a_hard":
                a_hard[item] = sample
            elif request.key.stage == f"{stage}/a_assisted":
                a_assisted[item] = chat.answer_text(sample.token_ids)
            else:
                samples[item] = sample
                if proposal := context.read_proposal(sources[item], sample):
                    proposals[item] = proposal
                    solver_queue.extend(answer_requests(item, proposal))

    def score_after(prompts: Mapping[int, Tokens]) -> dict[int, LogProbs]:
        groups = [SequenceGroup(prompt, (a_hard[item].token_ids,)) for item, prompt in prompts.items()]
        return dict(zip(prompts, score_halves(policy, groups), strict=True))

    # The sampler gave log p(a_hard | q), so as a rule only the hinted half of δ is left to compute.
    valid = [item for item in sources if item in proposals]
    if policy.is_coarse:
        for item, logprobs in score_after({item: chat.prompt(proposals[item].question) for item in valid}).items():
            a_hard[item] = dataclasses.replace(a_hard[item], logprobs=logprobs)
    scored = {}
    for item, logprobs in score_after({item: context.hinted_prompt(proposals[item]) for item in valid}).items():
        text = chat.answer_text(a_hard[item].token_ids)
        scored[item] = ScoredProposal(proposals[item], a_hard[item], logprobs, text, a_assisted.get(item, ""))
    return [Rollout(samples.get(item), scored.get(item)) for item in sources]
