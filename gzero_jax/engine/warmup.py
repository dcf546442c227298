"""Compiling a command's programs in threads while its weights load, so that no chip waits for one later."""

import concurrent.futures
import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import jax

from gzero_jax.engine import signatures
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.program import drop_programs_if_many
from gzero_jax.engine.signatures import Signature
from gzero_jax.io.progress import say
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.lora import Adapter
from gzero_jax.policy import Role


def early_programs(
    plan: ExecutionPlan,
    decoder: Decoder,
    adapters: Mapping[Role, Adapter],
    trained: Collection[Role],
    stop_tokens: frozenset[int],
) -> list[Signature]:
    """The large programs to compile before the work starts, the slowest first.

    On an accelerator, that is all that work within the plan's limits can lead to. A CPU has no cores to spare for
    those that may never be used, so it compiles early only for training, and only the shortest packs.
    """
    if plan.mesh_context.hardware.platform == "cpu":
        if not trained:
            return []
        plan = dataclasses.replace(plan, pack_lengths=plan.pack_lengths[:1])
    needed: list[Signature] = []
    if plan.limits.scored:
        scored = {_shape_of(adapters.get(role)): role for role in (*trained, Role.SOLVER)}.values()
        for role in {_shape_of(adapters[role]): role for role in trained}.values():
            needed += signatures.training_of(plan, decoder, adapters[role])
        for role in scored:
            needed += signatures.scoring_of(plan, decoder, adapters.get(role))
    if plan.limits.sampled:
        needed += signatures.sampling(plan, decoder, list(adapters.values()) * plan.limits.runs, stop_tokens)
    return needed


def _shape_of(adapter: Adapter | None) -> object:
    """What tells two adapters' programs apart."""
    return jax.tree.structure(adapter), tuple(factor.shape for factor in jax.tree.leaves(adapter))


@contextlib.contextmanager
def compiling_meanwhile(programs: list[Signature]) -> Iterator[None]:
    """Compiles the programs while the block runs, and waits for them at its end. `jax.jit` then finds them."""
    drop_programs_if_many()
    if not programs:
        yield
        return
    with _threads_unless_they_crashed(programs[0].mesh_context.hardware.platform) as count:
        threads = concurrent.futures.ThreadPoolExecutor(count, "compiling")
        try:
            compiled = threads.map(_compile, programs)
            yield
            list(compiled)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def _compile(signature: Signature) -> None:
    signature.trace().lower().compile()


@contextlib.contextmanager
def _threads_unless_they_crashed(platform: str) -> Iterator[int]:
    """libtpu has crashed on two compilations at once. A file that outlives such a crash warns the next start."""
    if platform != "tpu":
        yield os.cpu_count() or 1
        return
    marker = Path(tempfile.gettempdir(), f"gzero-compiling-{os.getuid()}")
    has_crashed = marker.exists()
    if has_crashed:
        say("Note: an earlier start ended while it was compiling, so this one compiles one program at a time.")
    marker.touch()
    try:
        yield 1 if has_crashed else os.cpu_count() or 1
    finally:
        marker.unlink(missing_ok=True)
