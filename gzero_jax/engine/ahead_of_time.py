"""A run's programs, compiled for a TPU slice that is not here."""

import os
from collections import deque
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.stages import Traced

from gzero_jax.engine.attention import sharded
from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.sampling import decoding
from gzero_jax.engine.sampling.scheduler import PrefillBatch
from gzero_jax.engine.training import scoring
from gzero_jax.engine.training.objective import Objective
from gzero_jax.engine.training.packing import pack
from gzero_jax.engine.training.step import AdamState, StepSizes, adam_step, add_gradient
from gzero_jax.errors import UserError, first_line, is_out_of_memory
from gzero_jax.hardware.slices import Slice
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.lora import Adapter, Axes, Lora, factor_axes, factor_shapes
from gzero_jax.model.weights import abstract_decoder
from gzero_jax.policy import Example, OptimizerStep, Request, RngKey, Role, SequenceGroup
from gzero_jax.policy.losses import GrpoLoss
from gzero_jax.pretrained.architecture import MATRIX_AXES

# Without these, libtpu would ask the cloud's metadata server which slice it is on.
_OFF_THE_CLOUD = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}


def absent_devices(wanted: Slice) -> list[jax.Device]:
    os.environ.update(_OFF_THE_CLOUD, ALLOW_MULTIPLE_LIBTPU_LOAD="1")  # Its lock guards chips, and none is used.
    jax.config.update("jax_platforms", "cpu")
    options: dict[str, Any] = {"chips_per_host_bounds": wanted.host_bounds}
    if wanted.chip.name == "v4":
        options["chip_config_name"] = "megacore"
    try:
        return topologies.get_topology_desc(f"{wanted.chip.name}:{wanted.topology}", "tpu", **options).devices
    except RuntimeError as error:
        raise UserError(f"libtpu did not start ({first_line(error)}). Try --estimate.") from None


def trace(plan: ExecutionPlan, name: str, stop_tokens: frozenset[int] = frozenset({0}), adapters: int = 2) -> Traced:
    """Traces a program that `ExecutionPlan.resident_bytes` names, at its largest shape.

    Prefill and decoding serve this many `adapters`.
    """
    mesh_context = plan.replica_context if name in ("prefill", "decode") else plan.mesh_context
    shards = mesh_context.data_shards
    decoder, adapter = abstract_model(plan, mesh_context)
    if name == "prefill":
        batch = PrefillBatch(*np.zeros((len(PrefillBatch._fields), shards, plan.prefill_lengths[-1]), np.int32))
        return decoding.prefill.trace(mesh_context, decoder, (adapter,) * adapters, abstract_cache(plan), batch)
    if name == "decode":
        requests = (Request(Role.SOLVER, (0,), 1, 1.0, RngKey(0, 0, "", item)) for item in range(plan.slots))
        scheduler = plan.scheduler(deque(requests), Role)
        scheduler.admit()
        _, scheduled = scheduler.schedule()
        full = jax.tree.map(lambda x: np.zeros((shards, plan.batch_sizes[-1], *x.shape[2:]), x.dtype), scheduled)
        state = decoder, (adapter,) * adapters, abstract_cache(plan)
        return decoding.decode.trace(mesh_context, stop_tokens, *state, full, np.int32(1))
    if name == "adam":
        adam = AdamState(_abstract(mesh_context, (), (), jnp.int32), adapter, adapter)
        return adam_step.trace(mesh_context, adapter, adam, adapter, StepSizes.of(OptimizerStep(0)))
    example = Example(SequenceGroup((0,), ((0,),)), (np.zeros(1, np.float32),))
    (longest,) = pack([example.group], shards, plan.pack_lengths[-1:])
    if name == "score":
        return scoring.score.trace(mesh_context, decoder, (adapter,), longest.packed)
    save = plan.saves_projections(plan.pack_lengths[-1])
    objective = Objective.of(GrpoLoss(), [example], longest)
    return add_gradient.trace(mesh_context, save, decoder, adapter, adapter, longest.packed, objective)


def compiled_peak_bytes(plan: ExecutionPlan, name: str, stop_tokens: frozenset[int]) -> int | None:
    """A program's peak on one chip, with all that stays resident beside it. None if the compiler refuses it."""
    try:
        memory: Any = trace(plan, name, stop_tokens).lower().compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if is_out_of_memory(error):
            return None
        raise
    arguments = memory.argument_size_in_bytes
    own = arguments + memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    beside = max(0, plan.resident_bytes()[name] - arguments)
    return max(own, memory.peak_memory_in_bytes) + memory.generated_code_size_in_bytes + beside


def abstract_model(plan: ExecutionPlan, mesh_context: MeshContext) -> tuple[Decoder, Adapter]:
    architecture, rank = plan.memory.architecture, plan.memory.rank
    adapter = {}
    for name in MATRIX_AXES:
        factors = zip(factor_axes(name), factor_shapes(architecture, name, rank), strict=True)
        a, b = (_abstract(mesh_context, axes, shape, jnp.float32) for axes, shape in factors)
        adapter[name] = Lora(a, b, 1.0)
    return abstract_decoder(architecture, mesh_context.dtype, mesh_context.rules("weights").place), adapter


def abstract_cache(plan: ExecutionPlan) -> Any:
    cache = decoding.empty_cache.eval_shape(plan.replica_context, plan.memory.architecture, plan.pages)
    return jax.tree.map(
        lambda store: _abstract(plan.replica_context, sharded.CACHE_AXES, store.shape, store.dtype), cache
    )


def _abstract(mesh_context: MeshContext, axes: Axes, shape: tuple[int, ...], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=mesh_context.rules("weights").place(axes, shape))
