"""What the phases of a round work with, and the requests that they make of the two roles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gzero_jax.config import RolloutConfig
from gzero_jax.method.material import Material, Source
from gzero_jax.method.proposals import Proposal, parse_proposal
from gzero_jax.method.records import PoolEntry
from gzero_jax.plugin import Keep, Reward
from gzero_jax.policy import Request, RngKey, Role, Sample, TrainablePolicy
from gzero_jax.text.chat import Chat

_PROPOSER_TEMPERATURE = 1.0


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

    def proposer_request(self, source: Source, stage: str, item: int) -> Request:
        room = self.chat.context_length - len(source.prompt)
        max_tokens = min(self.rollouts.challenger_max_tokens, room)
        return Request(Role.PROPOSER, source.prompt, max_tokens, _PROPOSER_TEMPERATURE, self.key(stage, item))

    def solver_request(self, proposal: Proposal, stage: str, item: int, *, with_hint: bool) -> Request:
        hinted_prompt = self.chat.prompt(proposal.hinted_question)
        prompt = hinted_prompt if with_hint else self.chat.prompt(proposal.question)
        # The unhinted answer is scored after the hinted prompt, so it has to fit there too.
        max_tokens = min(self.rollouts.solver_max_tokens, self.chat.context_length - len(hinted_prompt))
        temperature = self.rollouts.solver_sample_temperature
        return Request(Role.SOLVER, prompt, max_tokens, temperature, self.key(stage, item))

    def read_proposal(self, source: Source, sample: Sample) -> Proposal | None:
        """The proposal that the Proposer wrote, or None if it is invalid."""
        proposal = parse_proposal(self.chat.answer_text(sample.token_ids), source.question)
        return proposal if proposal and self.chat.fits(proposal.hinted_question) else None

    def key(self, stage: str, item: int) -> RngKey:
        return RngKey(self.seed, self.round, stage, item)
