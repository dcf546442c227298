"""The work, as token ids, so that every contender gets exactly the same."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gzero_jax.config import Config
from gzero_jax.io.rows import read_rows
from gzero_jax.method.proposals import Proposal
from gzero_jax.policy import SequenceGroup, Tokens
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text.chat import Chat

PROMPTS = 256
TRIPLES = 256
PAIRS = 32
SHORTEST = 16
LONGEST = 512
TEMPERATURE = 0.7
_PROMPT_TOKENS = 32, 128
_HINT = "Go through the requirements one at a time, and check the answer against each."


@dataclass(frozen=True)
class Workload:
    model_name: str
    data: str
    """JSON Lines of {prompt, response}."""
    share: float = 1.0
    """How much of the full workload. Trials of a peer's settings use less."""
    llama_cpp: str = ""

    @functools.cached_property
    def model(self) -> PretrainedModel:
        return PretrainedModel.open(self.model_name)

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat(self.model, "auto")

    def prompts(self) -> list[tuple[Tokens, int]]:
        """Each with its answer's length, which a contender may use to stop and for nothing else."""
        return [(self.chat.prompt(prompt), length) for prompt, _, length in self._rows(PROMPTS)]

    def triples(self) -> list[SequenceGroup]:
        """Both halves of δ, one after the other."""
        return [
            SequenceGroup(self.chat.prompt(message), (self._answer(response, length),))
            for prompt, response, length in self._rows(TRIPLES)
            for message in (prompt, Proposal(prompt, _HINT).hinted_question)
        ]

    def pairs(self) -> list[SequenceGroup]:
        rows = self._rows(2 * PAIRS)
        return [
            SequenceGroup(self.chat.prompt(first[0]), (self._answer(*first[1:]), self._answer(*second[1:])))
            for first, second in zip(rows[::2], rows[1::2], strict=False)
        ]

    def round_config(self) -> Config:
        """The paper's round at a twentieth of its size, with answers that a CPU can finish."""
        return Config().with_flags(
            model_name=self.model_name,
            eval_tasks=(),
            watch_prompts=0,
            max_prompt_tokens=256,
            challenger_max_tokens=128,
            solver_max_tokens=256,
            challenger_steps=2,
            challenger_batch_size=2,
            challenger_group_size=max(2, int(8 * self.share)),
            num_questions=int(96 * self.share),
            dpo_max_steps=2,
        )

    def fields(self) -> dict[str, object]:
        return dataclasses.asdict(self)

    def _rows(self, count: int) -> Sequence[tuple[str, str, int]]:
        rows = itertools.islice(read_rows(Path(self.data)), int(count * self.share))
        return [(row.text("prompt"), row.text("response"), n) for row, n in zip(rows, _lengths(count), strict=False)]

    def _answer(self, response: str, length: int) -> Tokens:
        return self.chat.answer_ids(response)[:length]


class RandomWorkload(Workload):
    """The same counts and answer lengths in random tokens, for a model that has no tokenizer."""

    @functools.cached_property
    def model(self) -> PretrainedModel:
        return PretrainedModel.open(self.model_name).or_random_weights()

    def prompts(self) -> list[tuple[Tokens, int]]:
        return [(prompt, len(answer)) for prompt, answer in self._random_rows(PROMPTS)]

    def equal_prompts(self) -> list[tuple[Tokens, int]]:
        """The load for which vLLM's speed is published: 128 prompts of 128 tokens, each answered with 1,024."""
        shape = int(128 * self.share), 128
        prompts = np.random.default_rng(0).integers(self.model.architecture.vocab_size, size=shape)
        return [(tuple(prompt), int(1024 * self.share)) for prompt in prompts.tolist()]

    def triples(self) -> list[SequenceGroup]:
        rows = self._random_rows(TRIPLES)
        hint = rows[0][1][:SHORTEST]
        return [SequenceGroup(prompt, (answer,)) for question, answer in rows for prompt in (question, question + hint)]

    def pairs(self) -> list[SequenceGroup]:
        rows = self._random_rows(2 * PAIRS)
        return [
            SequenceGroup(first[0], (first[1], second[1])) for first, second in zip(rows[::2], rows[1::2], strict=False)
        ]

    def _random_rows(self, count: int) -> list[tuple[Tokens, Tokens]]:
        random = np.random.default_rng(0)

        def tokens(length: int) -> Tokens:
            return tuple(random.integers(self.model.architecture.vocab_size, size=length).tolist())

        lengths = _lengths(count)[: int(count * self.share)]
        return [(tokens(int(random.integers(*_PROMPT_TOKENS))), tokens(length)) for length in lengths]


def _lengths(count: int) -> list[int]:
    return np.random.default_rng(0).lognormal(np.log(64), 0.9, count).clip(SHORTEST, LONGEST).astype(int).tolist()
