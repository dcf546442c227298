"""The one seam between the method and an engine: sample, score, update.

Token ids cross it; text does not. Every log-probability is the model's own, at temperature 1.
"""

import base64
import enum
import math
import time
import zlib
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from gzero_jax.errors import UserError
from gzero_jax.hardware.machine import Machine
from gzero_jax.io.digest import digest
from gzero_jax.policy.losses import Loss

Tokens = tuple[int, ...]
LogProbs = npt.NDArray[np.float32]

TOP_TOKENS = 20
"""How many of its likeliest tokens stand for a model's distribution at one position."""


class Role(enum.StrEnum):
    """The two adapters on the one base model. The values are their names in flags and files."""

    PROPOSER = "challenger"
    SOLVER = "solver"


class RngKey(NamedTuple):
    """The seed of a sample's random numbers, which depend on nothing else. Stored runs rely on the `stage` strings."""

    seed: int
    round: int
    stage: str
    item: int

    def entropy(self) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed, spawn_key=(self.round, zlib.crc32(self.stage.encode()), self.item))


@dataclass(frozen=True)
class Request:
    """A request for one sample."""

    role: Role
    prompt: Tokens
    max_tokens: int
    temperature: float
    key: RngKey
    max_chars: int | None = None
    """An engine may abort the answer once its text is sure to be longer than this."""
    run: int = 0
    """Whose adapters it takes, where several runs share an engine."""
    on_end: "Callable[[Request, Sample], None] | None" = field(default=None, compare=False)
    """Puts the request in the background: it takes only idle slots, nobody waits for it, and this gets its sample."""
    paused: "Paused | None" = field(default=None, compare=False)
    on_tokens: Callable[[Sequence[int]], None] | None = field(default=None, compare=False)
    """Is given the answer so far, every token or two. That slows decoding, and reaches only the host that decodes."""

    @property
    def in_background(self) -> bool:
        return self.on_end is not None

    def digest(self) -> str:
        """A hash of the request. Together with the weights, it determines the whole sample."""
        return digest((self.role.value, self.prompt, self.max_tokens, float(self.temperature), *self.key))[:32]


@dataclass(frozen=True)
class Sample:
    """A sampled answer. `token_ids` include the stop token, if it ended with one."""

    token_ids: Tokens
    logprobs: LogProbs
    finish_reason: Literal["stop", "length", "abort"]
    accepted_drafts: int = 0
    """How many of its tokens took no decode step of their own."""

    def as_json(self) -> list[Any]:
        return [self.token_ids, logprobs_as_text(self.logprobs), self.finish_reason, self.accepted_drafts]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Sample":
        return cls(tuple(fields[0]), logprobs_from_text(fields[1]), *fields[2:])


class Paused(NamedTuple):
    """Where a request of the background was left off."""

    replica: int
    so_far: Sample | None = None
    """Only the hosts of that replica have it."""


@dataclass(frozen=True)
class StopRule:
    """When a sample ends: at one of `token_ids`, or as soon as `ends_turn(answer so far)` holds."""

    token_ids: frozenset[int]
    ends_turn: Callable[[Sequence[int]], bool] | None = None
    fewest_chars: Callable[[int], int] = lambda _: 0
    """The characters that a token is sure to add to an answer's text."""

    def __call__(self, answer: Sequence[int]) -> bool:
        return answer[-1] in self.token_ids or (self.ends_turn is not None and self.ends_turn(answer))


@dataclass(frozen=True)
class SequenceGroup:
    """A prompt with one or more answers, none of them empty. An engine may compute the prompt once."""

    prompt: Tokens
    answers: tuple[Tokens, ...]


class TopLogprobs(NamedTuple):
    """What a model predicts at each position of an answer."""

    own: LogProbs
    """[tokens]: the log-probabilities of the answer's own tokens, as `Policy.score` gives them."""
    token_ids: npt.NDArray[np.int32]
    """[tokens, `TOP_TOKENS`]: the likeliest tokens, in descending order."""
    logprobs: LogProbs
    """[tokens, `TOP_TOKENS`]"""

    def as_json(self) -> list[str]:
        """The arrays' bits as text, so that a resumed run trains on the very same numbers."""
        return [logprobs_as_text(array.view(np.float32)) for array in self]

    @classmethod
    def from_json(cls, fields: Sequence[str]) -> "TopLogprobs":
        own, token_ids, logprobs = map(logprobs_from_text, fields)
        return cls(own, token_ids.view(np.int32).reshape(len(own), -1), logprobs.reshape(len(own), -1))


@dataclass(frozen=True)
class Example:
    """One training example: a GRPO rollout, a preference pair as (chosen, rejected), or one answer to distil."""

    group: SequenceGroup
    ref_logprobs: tuple[LogProbs, ...] = ()
    """What the loss compares each answer with: the sampler's log-probabilities, or the reference policy's."""
    advantage: float = 0.0
    teacher: TopLogprobs | None = None
    """What distillation trains the answer towards. None is certain of the answer's own tokens: plain likelihood."""
    weight: float = 1.0
    """A factor on its loss."""


