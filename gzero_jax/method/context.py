"""What the phases of a round work with, and the requests that they make of the two roles."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from gzero_jax.config import RolloutConfig
from gzero_jax.method.material import Material, Source
from gzero_jax.method.proposals import Proposal, parse_proposal
from gzero_jax.method.questions import parse_question
from gzero_jax.method.records import PoolEntry
from gzero_jax.plugin import Keep, Reward
from gzero_jax.policy import Request, RngKey, Role, Sample, Tokens, TrainablePolicy
from gzero_jax.text.chat import Chat
from gzero_jax.text.formats import TemplateRefusal
from gzero_jax.text.hints import with_guide, with_passage
from gzero_jax.text.turns import Turn


@dataclass(frozen=True)
class RoundContext:
    policy: TrainablePolicy
    chat: Chat
    rollouts: RolloutConfig
    material: Material
    seed: int
    round: int
    earlier_pool: Callable[[int], Sequence[PoolEntry]] = lambda _: ()
    """Returns the pool of an earlier round, given its number."""
    reward: Reward | None = None
    keep: Keep | None = None
    held_out: Sequence[str] = ()
    """The self-test's questions, which no pool may have."""

    def proposer_request(self, source: Source, stage: str, item: int, temperature: float = 1.0) -> Request:
        room = self.chat.context_length - len(source.prompt)
        max_tokens = min(self.rollouts.challenger_max_tokens, room)
        return Request(Role.PROPOSER, source.prompt, max_tokens, temperature, self.key(stage, item))

    def solver_request(self, proposal: Proposal, stage: str, item: int, *, with_hint: bool) -> Request:
        hinted_prompt = self.hinted_prompt(proposal)
        request = self.request_for(hinted_prompt, stage, item)
        # The unhinted answer is scored after the hinted prompt, so it has to fit there too.
        return request if with_hint else dataclasses.replace(request, prompt=self.chat.prompt(proposal.question))

    def request_for(self, prompt: Tokens, stage: str, item: int) -> Request:
        max_tokens = min(self.rollouts.solver_max_tokens, self.chat.context_length - len(prompt))
        return Request(Role.SOLVER, prompt, max_tokens, self.rollouts.solver_sample_temperature, self.key(stage, item))

    def hinted_prompt(self, proposal: Proposal) -> Tokens:
        """The paper's hint follows its question. A guide or a passage comes first, and so is prefilled once."""
        question = [Turn("user", proposal.question)]
        if self.rollouts.hint_file:
            return self.chat.render(with_guide(question, proposal.hint, self.chat.system_prompt))
        if self.rollouts.documents_as_hints:
            return self.chat.render(with_passage(question, proposal.hint))
        return self.chat.prompt(proposal.hinted_question)

    def by_hint(self, requests: Iterable[Request]) -> deque[Request]:
        """A queue in which requests that begin with the same hint follow one another, and so can share it."""
        return deque(sorted(requests, key=lambda each: each.prompt) if self.rollouts.gives_hints else requests)

    def fits(self, proposal: Proposal, answer: Tokens = ()) -> bool:
        """Whether the hinted prompt is within its limit, and leaves room for this answer."""
        try:
            tokens = len(self.hinted_prompt(proposal))
        except TemplateRefusal:  # Qwen's takes some messages for a tool's result.
            return False
        return tokens <= min(self.chat.prompt_limit, self.chat.context_length - len(answer))

    def read_proposal(self, source: Source, sample: Sample) -> Proposal | None:
        """The proposal that the Proposer wrote, or None if it is invalid."""
        text = self.chat.answer_text(sample.token_ids)
        if source.hint:
            question = parse_question(text, sample.finish_reason == "stop", needs_question_mark=bool(source.passage))
            proposal = Proposal(question, source.hint) if question else None
        else:
            proposal = parse_proposal(text, source.question)
        return proposal if proposal and self.fits(proposal) else None

    def key(self, stage: str, item: int) -> RngKey:
        return RngKey(self.seed, self.round, stage, item)
