"""Every program that an execution plan leads to, with arguments that hold only shapes and shardings."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.stages import Traced

from gzero_jax.engine.adapters import stack_for_inference
from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.program import Program
from gzero_jax.engine.sampling import decoding
from gzero_jax.engine.sampling.batches import DecodeBatch, PrefillBatch
from gzero_jax.engine.sampling.cache import empty_cache
from gzero_jax.engine.training import scoring
from gzero_jax.engine.training.objective import Objective
from gzero_jax.engine.training.step import AdamState, StepSizes, adam_step, add_gradient
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.lora import Adapter
from gzero_jax.model.multi_lora import Factors, LoraStack
from gzero_jax.model.projections import adaptable
from gzero_jax.policy import OptimizerStep
from gzero_jax.policy.losses import GrpoLoss
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.scheduling.packing import PackedBatch


class Signature(NamedTuple):
    program: Program[Any, Any]
    mesh_context: MeshContext
    arguments: tuple[Any, ...]

    def trace(self) -> Traced:
        return self.program.trace(self.mesh_context, *self.arguments)


def sampling(
    plan: ExecutionPlan, decoder: Decoder, adapters: Sequence[Adapter], stop_tokens: frozenset[int]
) -> Iterator[Signature]:
    """Prefill, and then decoding at each batch size."""
    mesh_context, shards = plan.replica_context, plan.replica_context.data_shards
    model = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh_context.mesh, x.sharding.spec)),
        (decoder, _stack(plan.mesh_context, plan.memory.architecture, adapters)),
    )
    state = *model, abstract_cache(plan)
    chunk = PrefillBatch.padding(shards, mesh_context.hardware.prefill_chunk, plan.pages_per_sequence)
    yield Signature(decoding.prefill, mesh_context, (*state, chunk))
    for slots in plan.batch_sizes:
        batch = DecodeBatch.idle(shards, slots, plan.pages_per_sequence, plan.draft_window)
        yield Signature(decoding.decode, mesh_context, (stop_tokens, plan.draft_tokens, *state, batch, np.int32(1)))


def scoring_of(plan: ExecutionPlan, decoder: Decoder, adapter: Adapter | None) -> Iterator[Signature]:
    """Scoring at each length, for a role with this adapter. If δ has programs of its own, they come first."""
    for mesh_context in dict.fromkeys([plan.mesh_context.for_delta(decoder.architecture), plan.mesh_context]):
        lora = _stack(mesh_context, plan.memory.architecture, [adapter] if adapter else [])
        for length, packs in plan.pack_shapes.items():
            arguments = decoder, lora, np.int32(0), PackedBatch.padding(packs, length, plan.repeats)
            yield Signature(scoring.score, mesh_context, arguments)


def training_of(plan: ExecutionPlan, decoder: Decoder, adapter: Adapter) -> Iterator[Signature]:
    """The gradient at each length, and then Adam's step."""
    for length, packs in plan.pack_shapes.items():
        objective = Objective.of(GrpoLoss(), [], (packs, length), [], {}, plan.limits.distills)
        batch = PackedBatch.padding(packs, length, plan.repeats), objective
        arguments = length in plan.saved_lengths, decoder, adapter, adapter, *batch
        yield Signature(add_gradient, plan.mesh_context, arguments)
    adam = AdamState(plan.mesh_context.rules("weights").abstract(np.int32(0), ()), adapter, adapter)
    yield Signature(adam_step, plan.mesh_context, (adapter, adam, adapter, StepSizes.of(OptimizerStep(0))))


def abstract_cache(plan: ExecutionPlan) -> Any:
    cache = empty_cache.trace(plan.replica_context, plan.memory.architecture, plan.pages, plan.states).out_info
    return cache.placed(plan.replica_context.rules("weights").abstract)


def _stack(mesh_context: MeshContext, architecture: Architecture, adapters: Sequence[Adapter]) -> LoraStack:
    stack = stack_for_inference.trace(mesh_context, architecture, tuple(adapters)).out_info
    return {
        name: Factors(*map(mesh_context.rules("weights").abstract, stack[name], Factors.axes(fused)))
        for name, fused in adaptable(architecture, mesh_context.tensor).items()
        if name in stack
    }