class OptimizerStep(NamedTuple):
    """The settings of one Adam step."""

    learning_rate: float
    weight_decay: float = 0.0
    """Before the step, LoRA's B shrinks by exp(−learning_rate · weight_decay)."""
    freeze_a: bool = False
    """Whether LoRA's A stays as it is."""


@dataclass(frozen=True)
class UpdateResult:
    """The loss and log-probabilities before an update. `logprobs` has one entry per example and answer."""

    loss: float
    gradient_norm: float
    logprobs: list[tuple[LogProbs, ...]]


@dataclass(frozen=True)
class TokenLimits:
    """The most tokens that an engine will be handed. They size its programs, not its work."""

    sampled: int = 0
    """The length of a prompt with the answer that is sampled for it. 0 if nothing is sampled."""
    scored: int = 0
    """The length of a prompt with one answer that is scored or trained on. 0 if none is."""
    group: int = 0
    """The length of such a prompt with all of its answers."""
    runs: int = 1
    """The runs that share the engine, each with its own adapters."""
    trains: bool = False
    """Whether what is scored is also trained on."""
    distills: bool = False
    """Whether `top_logprobs` or `DistillLoss` is used. Scoring and training then carry the top tokens throughout."""
    layer_share: float = 1.0
    """The share of the layers, from the last, that are trained. In the others, adapters have to be zero."""
    sequences: float = math.inf
    """How many are sampled in one call, if that is known. More would only wait for each other."""

    def __or__(self, other: "TokenLimits") -> "TokenLimits":
        """The limits that cover both."""
        return TokenLimits(*map(max, astuple(self), astuple(other)))


class ChunkSizes(NamedTuple):
    """The sizes of the chunks in which work is saved: large enough to keep an engine busy, yet soon done."""

    samples: int
    scored_tokens: int


class Counters(NamedTuple):
    """Totals that only grow. The difference between two readings is what the work between them took."""

    seconds: float = 0.0
    compile_seconds: float = 0.0
    decode_steps: float = 0

    @classmethod
    def now(cls, compile_seconds: float, decode_steps: int) -> "Counters":
        return cls(time.monotonic(), compile_seconds, decode_steps)


Samples = Generator[tuple[Request, Sample], None, None]


class Policy(Protocol):
    """A base model with an adapter for each role."""

    is_coarse: bool
    """Whether its usual log-probabilities are rounded too coarsely for δ, as those of a mixture in bfloat16 are."""

    def sample(self, queue: deque[Request], roles: Collection[Role]) -> Samples:
        """Drains `queue`, yielding each sample as it ends.

        The caller may add requests for any of `roles` between yields, and may close the generator early. Requests of
        the background that have not ended by then are back in the queue, paused.
        """

    def score(self, role: Role, groups: Sequence[SequenceGroup], for_delta: bool = False) -> list[tuple[LogProbs, ...]]:
        """Returns log p(a_t | prompt, a_<t) for every token of every answer.

        They are rounded as in training, unless the policy `is_coarse` and they are `for_delta`.
        """

    def top_logprobs(self, role: Role, groups: Sequence[SequenceGroup]) -> list[tuple[TopLogprobs, ...]]:
        """Scores every answer, and also returns the likeliest tokens at each of its positions."""


class TrainablePolicy(Policy, Protocol):
    def reset_optimizer(self) -> None:
        """Makes Adam start afresh at the next update."""

    def update(self, role: Role, examples: Sequence[Example], loss: Loss, step: OptimizerStep) -> UpdateResult:
        """Takes one Adam step on the role's adapter, down the gradient of `loss` on the examples."""

    def snapshot(self, role: Role) -> Callable[[], None]:
        """Returns a function that puts the role's adapter back as it is now."""


class Backend(Policy, Protocol):
    """A policy that computes its results itself, with what a run needs to time it and to save its work."""

    machine: Machine
    chunk_sizes: ChunkSizes

    def counters(self) -> Counters: ...


def check_finite(logprobs: npt.ArrayLike) -> None:
    if not np.isfinite(logprobs).all():
        raise UserError(
            "The model's log-probabilities are not finite. Check its weights and its adapter for NaN or infinity; "
            "after training, lower the learning rate."
        )


def logprobs_as_text(logprobs: LogProbs) -> str:
    return base64.b64encode(logprobs.astype("<f4").tobytes()).decode()


def logprobs_from_text(text: str) -> LogProbs:
    return np.frombuffer(base64.b64decode(text), "<f4").copy()


def sample_all(policy: Policy, requests: Iterable[Request]) -> list[Sample]:
    """Returns one sample per request, in the requests' order. Their keys must differ."""
    queue = deque(requests)
    keys = [request.key for request in queue]
    assert len(set(keys)) == len(keys)
    samples = {request.key: sample for request, sample in policy.sample(queue, {request.role for request in queue})}
    return [samples[key] for key in keys]
