"""Scoring, training and decoding on random tokens, at sizes that fill the compiled programs exactly."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gzero_jax.check.timing import StepCost, Timer, peak_memory
from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.io.progress import say
from gzero_jax.model.lora import fresh_factors
from gzero_jax.policy import (
    Example,
    LogProbs,
    OptimizerStep,
    Request,
    RngKey,
    Role,
    SequenceGroup,
    Tokens,
    UpdateResult,
    sample_all,
)
from gzero_jax.policy.losses import DpoLoss
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.accounting.stopwatch import Stopwatch
from gzero_jax.runs.accounting.usage import TokenUsage
from gzero_jax.scheduling.block_manager import MAX_DECODE_STEPS, PAGE_SIZE

# A program's first call is slow even once it is compiled, so each gets at least two.
_CALLS = 2
_ANSWER_TOKENS = _CALLS * MAX_DECODE_STEPS
SHORTEST_SEQUENCE = _ANSWER_TOKENS + 2 * PAGE_SIZE
"""The fewest tokens of a sequence that the execution plan has to allow."""
_BETA = 2.0
_LEARNING_RATE = 1e-4


def random_adapter(architecture: Architecture, rank: int) -> PeftAdapter:
    """An adapter with both factors random. A fresh one is zero, and would hide a fault in LoRA."""
    random = np.random.default_rng(0)
    factors = {
        name: (a, random.standard_normal(b.shape, np.float32) * np.float32(0.05 * rank**-0.5))
        for name, (a, b) in fresh_factors(architecture, rank, random).items()
    }
    return PeftAdapter(factors, scale=1.0, fingerprint="random")


class Measurements:
    def __init__(self, policy: JaxPolicy, timer: Timer, longest_sequence: int) -> None:
        self._policy = policy
        self._timer = timer
        self._plan = policy.plan
        self._random = np.random.default_rng(0)
        # A prompt ends inside a page, so that its answer crosses into the next.
        self._prompt_tokens = min(self._plan.pack_lengths[0] // 4, longest_sequence - _ANSWER_TOKENS - PAGE_SIZE) - 3
        self.figures: dict[str, dict[str, Any]] = {}
        self.entries: list[LedgerEntry] = []

    def score(self) -> list[Example]:
        """Scores pairs that each fill a packed sequence."""
        pack_length = self._plan.pack_lengths[0]
        answer = 3 * pack_length // 8
        pairs = [
            SequenceGroup(self._tokens(pack_length - 2 * answer + 1), (self._tokens(answer), self._tokens(answer)))
            for _ in range(_CALLS * self._plan.pack_shapes[pack_length])
        ]
        with self._measuring("scoring", "scoring", StepCost.packed(self._plan, 2 * answer, trains=False)) as usage:
            usage.add("scored", Role.SOLVER, pairs)
            return list(map(Example, pairs, self._policy.score(Role.SOLVER, pairs)))

    def train(self, examples: list[Example]) -> list[UpdateResult]:
        """Takes two DPO steps on the same pairs."""
        pairs = [example.group for example in examples]
        step = StepCost.packed(self._plan, sum(map(len, pairs[0].answers)), trains=True)
        updates = []
        with self._measuring("training", "training", step) as usage:
            for _ in range(2):
                usage.add("trained", Role.SOLVER, pairs)
                updates.append(
                    self._policy.update(Role.SOLVER, examples, DpoLoss(_BETA), OptimizerStep(_LEARNING_RATE))
                )
        return updates

    def decode(self, name: str, batch_size: int) -> list[tuple[SequenceGroup, LogProbs]]:
        """Samples `batch_size` sequences on each data shard, or as many as the cache holds.

        All end at the same step.
        """
        plan = self._plan
        length = self._prompt_tokens + _ANSWER_TOKENS
        fitting = max(1, (plan.pages - 1) // (math.ceil(length / PAGE_SIZE) + 1))
        requests = [
            Request(Role.SOLVER, self._tokens(self._prompt_tokens), _ANSWER_TOKENS, 1.0, RngKey(0, 0, name, item))
            for item in range(min(batch_size, fitting) * plan.mesh_context.data_shards)
        ]
        with self._measuring(
            name, "sampling", StepCost.decoding(plan, len(requests), length - MAX_DECODE_STEPS // 2)
        ) as usage:
            samples = sample_all(self._policy, requests)
            groups = [SequenceGroup(r.prompt, (sample.token_ids,)) for r, sample in zip(requests, samples, strict=True)]
            usage.add("sampled", Role.SOLVER, groups)
        return [(group, sample.logprobs) for group, sample in zip(groups, samples, strict=True)]

    def _tokens(self, count: int) -> Tokens:
        return tuple(self._random.integers(self._plan.memory.architecture.vocab_size, size=count).tolist())

    @contextlib.contextmanager
    def _measuring(self, name: str, activity: str, step: StepCost) -> Iterator[TokenUsage]:
        stopwatch = Stopwatch(self._policy.counters)
        usage = TokenUsage()
        self._timer.seconds.clear()
        with stopwatch.timing(activity):
            yield usage
        entry = LedgerEntry(1, name, self._policy.machine, stopwatch.read(), usage, stopwatch.decode_steps)
        self.entries.append(entry)
        seconds = min(self._timer.seconds[step.program][1:])
        self.figures[name] = {
            "tokens_per_step": step.tokens,
            "step_seconds": seconds,
            "tokens_per_second": step.tokens / seconds,
            "bytes_per_second": step.bytes_read / seconds,
            "flop_per_second": step.flops / seconds,
            "compile_seconds": entry.seconds["compiling"],
            "peak_bytes": peak_memory(self._plan),
            "estimated_peak_bytes": max(
                [step.estimated_peak, *(f["estimated_peak_bytes"] for f in self.figures.values())]
            ),
        }
        say(f"{name}: {1000 * seconds:,.1f} ms a step, after {entry.seconds['compiling']:.0f} s of compilation")
