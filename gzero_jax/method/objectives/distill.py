"""Phase 3 by self-distillation. Its loss is `policy.losses.DistillLoss`.

The teacher is the Solver as the round began, with the hint in its prompt. The student is the Solver without the hint.
Where the hints are passages, the student also reads them, and is held to its own answers on general prompts.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gzero_jax.config import DistillConfig
from gzero_jax.method.context import RoundContext
from gzero_jax.method.general_prompts import draw_prompts
from gzero_jax.method.pool.controls import chosen_prompts
from gzero_jax.method.pool.filter import Selection
from gzero_jax.method.trainer import Metrics
from gzero_jax.policy import Example, OptimizerStep, Request, Role, SequenceGroup, Tokens, sample_all
from gzero_jax.policy.losses import DistillLoss
from gzero_jax.text.chat import Chat
from gzero_jax.text.passages import Passage

_QUESTIONS_PER_PASSAGE = 4
"""A step reads one passage for every so many of its questions."""
REPLAYS_PER_PASSAGE = 2
REPLAY_TOKENS = 96
_REPLAY_TEMPERATURE = 0.7
_MOST_REPLAYS = 512
_CHARACTERS_FOR_A_TITLE = 30
_PASSES = 2
# An adapter starts at zero, and needs some steps to grow however little there is to learn.
_FEWEST_STEPS = 48
_MOST_PASSES = 8

_T = TypeVar("_T")


@dataclass(frozen=True)
class Distill:
    """The `Objective` that moves the Solver towards its own hinted distribution."""

    config: DistillConfig
    control: str

    @property
    def pairs_needed(self) -> int | None:
        return self.config.distill_max_steps * self.config.distill_batch_size or None

    def count_steps(self, pairs: int) -> int:
        config = self.config
        one_pass = pairs / config.distill_batch_size
        enough = max(_PASSES * one_pass, min(_FEWEST_STEPS, _MOST_PASSES * one_pass))
        uncapped = math.ceil(config.distill_num_epochs * one_pass or enough)
        return min(uncapped, config.distill_max_steps or uncapped)

    def trainer(self, context: RoundContext, selection: Selection) -> "DistillTrainer":
        chat, pairs = context.chat, selection.pairs[: self.pairs_needed]
        answers = [
            SequenceGroup(chat.prompt(pair.prompt), (chat.answer_ids(pair.chosen, pair.chosen_ids),)) for pair in pairs
        ]
        teacher_prompts = chosen_prompts(context, self.control, selection)[: len(pairs)]
        # A placebo must not learn the documents by another way.
        config = self.config if self.control == "none" else dataclasses.replace(self.config, reading_share=0.0)
        return DistillTrainer(context, answers, teacher_prompts, config, self.count_steps(len(pairs)))


def passages_per_step(config: DistillConfig) -> int:
    return math.ceil(config.distill_batch_size / _QUESTIONS_PER_PASSAGE)


def count_replays(config: DistillConfig, steps: int) -> int:
    """The general prompts to answer. Each serves twice, or more often in a long run."""
    return min(math.ceil(steps * passages_per_step(config) * REPLAYS_PER_PASSAGE / _PASSES), _MOST_REPLAYS)


def as_reading(passage: Passage, chat: Chat) -> SequenceGroup:
    """A passage as the answer to a request for it."""
    subject = passage.title or f'"{passage.text[:_CHARACTERS_FOR_A_TITLE]}..."'
    return SequenceGroup(chat.prompt(f"Tell me about {subject}."), (chat.answer_ids(passage.text + chat.stop),))


class DistillTrainer:
    """Takes the answers in a new order on each pass, at a learning rate that falls linearly."""

    def __init__(
        self,
        context: RoundContext,
        answers: Sequence[SequenceGroup],
        teacher_prompts: Sequence[Tokens],
        config: DistillConfig,
        num_steps: int,
    ) -> None:
        """Each of the `answers` follows the student's prompt. The teacher sees it after its own."""
        self._context = context
        self._answers = answers
        self._teacher_prompts = teacher_prompts
        self._config = config
        self._batches: list[list[Example]] = []
        self.num_steps = num_steps

    def prepare(self) -> None:
        """Computes all of the teacher's figures, once: the Solver is the teacher only until its first step."""
        config, passages = self._config, self._context.material.passages
        reading_share = config.reading_share if passages else 0.0
        fewer = passages_per_step(config)
        # Each part of the loss has a weight, and so many examples in a step.
        parts: list[tuple[float, int, Iterator[Example]]] = []
        if self.num_steps and reading_share < 1:
            questions = self._with_teacher(self._answers, self._teacher_prompts)
            parts.append((1 - reading_share, config.distill_batch_size, self._in_passes(questions, "questions")))
        if reading_share:
            readings = (Example(as_reading(each, self._context.chat)) for each in self._in_passes(passages, "reading"))
            parts.append((reading_share, fewer, readings))
        if self.num_steps and passages and config.replay_weight:
            replays = self._replay(count_replays(config, self.num_steps))
            parts.append((config.replay_weight, REPLAYS_PER_PASSAGE * fewer, self._in_passes(replays, "replay")))

        size = sum(count for _, count, _ in parts)
        self._batches = [
            [
                dataclasses.replace(example, weight=weight * size / count)
                for weight, count, examples in parts
                for example in itertools.islice(examples, count)
            ]
            for _ in range(self.num_steps)
        ]
        self._context.policy.reset_optimizer()

    def step(self, index: int) -> Metrics:
        learning_rate = self._config.distill_lr * (1 - index / self.num_steps)
        result = self._context.policy.update(
            Role.SOLVER, self._batches[index], DistillLoss(), OptimizerStep(learning_rate)
        )
        return {
            "solver_distill/step": index,
            "solver_distill/lr": learning_rate,
            "distill_loss": result.loss,
            "gradient_norm": result.gradient_norm,
        }

    def _with_teacher(self, answers: Sequence[SequenceGroup], prompts: Sequence[Tokens]) -> list[Example]:
        # In the order of their prompts, so that those with one hint are packed together and share it.
        both = sorted(zip(prompts, answers, strict=True), key=lambda each: each[0])
        groups = [SequenceGroup(prompt, answer.answers) for prompt, answer in both]
        teachers = self._context.policy.top_logprobs(Role.SOLVER, groups)
        return [Example(answer, teacher=top) for (_, answer), (top,) in zip(both, teachers, strict=True)]

    def _replay(self, count: int) -> list[Example]:
        """The Solver's own answers to general prompts. Their teacher has no hint, so they pull it back to itself."""
        context, chat = self._context, self._context.chat
        drawn = draw_prompts(count, np.random.default_rng(context.key("replay/prompts", 0).entropy()))
        prompts = list(map(chat.prompt, filter(chat.fits, drawn)))

        def request(item: int, prompt: Tokens) -> Request:
            max_tokens = min(REPLAY_TOKENS, context.rollouts.probe_max_tokens, chat.context_length - len(prompt))
            return Request(Role.SOLVER, prompt, max_tokens, _REPLAY_TEMPERATURE, context.key("replay", item))

        samples = sample_all(context.policy, itertools.starmap(request, enumerate(prompts)))
        answers = [SequenceGroup(prompt, (sample.token_ids,)) for prompt, sample in zip(prompts, samples, strict=True)]
        return self._with_teacher(answers, prompts)

    def _in_passes(self, items: Sequence[_T], name: str) -> Iterator[_T]:
        """The items without end, shuffled anew for each pass."""
        rng = np.random.default_rng(self._context.key(f"distill/{name}", 0).entropy())
        while items:
            yield from (items[index] for index in rng.permutation(len(items)))
