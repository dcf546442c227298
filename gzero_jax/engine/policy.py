"""`TrainablePolicy` on a mesh: one frozen base, an adapter per role, and one optimiser at a time."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from gzero_jax.engine import objectives, scoring, training
from gzero_jax.engine.compile_clock import compile_seconds
from gzero_jax.engine.hardware import release_freed_memory
from gzero_jax.engine.layout import Layout
from gzero_jax.engine.losses import Objective
from gzero_jax.engine.packing import MicroBatch, pack
from gzero_jax.engine.sampler import Sampler
from gzero_jax.engine.sharding import put
from gzero_jax.engine.tracing import Tracer
from gzero_jax.errors import UserError
from gzero_jax.hosts import Hosts
from gzero_jax.model import lora, weights
from gzero_jax.model.lora import Adapter, Lora
from gzero_jax.policy import (
    UNRESTRAINED,
    Exchange,
    LogProbs,
    Preference,
    Request,
    Restraint,
    Role,
    Rollout,
    Samples,
    StopRule,
    Units,
    Update,
)
from gzero_jax.pretrained.model import Pretrained
from gzero_jax.progress import Progress, TokenKind

_T = TypeVar("_T")


class JaxPolicy:
    compile_seconds = staticmethod(compile_seconds)

    def __init__(
        self,
        model: Pretrained,
        layout: Layout,
        stop_rule: StopRule,
        progress: Progress,
        tracer: Tracer | None = None,
        hosts: Hosts | None = None,
    ) -> None:
        self.hosts = hosts or Hosts()
        self.layout, self.machine, self._target = layout, layout.machine, layout.target
        self._place = layout.target.rules("weights").place
        self._progress = progress
        self.units = Units(2 * layout.slots, 64 * layout.target.lanes * layout.row_lengths[0])
        self._tracer = tracer or Tracer(None, progress)
        self.sampler = Sampler(layout, stop_rule, self.hosts, progress, self._tracer)
        self.decoder = weights.load_decoder(
            model.architecture, model.tensors, layout.target.dtype, self._place, layout.target.hardware.weights_as_bits
        )
        self.adapters: dict[Role, Adapter] = {}
        """A role without one is the base model, and cannot be trained."""
        self.optimizer: training.AdamState | None = None

    def set_adapter(self, role: Role, factors: Mapping[str, tuple[np.ndarray, np.ndarray]], scale: float) -> None:
        def place(factor: np.ndarray, axes: lora.Axes) -> jax.Array:
            return put(factor, self._place(axes, factor.shape))

        self.adapters[role] = {
            name: Lora(place(a, lora.factor_axes(name)[0]), place(b, lora.factor_axes(name)[1]), scale)
            for name, (a, b) in factors.items()
        }

    def sample(self, queue: deque[Request], roles: Collection[Role]) -> Samples:
        release_freed_memory()
        decoder, adapters = self.decoder, self._in_effect(roles)
        if len(roles) == len(adapters) == 1 and self.layout.room_to_fold and weights.can_fold(decoder):
            decoder = weights.fold(decoder, adapters.popitem()[1])
        return self.sampler.run(decoder, adapters, queue, passes=len(roles))

    def score(self, role: Role, exchanges: Sequence[Exchange]) -> list[tuple[LogProbs, ...]]:
        adapters = tuple(self._in_effect([role]).values())
        return self._map(
            "scored", exchanges, lambda batch: scoring.score(self._target, self.decoder, adapters, batch.rows)
        )

    def reset_optimizer(self) -> None:
        self.optimizer = None

    def grpo_update(self, role: Role, rollouts: Sequence[Rollout], rate: float) -> Update:
        exchanges = [rollout.exchange for rollout in rollouts]
        return self._update(role, exchanges, lambda batch: objectives.grpo_objective(batch, rollouts), rate)

    def dpo_update(
        self,
        role: Role,
        preferences: Sequence[Preference],
        beta: float,
        rate: float,
        restraint: Restraint = UNRESTRAINED,
    ) -> Update:
        exchanges = [preference.exchange for preference in preferences]
        return self._update(
            role,
            exchanges,
            lambda batch: objectives.dpo_objective(batch, preferences, beta, restraint.anchor),
            rate,
            restraint,
        )

    def _update(
        self,
        role: Role,
        exchanges: Sequence[Exchange],
        objective: Callable[[MicroBatch], Objective],
        rate: float,
        restraint: Restraint = UNRESTRAINED,
    ) -> Update:
        target, adapter = self._target, self.adapters[role]
        gradient, losses = training.zeros_like(target, adapter), []

        def accumulate(batch: MicroBatch) -> jax.Array:
            nonlocal gradient
            save = self.layout.saves_projections(batch.rows.tokens_RT.shape[1])
            gradient, loss, logprobs_RT = training.add_gradient(
                target, save, self.decoder, adapter, gradient, batch.rows, objective(batch)
            )
            losses.append(loss)
            return logprobs_RT

        logprobs = self._map("trained", exchanges, accumulate)
        update = Update(sum(map(float, losses)), float(training.norm(gradient)), logprobs)
        if not (math.isfinite(update.loss) and math.isfinite(update.gradient_norm)):
            raise UserError(
                "The loss or its gradient is not finite, so the update was not applied. "
                "Lower --challenger_lr or --dpo_lr."
            )
        step = training.Step.of(rate, restraint)
        state = self.optimizer or training.fresh_adam(target, adapter)
        self.adapters[role], self.optimizer = training.adam_step(target, adapter, state, gradient, step)
        return update

    def _map(
        self, kind: TokenKind, exchanges: Sequence[Exchange], program: Callable[[MicroBatch], jax.Array]
    ) -> list[tuple[LogProbs, ...]]:
        """Runs a program that gives log-probabilities over the packed exchanges, and unpacks them."""
        release_freed_memory()
        name = "scoring" if kind == "scored" else "training"
        results: list[list[Any]] = [[None] * len(exchange.answers) for exchange in exchanges]
        with self._progress.task(name, sum(map(len, results))) as task:
            batches = pack(exchanges, self._target.lanes, self.layout.row_lengths)
            for batch, output in _one_ahead((batch, self._tracer.call(name, program, batch)) for batch in batches):
                logprobs_RT = np.asarray(output)
                for place in batch.places:
                    results[place.exchange][place.answer] = logprobs_RT[place.span].copy()
                task.advance(len(batch.places))
                self._progress.count(kind, batch.tokens)
                self.hosts.stop_if_asked()
        return list(map(tuple, results))

    def _in_effect(self, roles: Collection[Role]) -> dict[Role, Adapter]:
        """An adapter that is still zero is left out, which saves its matrix products."""
        chosen = {role: self.adapters[role] for role in Role if role in roles and role in self.adapters}
        return {role: adapter for role, adapter in chosen.items() if not lora.changes_nothing(adapter)}


def _one_ahead(dispatched: Iterable[_T]) -> Iterator[_T]:
    """Yields each item only once the next is made, so that the device has work while the host reads a result."""
    held: list[_T] = []
    for item in dispatched:
        yield from held
        held = [item]
    yield from held
