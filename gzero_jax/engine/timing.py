"""The seconds of each compiled program, the work that it does in them, and the memory that it leaves used."""

import dataclasses
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax

from gzero_jax.engine.compile_clock import compile_seconds
from gzero_jax.engine.layout import Layout
from gzero_jax.engine.scheduler import MAX_STEPS
from gzero_jax.engine.tracing import Tracer

_T = TypeVar("_T")


class Timer(Tracer):
    """Waits for every program, so that none hides behind another."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        """Of each call of each program, without compilation."""

    def call(self, name: str, program: Callable[..., _T], *arguments: Any) -> _T:
        jax.block_until_ready(arguments)
        started = time.perf_counter() - compile_seconds()
        result = jax.block_until_ready(super().call(name, program, *arguments))
        self.seconds[name].append(time.perf_counter() - compile_seconds() - started)
        return result


class Step(NamedTuple):
    """The least work of one step, over all devices. LoRA, attention's products and recomputation do not count."""

    program: str
    """As `Timer` knows it."""
    steps_per_call: int
    tokens: int
    flops: float
    bytes_read: float
    estimated_peak: int
    """On one device."""

    @classmethod
    def decoding(cls, layout: Layout, sequences: int, context: int) -> "Step":
        sizes, machine = layout.footprint.architecture.sizes, layout.machine
        values = (sizes.body + sizes.head) * machine.copies + sequences * context * sizes.cached_per_token
        estimate = dataclasses.replace(layout, prefill_lengths=layout.prefill_lengths[:2]).estimate()
        flops, peak = 2 * (sizes.body + sizes.head) * sequences, max(estimate["prefill"], estimate["decode"])
        return cls("decode", MAX_STEPS, sequences, flops, values * machine.weight_bytes, peak)

    @classmethod
    def packed(cls, layout: Layout, answer_tokens: int, trains: bool) -> "Step":
        """A full row of the shortest length in each lane, with this many answer tokens."""
        sizes, machine, lanes = layout.footprint.architecture.sizes, layout.machine, layout.target.lanes
        passes, row = 2 if trains else 1, layout.row_lengths[0]
        flops = 2 * (sizes.body * row + sizes.head * answer_tokens) * lanes
        read = (sizes.body + sizes.head) * machine.weight_bytes * lanes
        peak = dataclasses.replace(layout, row_lengths=(row,)).estimate()["train" if trains else "score"]
        return cls("training" if trains else "scoring", 1, row * lanes, passes * flops, passes * read, peak)


def peak_memory(layout: Layout) -> int:
    """The most bytes that a device has held so far. CPU devices get equal shares of the whole process's."""
    devices = layout.target.mesh.local_devices
    if devices[0].platform != "cpu":
        return max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in devices)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit // len(devices)
