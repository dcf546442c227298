"""Scoring, training and decoding on random tokens, at sizes that fill the layout's programs exactly."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.engine.scheduler import MAX_STEPS, PAGE
from gzero_jax.engine.timing import Step, Timer, peak_memory
from gzero_jax.model.lora import fresh_factors
from gzero_jax.policy import Exchange, Key, LogProbs, Preference, Request, Role, Tokens, Update, sample_all
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.progress import say
from gzero_jax.runs.ledger import Entry
from gzero_jax.runs.stopwatch import Stopwatch
from gzero_jax.runs.tally import Tally

# A program's first call is slow even once it is compiled, so each gets at least two.
_CALLS = 2
_ANSWER_TOKENS = _CALLS * MAX_STEPS
SHORTEST_SEQUENCE = _ANSWER_TOKENS + 2 * PAGE
"""The layout has to allow this many tokens."""
_BETA, _RATE = 2.0, 1e-4


def random_adapter(architecture: Architecture, rank: int) -> PeftAdapter:
    """A fresh adapter is zero, and would hide a fault in LoRA."""
    random = np.random.default_rng(0)
    factors = {
        name: (a, random.standard_normal(b.shape, np.float32) * np.float32(0.05 * rank**-0.5))
        for name, (a, b) in fresh_factors(architecture, rank, random).items()
    }
    return PeftAdapter(factors, scale=1.0, fingerprint="random")


class Work:
    def __init__(self, policy: JaxPolicy, timer: Timer, longest_sequence: int) -> None:
        self._policy, self._timer, self._layout = policy, timer, policy.layout
        self._random = np.random.default_rng(0)
        # A prompt ends inside a page, so that its answer crosses into the next.
        self._prompt_tokens = min(self._layout.row_lengths[0] // 4, longest_sequence - _ANSWER_TOKENS - PAGE) - 3
        self.figures: dict[str, dict[str, Any]] = {}
        self.entries: list[Entry] = []

    def score(self) -> list[Preference]:
        """Pairs that each fill a row."""
        row = self._layout.row_lengths[0]
        answer = 3 * row // 8
        pairs = [
            Exchange(self._tokens(row - 2 * answer + 1), (self._tokens(answer), self._tokens(answer)))
            for _ in range(_CALLS * self._layout.target.lanes)
        ]
        with self._measuring("scoring", "scoring", Step.packed(self._layout, 2 * answer, trains=False)) as tally:
            tally.add("scored", Role.SOLVER, pairs)
            return list(map(Preference, pairs, self._policy.score(Role.SOLVER, pairs)))

    def train(self, preferences: list[Preference]) -> list[Update]:
        """Two steps on the same pairs."""
        pairs = [preference.exchange for preference in preferences]
        step, updates = Step.packed(self._layout, sum(map(len, pairs[0].answers)), trains=True), []
        with self._measuring("training", "training", step) as tally:
            for _ in range(2):
                tally.add("trained", Role.SOLVER, pairs)
                updates.append(self._policy.dpo_update(Role.SOLVER, preferences, _BETA, _RATE))
        return updates

    def decode(self, name: str, batch_size: int) -> list[tuple[Exchange, LogProbs]]:
        """`batch_size` sequences in each lane, or as many as the cache holds. They all end at the same step."""
        layout, length = self._layout, self._prompt_tokens + _ANSWER_TOKENS
        fitting = max(1, (layout.pages - 1) // (math.ceil(length / PAGE) + 1))
        requests = [
            Request(Role.SOLVER, self._tokens(self._prompt_tokens), _ANSWER_TOKENS, 1.0, Key(0, 0, name, item))
            for item in range(min(batch_size, fitting) * layout.target.lanes)
        ]
        with self._measuring(name, "sampling", Step.decoding(layout, len(requests), length - MAX_STEPS // 2)) as tally:
            samples = sample_all(self._policy, requests)
            exchanges = [Exchange(r.prompt, (sample.token_ids,)) for r, sample in zip(requests, samples, strict=True)]
            tally.add("sampled", Role.SOLVER, exchanges)
        return [(exchange, sample.logprobs) for exchange, sample in zip(exchanges, samples, strict=True)]

    def _tokens(self, count: int) -> Tokens:
        return tuple(self._random.integers(self._layout.footprint.architecture.vocab, size=count).tolist())

    @contextlib.contextmanager
    def _measuring(self, name: str, activity: str, step: Step) -> Iterator[Tally]:
        watch, tally = Stopwatch(self._policy.compile_seconds), Tally()
        self._timer.seconds.clear()
        with watch.timing(activity):
            yield tally
        self.entries.append(entry := Entry(1, name, self._policy.machine, watch.read(), tally))
        seconds = min(self._timer.seconds[step.program][1:]) / step.steps_per_call
        self.figures[name] = {
            "tokens_per_step": step.tokens,
            "step_seconds": seconds,
            "tokens_per_second": step.tokens / seconds,
            "bytes_per_second": step.bytes_read / seconds,
            "flop_per_second": step.flops / seconds,
            "compile_seconds": entry.seconds["compiling"],
            "peak_bytes": peak_memory(self._layout),
            "estimated_peak_bytes": max(
                [step.estimated_peak, *(f["estimated_peak_bytes"] for f in self.figures.values())]
            ),
        }
        say(f"{name}: {1000 * seconds:,.1f} ms a step, after {entry.seconds['compiling']:.0f} s of compilation")
