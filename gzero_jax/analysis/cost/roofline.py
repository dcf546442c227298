"""The seconds that a batch takes: the slower of arithmetic and weight traffic, plus cache traffic and communication."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from gzero_jax.hardware.machine import Machine
from gzero_jax.pretrained.architecture import Sizes
from gzero_jax.runs.usage import Batch

# Forward, forward again, and backward to the activations. Full training's third is the weights' gradient instead.
_TRAINING_PASSES = 3


class Speeds(NamedTuple):
    """What one chip reaches, per second."""

    bandwidth: float
    flops: float
    training_flops: float
    link: float = math.inf
    hop_seconds: float = 0.0
    overlaps: bool = True
    """Whether it computes while it loads weights. A CPU does one after the other."""


@dataclass(frozen=True)
class Roofline:
    sizes: Sizes
    machine: Machine
    speeds: Speeds

    def seconds(self, batches: Sequence[Batch]) -> dict[str, float]:
        """The seconds that the batches take, keyed by activity."""
        waves: list[list[Batch]] = []
        for batch in (batch for batch in batches if batch.kind == "sampled"):
            if batch.overlaps and waves:
                waves[-1].append(batch)
            else:
                waves.append([batch])
        scoring = (self._forward(batch, self.speeds.flops) for batch in batches if batch.kind == "scored")
        training = (self._forward(batch, self.speeds.training_flops) for batch in batches if batch.kind == "trained")
        return {
            "sampling": sum(map(self._sampling, waves)),
            "scoring": sum(scoring),
            "training": _TRAINING_PASSES * sum(training),
        }

    def _sampling(self, wave: Sequence[Batch]) -> float:
        machine = self.machine
        lengths = _chained(wave)
        attended = sum(map(_attended, wave))
        fitting = (machine.cache_tokens or math.inf) / (attended / lengths.sum())
        slots = min(machine.slots, max(machine.copies, fitting))
        draining = _still_running(lengths, slots)
        full_steps = max(0, lengths.sum() - draining.sum()) / slots
        steps = full_steps * self._step(slots) + np.minimum(draining, 1) @ self._step(draining)
        cache = attended * self.sizes.cached_per_token * machine.weight_bytes / (machine.chips * self.speeds.bandwidth)
        prefill = self._layers(sum(batch.prompt_tokens for batch in wave), self.speeds.flops)
        return float(steps + cache + prefill)

    def _step(self, running: npt.ArrayLike) -> np.ndarray:
        """The seconds of one decode step with this many running sequences, without the cache's traffic."""
        machine, speeds = self.machine, self.speeds
        parameters = (self.sizes.body + self.sizes.head) * machine.copies / machine.chips
        batch = np.maximum(np.divide(running, machine.copies), 1)
        loading = parameters * machine.weight_bytes / speeds.bandwidth
        computing = 2 * parameters * batch / speeds.flops
        chips = machine.chips // machine.copies
        waiting = 2 * self.sizes.layers * 2 * (chips - 1) * speeds.hop_seconds
        roofline = np.maximum(loading, computing) if speeds.overlaps else loading + computing
        return roofline + np.maximum(waiting, batch * self._reducing(chips))

    def _forward(self, batch: Batch, flops: float) -> float:
        machine = self.machine
        sizes = self.sizes
        answers = sum(batch.answers)
        at_once = machine.row_tokens * machine.chips // machine.tensor
        padded = math.ceil((batch.prompt_tokens + answers) / at_once) * at_once
        beyond_layers = 2 * sizes.head * answers + 4 * sizes.layers * sizes.query_width * _attended(batch)
        return self._layers(padded, flops) + beyond_layers / (machine.chips * flops)

    def _layers(self, tokens: int, flops: float) -> float:
        machine = self.machine
        data_shards = machine.chips // machine.tensor
        computing = 2 * self.sizes.body / (machine.tensor * flops)
        # Where a copy is also split across data shards, each pack gathers it while it computes.
        gathered = self.sizes.body * machine.weight_bytes / machine.tensor * (1 - machine.copies / data_shards)
        gathering = gathered / self.speeds.link / machine.row_tokens
        return tokens / data_shards * (max(computing, gathering) + self._reducing(machine.tensor))

    def _reducing(self, chips: int) -> float:
        """The seconds of one token's two all-reduces in every layer."""
        sent = 2 * self.sizes.width * self.machine.activation_bytes * (chips - 1) / chips
        return 2 * self.sizes.layers * sent / self.speeds.link


def _attended(batch: Batch) -> float:
    """The tokens that each answer token attends to, summed over the batch."""
    answers = np.asarray(batch.answers, float)
    return float(answers @ (batch.prompts + answers / 2))


def _chained(wave: Sequence[Batch]) -> np.ndarray:
    """The time that each slot is busy, in tokens. A sample that starts as another ends counts as part of it."""
    lengths = np.zeros(max(len(batch.answers) for batch in wave), int)
    for index, batch in enumerate(wave):
        lengths[np.random.default_rng(index).permutation(len(lengths))[: len(batch.answers)]] += batch.answers
    return lengths


def _still_running(lengths: np.ndarray, slots: float) -> np.ndarray:
    """The expected count of sequences at each step after the queue has emptied: the wait for the longest.

    At that moment the slots hold sequences in proportion to their length, each at a random point of its way.
    """
    longer = np.cumsum(np.bincount(lengths)[:0:-1])[::-1]
    if len(lengths) <= slots:
        return longer
    return np.minimum(longer, slots * np.cumsum(longer[::-1])[::-1] / lengths.sum())
