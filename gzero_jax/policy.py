"""The one seam between the method and an engine: sample, score, update.

Token ids cross it; text does not. Every log-probability is the model's own, at temperature 1.
"""

import base64
import enum
import zlib
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from gzero_jax.digest import digest

Tokens = tuple[int, ...]
LogProbs = npt.NDArray[np.float32]


class Role(enum.StrEnum):
    """The two adapters on the one base model. The values are the reference's names."""

    PROPOSER = "challenger"
    SOLVER = "solver"


class Key(NamedTuple):
    """What fixes a sample's random numbers. Neither its slot nor its neighbours do."""

    seed: int
    round: int
    stage: str
    item: int

    def entropy(self) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed, spawn_key=(self.round, zlib.crc32(self.stage.encode()), self.item))


@dataclass(frozen=True)
class Request:
    role: Role
    prompt: Tokens
    max_tokens: int
    temperature: float
    key: Key

    def digest(self) -> str:
        """With the weights, this fixes the sample."""
        return digest((self.role.value, self.prompt, self.max_tokens, float(self.temperature), *self.key))[:32]


@dataclass(frozen=True)
class Sample:
    """`token_ids` include the stop token, where the sample ended with one."""

    token_ids: Tokens
    logprobs: LogProbs
    finish_reason: Literal["stop", "length"]

    def as_json(self) -> list[Any]:
        return [self.token_ids, logprobs_as_text(self.logprobs), self.finish_reason]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Sample":
        return cls(tuple(fields[0]), logprobs_from_text(fields[1]), fields[2])


@dataclass(frozen=True)
class StopRule:
    """A sample ends at one of `token_ids`, or at the token for which `ends_turn(answer so far)` holds."""

    token_ids: frozenset[int]
    ends_turn: Callable[[Sequence[int]], bool] | None = None

    def __call__(self, answer: Sequence[int]) -> bool:
        return answer[-1] in self.token_ids or (self.ends_turn is not None and self.ends_turn(answer))


@dataclass(frozen=True)
class Exchange:
    """A prompt with one or more answers, none of them empty. An engine may compute the prompt once."""

    prompt: Tokens
    answers: tuple[Tokens, ...]


@dataclass(frozen=True)
class Rollout:
    prompt: Tokens
    sample: Sample
    advantage: float

    @property
    def exchange(self) -> Exchange:
        return Exchange(self.prompt, (self.sample.token_ids,))


@dataclass(frozen=True)
class Preference:
    """The answers of `exchange` are (chosen, rejected); `reference` is the reference policy's score of each."""

    exchange: Exchange
    reference: tuple[LogProbs, ...]


class Restraint(NamedTuple):
    """What holds an update back, beyond the paper's method."""

    anchor: float = 0.0
    """The weight in the loss of the chosen answers' mean negative log-likelihood."""
    decay: float = 0.0
    """Before the step, the adapter's `b` shrinks by exp(−rate · decay)."""
    freezes_a: bool = False


UNRESTRAINED = Restraint()


@dataclass(frozen=True)
class Update:
    """What a training step saw before it moved the weights. `logprobs` has one entry per example and answer."""

    loss: float
    gradient_norm: float
    logprobs: list[tuple[LogProbs, ...]]


@dataclass(frozen=True)
class Limits:
    """The most tokens that an engine will be handed. They size its programs, not its work."""

    sequence: int
    """A prompt with one answer."""
    exchange: int
    """A prompt with all of its answers."""

    def covers(self, other: "Limits") -> bool:
        return self.sequence >= other.sequence and self.exchange >= other.exchange


class Units(NamedTuple):
    """Pieces of work that keep an engine busy, yet are soon done."""

    samples: int
    scored_tokens: int


Samples = Generator[tuple[Request, Sample], None, None]

Resume = Callable[[], int]
"""Puts a policy in the state of the last saved training step, and returns how many steps are done."""


class Policy(Protocol):
    units: Units

    def sample(self, queue: deque[Request], roles: Collection[Role]) -> Samples:
        """Drains `queue`, yielding each sample as it ends.

        The caller may add requests for any of `roles` between yields, and may close the generator early.
        """

    def score(self, role: Role, exchanges: Sequence[Exchange]) -> list[tuple[LogProbs, ...]]:
        """log p(a_t | prompt, a_<t) for every token of every answer."""


class TrainablePolicy(Policy, Protocol):
    def reset_optimizer(self) -> None:
        """Adam starts fresh at the next update."""

    def grpo_update(self, role: Role, rollouts: Sequence[Rollout], rate: float) -> Update: ...

    def dpo_update(
        self,
        role: Role,
        preferences: Sequence[Preference],
        beta: float,
        rate: float,
        restraint: Restraint = UNRESTRAINED,
    ) -> Update: ...


def logprobs_as_text(logprobs: LogProbs) -> str:
    return base64.b64encode(logprobs.astype("<f4").tobytes()).decode()


def logprobs_from_text(text: str) -> LogProbs:
    return np.frombuffer(base64.b64decode(text), "<f4").copy()


def sample_all(policy: Policy, requests: Iterable[Request]) -> list[Sample]:
    """One sample per request, in the requests' order. Their keys must differ."""
    queue = deque(requests)
    keys = [request.key for request in queue]
    samples = {request.key: sample for request, sample in policy.sample(queue, {request.role for request in queue})}
    return [samples[key] for key in keys]
