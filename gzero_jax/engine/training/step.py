"""The trainer's compiled programs: add up a gradient over micro-batches, then take an Adam step."""

import math
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
import optax
from jax import Array

from gzero_jax.engine.adapters import sharded_as_weights, stacked
from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.program import program
from gzero_jax.engine.training.objective import Objective
from gzero_jax.engine.training.scoring import answer_logprobs
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.lora import Adapter, Lora
from gzero_jax.policy import OptimizerStep
from gzero_jax.pretrained.architecture import ROUTED
from gzero_jax.scheduling.packing import PackedBatch

_ADAM = optax.scale_by_adam(b1=0.9, b2=0.95, eps=1e-8)

AdamState: TypeAlias = optax.ScaleByAdamState


class StepSizes(NamedTuple):
    """An `OptimizerStep` as the program's arguments, so that no setting compiles a program of its own."""

    learning_rate_a: np.float32
    learning_rate_b: np.float32
    decay_b: np.float32

    @classmethod
    def of(cls, step: OptimizerStep) -> "StepSizes":
        return cls(
            learning_rate_a=np.float32(0 if step.freeze_a else step.learning_rate),
            learning_rate_b=np.float32(step.learning_rate),
            decay_b=np.float32(math.exp(-step.learning_rate * step.weight_decay)),
        )


@program(static=("save",), donate=("total",))
def add_gradient(
    mesh_context: MeshContext,
    save: bool,
    decoder: Decoder,
    adapter: Adapter,
    total: Adapter,
    packed: PackedBatch,
    objective: Objective,
) -> tuple[Adapter, Array, Array]:
    """Adds one micro-batch's gradient to `total`. Also returns its loss and log-probabilities.

    With `save`, the backward pass reuses the layers' matrix products. Without, it keeps only each layer's input.
    """

    def loss(adapter: Adapter) -> tuple[Array, Array]:
        lora = stacked(mesh_context, decoder.architecture, (adapter,))
        saved = ("projection", "attention") if save else ()
        predicted = answer_logprobs(mesh_context, decoder, lora, packed, None, saved, objective.teacher_ids_BTK)
        return objective(predicted.own_BT, predicted.top_BTK), predicted.own_BT

    (value, logprobs_BT), gradient = jax.value_and_grad(loss, has_aux=True)(adapter)
    return (
        sharded_as_weights(mesh_context, optax.tree.add(total, gradient)),
        value,
        mesh_context.rules("packed").replicate(logprobs_BT),
    )


@program()
def zeros_like(mesh_context: MeshContext, adapter: Adapter) -> Adapter:
    return sharded_as_weights(mesh_context, optax.tree.zeros_like(adapter))


def fresh_adam(mesh_context: MeshContext, adapter: Adapter) -> AdamState:
    count = mesh_context.rules("weights").put(np.zeros((), np.int32), ())
    return AdamState(count, zeros_like(mesh_context, adapter), zeros_like(mesh_context, adapter))


gradient_norm = jax.jit(optax.tree.norm)


@program(donate=("state", "gradient"))
def adam_step(
    mesh_context: MeshContext, adapter: Adapter, state: AdamState, gradient: Adapter, sizes: StepSizes
) -> tuple[Adapter, AdamState]:
    direction, state = _ADAM.update(gradient, state)
    state = state._replace(mu=sharded_as_weights(mesh_context, state.mu), nu=sharded_as_weights(mesh_context, state.nu))
    moved = {
        name: Lora(
            lora.a - sizes.learning_rate_a * direction[name].a,
            (1 if name in ROUTED else sizes.decay_b) * lora.b - sizes.learning_rate_b * direction[name].b,
            lora.scale,
        )
        for name, lora in adapter.items()
    }
    return sharded_as_weights(mesh_context, moved), state
