"""The seconds that work takes: the slower of arithmetic and weight traffic, plus cache traffic and communication."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gzero_jax.cost.replay import Step, Trace
from gzero_jax.cost.work import StageWork
from gzero_jax.hardware.machine import Machine
from gzero_jax.policy import Role
from gzero_jax.pretrained.sizes import Sizes
from gzero_jax.runs.accounting.usage import Batch

# Forward, forward again, and backward to the activations. Full training's third is the weights' gradient instead.
_TRAINING_PASSES = 3
# The chunked delta rule's multiplications for a token, over the size of the state: 5, each six times for float32.
_RECURRENCE_PRODUCTS = 30
_UNFOLDED = 1.5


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

    def seconds(self, work: StageWork, trace: Trace) -> dict[str, float]:
        """The seconds of one repeat of a stage, keyed by activity. `trace` is the replay of its sampling."""
        speeds, batches = self.speeds, work.batches
        scoring = (self._forward(batch, speeds.flops) for batch in batches if batch.kind == "scored")
        training = (self._forward(batch, speeds.training_flops) for batch in batches if batch.kind == "trained")
        return {
            "sampling": self._sampling(work, trace),
            "scoring": work.times * sum(scoring),
            "training": work.times * _TRAINING_PASSES * sum(training),
        }

    def _sampling(self, work: StageWork, trace: Trace) -> float:
        machine, speeds = self.machine, self.speeds
        steps = sum(count * self._step(step, work) for step, count in trace.steps.items())
        cached = trace.attended * self.sizes.cached_per_token * machine.weight_bytes
        cache = (cached + trace.sampled * self.sizes.state_traffic) / (machine.tensor * speeds.bandwidth)
        prefill = trace.prefilled * self._token(machine.tensor, machine.prefill_chunk, speeds.flops)
        return steps + cache + prefill + trace.dispatches * speeds.dispatch_seconds

    def _step(self, step: Step, work: StageWork) -> float:
        """The seconds of one decode step, without the cache's traffic. Idle slots cost what busy ones do."""
        sizes, machine, speeds = self.sizes, self.machine, self.speeds
        in_use = sum(runs for role, runs in zip(Role, step.runs_by_role, strict=True) if work.has_adapter(role))
        adapters = in_use if in_use <= 1 and machine.skips_unused_lora else len(Role) * machine.runs
        unquantised = sizes.head + adapters * machine.adapter_parameters
        matrix_bytes = (speeds.reads_int8 and machine.matrix_bytes) or machine.weight_bytes
        chips = machine.chips // machine.copies
        slots = step.batch_size * chips // machine.tensor
        loading = (sizes.read_by(slots) * matrix_bytes + unquantised * machine.weight_bytes) / (
            chips * speeds.bandwidth
        )
        computing = 2 * (sizes.active + unquantised) * slots / (chips * speeds.flops)
        waiting = 2 * sizes.layers * 2 * (chips - 1) * speeds.hop_seconds
        roofline = max(loading, computing) if speeds.overlaps else loading + computing
        return roofline + max(waiting, slots * self._reducing(chips))

    def _forward(self, batch: Batch, flops: float) -> float:
        machine = self.machine
        sizes = self.sizes
        answers = sum(batch.answers)
        tensor = 1 if machine.fully_sharded else machine.tensor
        # A recurrence unfolds a pack into plain sequences, whose length limits what the pack can share.
        tokens = max(batch.prompt_tokens + answers, (sum(batch.prompts) + answers) / _UNFOLDED if sizes.state else 0)
        packs = math.ceil(tokens / (machine.row_tokens * machine.chips // tensor))
        beyond_layers = 2 * sizes.head * answers + 4 * sizes.attention_layers * sizes.query_width * _attended(batch)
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


def _attended(batch: Batch) -> float:
    """The tokens that each answer token attends to, summed over the batch."""
    answers = np.asarray(batch.answers, float)
    return float(answers @ (batch.prompts + answers / 2))
