"""What Phases 1 and 2 share: the Proposer proposes, the Solver answers, and δ is measured."""

from collections import deque
from dataclasses import dataclass

from gzero_jax.config import Config
from gzero_jax.method.delta import Shift
from gzero_jax.method.proposals import Proposal, parse_proposal
from gzero_jax.policy import Exchange, Key, LogProbs, Policy, Request, Role, Sample, Tokens
from gzero_jax.text.chat import Chat

_PROPOSER_TEMPERATURE = 1.0


def fits(message: str, chat: Chat, config: Config) -> bool:
    return len(chat.prompt(message)) <= min(config.model.max_prompt_tokens, chat.context - 1)


@dataclass(frozen=True)
class Table:
    """Everything that a round is played with."""

    policy: Policy
    chat: Chat
    config: Config
    request: Tokens
    """The Proposer's prompt."""
    round: int

    def ask_proposer(self, stage: str, item: int) -> Request:
        limit = min(self.config.proposals.challenger_max_tokens, self.chat.context - len(self.request))
        return Request(Role.PROPOSER, self.request, limit, _PROPOSER_TEMPERATURE, self._key(stage, item))

    def ask_solver(self, proposal: Proposal, stage: str, item: int, *, with_hint: bool) -> Request:
        # The unhinted answer is scored after the hinted prompt, so it has to fit there too.
        hinted = self.chat.prompt(proposal.hinted_question)
        limit = min(self.config.answers.solver_max_tokens, self.chat.context - len(hinted))
        prompt = hinted if with_hint else self.chat.prompt(proposal.question)
        return Request(
            Role.SOLVER, prompt, limit, self.config.answers.solver_sample_temperature, self._key(stage, item)
        )

    def read_proposal(self, sample: Sample) -> Proposal | None:
        proposal = parse_proposal(self.chat.answer_text(sample.token_ids))
        return proposal if proposal and fits(proposal.hinted_question, self.chat, self.config) else None

    def _key(self, stage: str, item: int) -> Key:
        return Key(self.config.model.seed, self.round, stage, item)


@dataclass(frozen=True)
class Challenge:
    """A valid proposal, with the Solver's unhinted answer and its δ."""

    proposal: Proposal
    a_hard: Sample
    hinted: LogProbs
    """log p(a_t | q, h, a_<t)"""
    a_hard_text: str = ""
    a_assisted_text: str = ""
    """Empty unless hinted answers were asked for."""

    @property
    def shift(self) -> Shift:
        return Shift.between(self.a_hard.logprobs, self.hinted)


@dataclass(frozen=True)
class Attempt:
    """One sample of the Proposer. `challenge` is None where it is invalid."""

    sample: Sample
    challenge: Challenge | None


def play(table: Table, stage: str, count: int, *, overlap: bool, also_hinted: bool = False) -> list[Attempt]:
    """Samples `count` proposals, and answers and scores the valid ones.

    With `overlap`, each answer starts as its proposal ends. A small batch then waits for one long tail
    instead of two, at the price of decoding with both adapters at once. The samples are the same.
    """
    proposed: dict[int, Sample] = {}
    proposals: dict[int, Proposal] = {}
    answers: dict[int, Sample] = {}
    assisted: dict[int, str] = {}
    first = deque(table.ask_proposer(f"{stage}/proposal", item) for item in range(count))
    then: deque[Request] = first if overlap else deque()
    passes = [(first, set(Role))] if overlap else [(first, {Role.PROPOSER}), (then, {Role.SOLVER})]
    for queue, roles in passes:
        for request, sample in table.policy.sample(queue, roles):
            item = request.key.item
            if request.key.stage == f"{stage}/a_hard":
                answers[item] = sample
            elif request.role is Role.SOLVER:
                assisted[item] = table.chat.answer_text(sample.token_ids)
            else:
                proposed[item] = sample
                if proposal := table.read_proposal(sample):
                    proposals[item] = proposal
                    then.append(table.ask_solver(proposal, f"{stage}/a_hard", item, with_hint=False))
                    if also_hinted:
                        then.append(table.ask_solver(proposal, f"{stage}/a_assisted", item, with_hint=True))

    # The sampler gave log p(a_hard | q), so only the hinted half of δ is left to compute.
    valid = sorted(proposals)
    hinted = [Exchange(table.chat.prompt(proposals[i].hinted_question), (answers[i].token_ids,)) for i in valid]
    challenges = {
        item: Challenge(
            proposals[item],
            answers[item],
            logprobs,
            table.chat.answer_text(answers[item].token_ids),
            assisted.get(item, ""),
        )
        for item, (logprobs,) in zip(valid, table.policy.score(Role.SOLVER, hinted), strict=True)
    }
    return [Attempt(proposed[item], challenges.get(item)) for item in range(count)]
