"""The trainer's compiled programs: add up a gradient over micro-batches, then take an Adam step."""

import functools
import math
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
import optax
from jax import Array

from gzero_jax.engine.layout import Target
from gzero_jax.engine.losses import Objective
from gzero_jax.engine.packing import Rows
from gzero_jax.engine.scoring import answer_logprobs
from gzero_jax.engine.sharding import put
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.lora import Adapter, Lora, factor_axes
from gzero_jax.policy import Restraint

_ADAM = optax.scale_by_adam(b1=0.9, b2=0.95, eps=1e-8)

AdamState: TypeAlias = optax.ScaleByAdamState


class Step(NamedTuple):
    """These are arguments, so no rate or remedy compiles a program of its own."""

    rate_a: np.float32
    rate_b: np.float32
    keep_b: np.float32

    @classmethod
    def of(cls, rate: float, restraint: Restraint) -> "Step":
        return cls(*map(np.float32, (0 if restraint.freezes_a else rate, rate, math.exp(-rate * restraint.decay))))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="total")
def add_gradient(
    target: Target, save: bool, decoder: Decoder, adapter: Adapter, total: Adapter, rows: Rows, objective: Objective
) -> tuple[Adapter, Array, Array]:
    """Adds one micro-batch's gradient to `total`. Also returns its loss and log-probabilities.

    With `save`, the backward pass reuses the layers' matrix products. Without, it keeps only each layer's input.
    """

    def loss(adapter: Adapter) -> tuple[Array, Array]:
        logprobs_RT = answer_logprobs(target, decoder, (adapter,), rows, ("projection", "attention") if save else ())
        return objective(logprobs_RT), logprobs_RT

    (value, logprobs_RT), gradient = jax.value_and_grad(loss, has_aux=True)(adapter)
    return _pinned(target, optax.tree.add(total, gradient)), value, target.rules("packed").replicate(logprobs_RT)


@functools.partial(jax.jit, static_argnums=0)
def zeros_like(target: Target, adapter: Adapter) -> Adapter:
    return _pinned(target, optax.tree.zeros_like(adapter))


def fresh_adam(target: Target, adapter: Adapter) -> AdamState:
    count = put(np.zeros((), np.int32), target.rules("weights").place((), ()))
    return AdamState(count, zeros_like(target, adapter), zeros_like(target, adapter))


norm = jax.jit(optax.tree.norm)


@functools.partial(jax.jit, static_argnums=0, donate_argnames=("state", "gradient"))
def adam_step(
    target: Target, adapter: Adapter, state: AdamState, gradient: Adapter, step: Step
) -> tuple[Adapter, AdamState]:
    direction, state = _ADAM.update(gradient, state)
    state = state._replace(mu=_pinned(target, state.mu), nu=_pinned(target, state.nu))
    moved = {
        name: Lora(
            lora.a - step.rate_a * direction[name].a, step.keep_b * lora.b - step.rate_b * direction[name].b, lora.scale
        )
        for name, lora in adapter.items()
    }
    return _pinned(target, moved), state


def _pinned(target: Target, adapter: Adapter) -> Adapter:
    """An output sharded otherwise than the input would make the next step compile again."""
    constrain = target.rules("weights").constrain
    return {
        name: Lora(constrain(lora.a, factor_axes(name)[0]), constrain(lora.b, factor_axes(name)[1]), lora.scale)
        for name, lora in adapter.items()
    }
