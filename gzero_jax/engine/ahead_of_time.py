"""A run's programs, compiled for an accelerator that need not be here."""

import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.stages import Compiled

from gzero_jax.engine import signatures
from gzero_jax.engine.adapters import place_adapter
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.signatures import Signature
from gzero_jax.errors import UserError, first_line, is_out_of_memory
from gzero_jax.hardware.accelerators import Slice
from gzero_jax.model.lora import factor_shapes
from gzero_jax.model.weights import abstract_decoder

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


def programs(
    plan: ExecutionPlan, stop_tokens: frozenset[int] = frozenset({0}), adapters: int = 2
) -> dict[str, list[Signature]]:
    """A run's programs at each of their shapes, ascending, under the names that `ExecutionPlan.resident_bytes` has.

    Prefill and decoding serve this many `adapters`.
    """
    architecture = plan.memory.architecture
    decoder = abstract_decoder(architecture, plan.weight_layout())
    factors: dict[str, Any] = {
        name: [
            jax.ShapeDtypeStruct(shape, jnp.float32) for shape in factor_shapes(architecture, name, plan.memory.rank)
        ]
        for name in architecture.matrices
    }
    adapter = place_adapter(plan.mesh_context.rules("weights").abstract, factors, scale=1.0)
    prefill, *decode = signatures.sampling(plan, decoder, [adapter] * adapters, stop_tokens)
    *train, adam = signatures.training_of(plan, decoder, adapter)
    score = list(signatures.scoring_of(plan, decoder, adapter))
    return {"prefill": [prefill], "decode": decode, "score": score, "train": train, "adam": [adam]}


def compiled_peak_bytes(plan: ExecutionPlan, name: str, stop_tokens: frozenset[int]) -> int | None:
    """A program's peak on one chip, with all that stays resident beside it. None if the compiler refuses it."""
    # A short pack can need the most, where it is fully sharded or its projections are saved.
    shapes = programs(plan, stop_tokens)[name][-1 if name == "decode" else 0 :]
    try:
        return max(peak_bytes(plan, name, each.trace().lower().compile()) for each in shapes)
    except jax.errors.JaxRuntimeError as error:
        if is_out_of_memory(error):
            return None
        raise


def peak_bytes(plan: ExecutionPlan, name: str, program: Compiled) -> int:
    """What stays resident beside the named program, and what the compiler adds for this shape of it."""
    memory: Any = program.memory_analysis()
    arguments = memory.argument_size_in_bytes
    made = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    working = max(made, memory.peak_memory_in_bytes - arguments) + memory.generated_code_size_in_bytes
    return max(plan.resident_bytes()[name], arguments - plan.memory.tied_head) + working
