"""The seconds that work takes: the slower of arithmetic and weight traffic, plus cache traffic and communication."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gzero_jax.hardware.machine import Machine
from gzero_jax.policy import Role
from gzero_jax.pretrained.sizes import Sizes
from gzero_jax.pricing.decoding import Decoding, Histogram
from gzero_jax.pricing.workload import StageWork
from gzero_jax.runs.accounting.usage import Batch
from gzero_jax.runs.stages import GRPO, PAIRS, POOL, SOLVER

# Forward, forward again, and backward to the activations. Full training's third is the weights' gradient instead.
_TRAINING_PASSES = 3
# The chunked delta rule's multiplications for a token, over the size of the state: 5, each six times for float32.
_RECURRENCE_PRODUCTS = 30
_UNFOLDED = 1.5
BFLOAT16 = 2


class Speeds(NamedTuple):
    """What one chip reaches, per second."""

    bandwidth: float
    flops: float
    training_flops: float
    link: float = math.inf
    hop_seconds: float = 0.0
    overlaps: bool = True
    """Whether it computes while it loads weights. A CPU does one after the other."""
    dispatch_seconds: float = 0.0
    """What the host takes between two dispatches of decode steps."""
    reads_int8: bool = True
    """Whether quantised weights are multiplied as they are read. Otherwise they are widened first, and save no time."""


@dataclass(frozen=True)
class Roofline:
    sizes: Sizes
    machine: Machine
    speeds: Speeds

    def seconds(self, work: StageWork, histogram: Histogram) -> dict[str, float]:
        """The seconds of one repeat of a stage, keyed by activity."""
        speeds, batches = self.speeds, work.batches
        scoring = (self._forward(batch, speeds.flops) for batch in batches if batch.kind == "scored")
        training = (self._forward(batch, speeds.training_flops) for batch in batches if batch.kind == "trained")
        is_coarse = self.sizes.experts and self.machine.weight_bytes == BFLOAT16
        scoring_passes = work.delta_passes if is_coarse and work.stage in (GRPO.name, POOL.name) else 1
        return {
            "sampling": sum(
                self._sampling(size, decoding, self._adapters(work)) for size, decoding in histogram.items()
            ),
            "scoring": work.times * scoring_passes * sum(scoring),
            "training": work.times * _TRAINING_PASSES * sum(training),
        }

    def _adapters(self, work: StageWork) -> int:
        """The adapters that a decode step reads. Until its first DPO, the Solver is the base model."""
        machine = self.machine
        is_trained = work.round > (work.stage in (GRPO.name, POOL.name, PAIRS.name, SOLVER.name))
        in_use = is_trained * machine.runs
        return in_use if in_use <= 1 and machine.skips_unused_lora else len(Role) * machine.runs

    def _sampling(self, batch_size: int, decoding: Decoding, adapters: int) -> float:
        sizes, machine, speeds = self.sizes, self.machine, self.speeds
        steps = decoding.steps * self._step(batch_size, adapters)
        cache_bytes = decoding.cache_reads * sizes.cached_per_token * machine.weight_bytes
        cache = (cache_bytes + decoding.sampled * sizes.state_traffic) / (machine.tensor * speeds.bandwidth)
        prefill = decoding.prefilled * self._token(machine.tensor, machine.prefill_chunk, speeds.flops)
        return steps + cache + prefill + decoding.dispatches * speeds.dispatch_seconds

    def _step(self, batch_size: int, adapters: int) -> float:
        """The seconds of one decode step, without the cache's traffic. Idle slots cost what busy ones do."""
        sizes, machine, speeds = self.sizes, self.machine, self.speeds
        unquantised = sizes.head + adapters * machine.adapter_parameters
        matrix_bytes = (speeds.reads_int8 and machine.matrix_bytes) or machine.weight_bytes
        chips = machine.chips // machine.copies
        slots = batch_size * chips // machine.tensor
        bytes_read = sizes.read_by(slots) * matrix_bytes + unquantised * machine.weight_bytes
        loading = bytes_read / (chips * speeds.bandwidth)
        computing = 2 * (sizes.active + unquantised) * slots / (chips * speeds.flops)
        waiting = 2 * sizes.layers * 2 * (chips - 1) * speeds.hop_seconds
        roofline = max(loading, computing) if speeds.overlaps else loading + computing
        return roofline + max(waiting, slots * self._reducing(chips))

    def _forward(self, batch: Batch, flops: float) -> float:
        machine = self.machine
        sizes = self.sizes
        answers = float(np.sum(batch.answers))
        attended = np.dot(batch.answers, batch.prompts + np.divide(batch.answers, 2))
        tensor = 1 if machine.fully_sharded else machine.tensor
        # A recurrence unfolds a pack into plain sequences, whose length limits what the pack can share.
        tokens = max(batch.prompt_tokens + answers, (np.sum(batch.prompts) + answers) / _UNFOLDED if sizes.state else 0)
        packs = math.ceil(tokens / (machine.row_tokens * machine.chips // tensor))
        beyond_layers = 2 * sizes.head * answers + 4 * sizes.attention_layers * sizes.query_width * attended
        layers = packs * machine.row_tokens * self._token(tensor, machine.row_tokens, flops)
        return layers + beyond_layers / (machine.chips * flops)

    def _token(self, tensor: int, row_tokens: int, flops: float) -> float:
        """The seconds in the layers for one token of a row that `tensor` chips share."""
        sizes, machine, speeds = self.sizes, self.machine, self.speeds
        chips, matrix_bytes = machine.chips // machine.copies, machine.matrix_bytes or machine.weight_bytes
        recurrence = _RECURRENCE_PRODUCTS * sizes.state
        computing = 2 * (sizes.active + recurrence + machine.adapter_parameters) / (tensor * flops)
        # Where a copy is split over more chips than that, each row gathers it while it computes. Experts stay put.
        gathered = (sizes.body - sizes.experts) * matrix_bytes / tensor * (1 - tensor / chips)
        seconds = max(computing, gathered / speeds.link / row_tokens) + self._reducing(tensor)
        if sizes.experts:
            # Each expert sees few of the tokens, so reading it counts. All of a copy's rows go to all of its chips.
            seconds += sizes.experts * matrix_bytes / (chips * speeds.bandwidth * row_tokens)
            seconds += (chips // tensor * self._reducing(chips) - self._reducing(tensor)) / 2
        return seconds

    def _reducing(self, chips: int) -> float:
        """The seconds of one token's two all-reduces in every layer."""
        sent = 2 * self.sizes.width * self.machine.activation_bytes * (chips - 1) / chips
        return 2 * self.sizes.layers * sent / self.speeds.link
