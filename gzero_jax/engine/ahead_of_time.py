"""A run's programs, compiled for a TPU slice that is not here."""

import os
from collections import deque
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.stages import Traced

from gzero_jax.engine import attention, decoding, objectives, scoring, training
from gzero_jax.engine.layout import Layout, Target
from gzero_jax.engine.packing import pack
from gzero_jax.engine.scheduler import Prefill
from gzero_jax.errors import UserError, first_line, is_out_of_memory
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.lora import Adapter, Axes, Lora, factor_axes, factor_shapes
from gzero_jax.model.weights import abstract_decoder
from gzero_jax.policy import UNRESTRAINED, Exchange, Key, Request, Role
from gzero_jax.pretrained.architecture import MATRIX_AXES
from gzero_jax.slices import Slice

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


def trace(layout: Layout, name: str, stop_tokens: frozenset[int] = frozenset({0}), adapters: int = 2) -> Traced:
    """One of the programs that `Layout.resident` names, at its largest shape. Sampling serves this many `adapters`."""
    target = layout.replica if name in ("prefill", "decode") else layout.target
    decoder, adapter = abstract_model(layout, target)
    if name == "prefill":
        batch = Prefill(*np.zeros((len(Prefill._fields), target.lanes, layout.prefill_lengths[-1]), np.int32))
        return decoding.prefill.trace(target, decoder, (adapter,) * adapters, abstract_cache(layout), batch)
    if name == "decode":
        requests = (Request(Role.SOLVER, (0,), 1, 1.0, Key(0, 0, "", item)) for item in range(layout.slots))
        scheduler = layout.scheduler(deque(requests), Role)
        scheduler.admit()
        full = (target.lanes, layout.batch_sizes[-1])
        slots = jax.tree.map(lambda field: np.zeros(full + field.shape[2:], field.dtype), scheduler.seat()[1])
        state = decoder, (adapter,) * adapters, abstract_cache(layout)
        return decoding.decode.trace(target, stop_tokens, *state, slots, np.int32(1))
    if name == "adam":
        adam = training.AdamState(_abstract(target, (), (), jnp.int32), adapter, adapter)
        return training.adam_step.trace(target, adapter, adam, adapter, training.Step.of(0, UNRESTRAINED))
    (longest,) = pack([Exchange((0,), ((0,),))], target.lanes, layout.row_lengths[-1:])
    if name == "score":
        return scoring.score.trace(target, decoder, (adapter,), longest.rows)
    save, objective = layout.saves_projections(layout.row_lengths[-1]), objectives.no_objective(longest)
    return training.add_gradient.trace(target, save, decoder, adapter, adapter, longest.rows, objective)


def peak_bytes(layout: Layout, name: str, stop_tokens: frozenset[int]) -> int | None:
    """A program's peak on one chip, with all that stays resident beside it. None if the compiler refuses it."""
    try:
        memory: Any = trace(layout, name, stop_tokens).lower().compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if is_out_of_memory(error):
            return None
        raise
    arguments = memory.argument_size_in_bytes
    own = arguments + memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    beside = max(0, layout.resident()[name] - arguments)
    return max(own, memory.peak_memory_in_bytes) + memory.generated_code_size_in_bytes + beside


def abstract_model(layout: Layout, target: Target) -> tuple[Decoder, Adapter]:
    architecture, rank = layout.footprint.architecture, layout.footprint.rank
    adapter = {}
    for name in MATRIX_AXES:
        factors = zip(factor_axes(name), factor_shapes(architecture, name, rank), strict=True)
        a, b = (_abstract(target, axes, shape, jnp.float32) for axes, shape in factors)
        adapter[name] = Lora(a, b, 1.0)
    return abstract_decoder(architecture, target.dtype, target.rules("weights").place), adapter


def abstract_cache(layout: Layout) -> Any:
    cache = decoding.empty_cache.eval_shape(layout.replica, layout.footprint.architecture, layout.pages)
    return jax.tree.map(lambda store: _abstract(layout.replica, attention.CACHE_AXES, store.shape, store.dtype), cache)


def _abstract(target: Target, axes: Axes, shape: tuple[int, ...], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=target.rules("weights").place(axes, shape))
